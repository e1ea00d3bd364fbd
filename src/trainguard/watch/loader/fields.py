"""Learns from a source's first batches which of their fields have one entry for each row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ... import tree
from ...layouts.view import BatchView

# A sampler shows within so many batches whether their size varies.
_FIRST_BATCHES = 64
_FIRST_KEPT, _MOST_KEPT, _MOST_VALUES = 3, 6, 512


class Field(NamedTuple):
    # It is empty for a plain number.
    shape: tuple[int, ...]
    # Those of a short list or vector of plain values, or the number itself.
    values: tuple[Any, ...] | None


class Sample(NamedTuple):
    rows: int
    fields: dict[tree.Path, Field]


class RowFields:
    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.to_come = _FIRST_BATCHES
        # A vector or list that has been as long as its batch so far, beside another such field.
        self._column: tree.Path | None = None

    def size(self, batch: Any, counted: int) -> int:
        """For a batch that came whole from a generator or a dataset, and so has counted as one."""
        if counted == 1:
            with suppress(LookupError, TypeError, AttributeError):
                first = () if self.samples else [sample_of(batch, count_rows(batch))]
                if (column := _column_of(first) if first else self._column) is not None:
                    return len(tree.get(batch, column))
        return counted

    def note(self, batch: Any, rows: int | None) -> None:
        """It keeps the first few batches, and then one of each new size."""
        self.to_come -= 1
        if len(self.samples) >= _MOST_KEPT:
            self.to_come = 0
            return
        rows = rows or count_rows(batch)
        if len(self.samples) < _FIRST_KEPT or all(each.rows != rows for each in self.samples):
            self.samples.append(sample_of(batch, rows))
            self._column = _column_of(self.samples)


def _column_of(samples: Sequence[Sample]) -> tree.Path | None:
    shapes = {path: field.shape for path, field in samples[0].fields.items()}
    for each in samples:
        fields = {path: f.shape for path, f in each.fields.items() if path in shapes}
        shapes = {p: shape for p, shape in fields.items() if each.rows in shape[:2]}
    columns = [path for path, shape in shapes.items() if len(shape) == 1]
    return columns[0] if columns and len(shapes) > 1 else None


def has_own_fields(batch: Any, view: BatchView) -> bool:
    """Whether it has more than its layout knows, apart from a value or a mask for each row."""
    if view.kind.mends is None or view.malformed:
        return False
    known, rows = {*view.fields, *view.other_inputs, *zip(view.kind.mends)}, view.row_count
    shapes = (shape_of(value) for path, value in fields_in(batch) if path not in known)
    return any(
        shape[:1] != (rows,) or (shape[1:] and view.width not in shape[1:]) for shape in shapes
    )


def sample_of(batch: Any, rows: int, reads_device: bool = False) -> Sample:
    fields = fields_in(batch)
    return Sample(rows, {path: Field(shape_of(v), _values(v, reads_device)) for path, v in fields})


def fields_in(node: Any, path: tree.Path = ()) -> Iterator[tuple[tree.Path, Any]]:
    """Tensors, arrays, lists and counts. A list of tensors comes both whole and by its members."""
    is_sequence = bool(path) and (type(node) in (list, tuple) or tree.is_cut_set(node))
    if is_sequence or isinstance(node, (Tensor, np.ndarray)) or type(node) is int:
        yield path, node
    if not is_sequence or (type(node) in (list, tuple) and len(node) <= 8):
        is_lazy = bool(path) and tree.is_lazy(node)
        for key, child in () if is_lazy or len(path) > 4 else tree.children(node, not path) or ():
            if not (is_sequence and type(child) is int):
                yield from fields_in(child, (*path, key))


def shape_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, (Tensor, np.ndarray)):
        return () if getattr(value, "is_nested", False) else tuple(value.shape)
    return () if type(value) is int else (len(value),)


def count_rows(batch: Any) -> int:
    """The commonest first size. A vector counts double, since a matrix may have time first."""
    votes: Counter[int] = Counter()
    for _, value in fields_in(batch):
        shape = shape_of(value)
        if shape and not (isinstance(value, (list, tuple)) and tree.tensors(value)):
            votes[shape[0]] += 2 if len(shape) == 1 else 1
            votes.update(shape[1:2] if len(shape) > 2 else ())
    return max(votes, key=votes.__getitem__, default=0)


def _values(value: Any, reads_device: bool) -> tuple[Any, ...] | None:
    if type(value) is int:
        return (value,)
    if isinstance(value, Tensor) and shape_of(value)[1:] == (1,) and not value.is_floating_point():
        # FunASR keeps its lengths in a column.
        value = value[:, 0]
    shape = shape_of(value)
    if len(shape) != 1 or shape[0] > _MOST_VALUES:
        return None
    if not (reads_device or getattr(value, "is_cpu", True)):
        return None
    values = tuple(value.tolist() if hasattr(value, "tolist") else value)
    return values if all(type(each) in (int, float, str, bool) for each in values) else None
