"""Picks rows from a batch in an unknown layout, by what earlier batches have shown."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import tree
from ...layouts.rows import is_whole
from ...watch.loader.fields import Field, Sample
from ..batch.select import like, take
from .roles import FieldRoles

# The classes or the lengths of so many rows may number them by chance.
_FEW_ROWS = 4


class UnknownOrder(LookupError):
    """Nothing shows what a field should hold for fewer rows, as if it numbers them."""


class Slicer(FieldRoles):
    def pick(self, keep: list[int]) -> Any:
        batch = self.batch
        for path, value in self.changes(keep).items():
            batch = tree.with_value(batch, path, value)
        return batch

    def changes(
        self,
        keep: list[int],
        known: Container[Any] = (),
        keeps_width: Callable[[tree.Path, Sequence[int]], bool] = lambda *_: False,
    ) -> dict[tree.Path, Any]:
        """The fields' values for these rows, but for those that are `known` to the caller."""
        new = {path: self._rows_of(path, keep) for path in self.axes if path not in known}
        widths: dict[tuple[tree.Path, int], list[tuple[int, bool]]] = {}
        for path, lengths in self.all_lengths():
            kept, padded = [lengths[row] for row in keep], list(self.padded_to(path))
            sides = (_is_left(self.values[o], self.axes[o], axis, lengths) for o, axis, _ in padded)
            is_left = any(sides)
            for other, axis, width_for in padded:
                whole = self.own.fields[other].shape[axis]
                width = whole if keeps_width(other, lengths) else max(width_for(max(kept)), 1)
                widths.setdefault((other, axis), []).append((width, is_left))
            for other in self.joined_by(path):
                parts = self.values[other].split(list(lengths))
                new[other] = torch.cat([parts[row] for row in keep])
        for (path, axis), candidates in widths.items():
            # Another field's lengths may fit by chance, and must cut no real token off.
            width, is_left = max(candidates)
            span = slice(-width, None) if is_left else slice(width)
            new.update({path: new[path][(slice(None),) * axis + (span,)]} if path in new else {})
        for path, lengths in self.all_lengths():
            for other, formula in self.derived_from(path):
                old, values = self.values[other], formula([lengths[row] for row in keep])
                new[other] = values[0] if type(old) is int else like(old, values)
        new.update(dict.fromkeys(self.row_counts(), len(keep)))
        return {
            path: tree.pinned_like(v.contiguous(), self.values[path]) if torch.is_tensor(v) else v
            for path, v in new.items()
            if path not in known
        }

    @cached_property
    def _places(self) -> list[tree.Path]:
        """The fields that have always numbered the rows, each once, as a sort order does."""
        return [
            path
            for path in self.axes
            if self.always(lambda s: _numbers_rows(s.fields[path], s.rows), path)  # noqa: B023
            and (len(self.samples_with(path)) > 2 or self.rows > _FEW_ROWS)
        ]

    def _renumbered(self, path: tree.Path, keep: list[int]) -> Any:
        """One of the `_places`, for the rows that are kept. Raises `UnknownOrder` if unsure."""
        value, samples = self.values[path], self.samples_with(path)
        old, new = list(self.own.fields[path].values or ()), range(len(keep))
        orders = [list(each.fields[path].values or ()) for each in samples]
        if all(each == sorted(each) for each in orders):
            return like(value, list(new))
        if self._sorts(orders, samples):
            return like(value, sorted(new, key=lambda row: old.index(keep[row])))
        if self._sorts(list(map(_inverse, orders)), samples):
            return like(value, _inverse(sorted(new, key=lambda row: old[keep[row]])))
        raise UnknownOrder("a field may hold classes, or the places of rows")

    def _sorts(self, orders: list[list[int]], samples: list[Sample]) -> bool:
        """Whether these orders, one for each sample, sort some field of lengths."""
        for path, _ in self.all_lengths():
            columns = [each.fields.get(path, Field((), None)).values or () for each in samples]
            if list(map(len, columns)) != list(map(len, orders)) or path in self._places:
                continue
            taken = [[column[row] for row in order] for column, order in zip(columns, orders)]
            ways = (all(each == sorted(each, reverse=r) for each in taken) for r in (False, True))
            if any(ways) and any(len(set(each)) > 1 for each in taken):
                return True
        return False

    def _rows_of(self, path: tree.Path, keep: list[int]) -> Any:
        value, axis, field = self.values[path], self.axes[path], self.own.fields[path]
        samples = self.samples_with(path)
        sizes_vary = len({each.rows for each in samples}) > 1
        if path in self._places:
            return self._renumbered(path, keep)
        if not axis and _indexes_own_frames(value):
            moves = value.new_tensor([new - old for new, old in enumerate(keep)]) * value.shape[1]
            return take(value, keep) + moves.view(-1, *[1] * (value.dim() - 1))
        is_square = all(each.fields[path].shape[:2] == (each.rows,) * 2 for each in samples)
        # A batch may have as many rows as its longest transcript has tokens.
        padded = (each[:2] for lengths, _ in self.all_lengths() for each in self.padded_to(lengths))
        if is_square and (path, 1 - axis) not in padded:
            is_symmetric = len(field.shape) == 2 and bool((value == value.T).all())
            if sizes_vary or is_symmetric:
                return _picked(_picked(value, keep, 0), keep, 1)
            if len(samples) > 1:
                raise UnknownOrder("either of two axes may be that of the rows")
        return _picked(value, keep, axis)


def _numbers_rows(field: Field, rows: int) -> bool:
    values = field.values or ()
    return all(type(each) is int for each in values) and sorted(values) == list(range(rows))


def _indexes_own_frames(value: Any) -> bool:
    """As wav2vec 2.0's negatives, which count the frames of all rows as one sequence."""
    if not (is_whole(value, (3,)) and len(value) > 1 and value.numel()):
        return False
    rows = torch.div(value, value.shape[1], rounding_mode="floor").flatten(1)
    return bool((rows == torch.arange(len(value), device=value.device)[:, None]).all())


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _is_left(value: Any, batch_axis: int, axis: int, lengths: Sequence[int]) -> bool:
    """Whether the shorter rows begin with their padding, as a language model's prompts do."""
    rows, longest = torch.as_tensor(value).movedim((batch_axis, axis), (0, 1)), max(lengths)
    spare = [(row, longest - length) for row, length in zip(rows, lengths) if length < longest]
    if not spare:
        return False
    heads, tails = [row[:n] for row, n in spare], [row[-n:] for row, n in spare]
    begins, ends = (bool((each == each[0]).all()) for each in map(torch.cat, (heads, tails)))
    return begins and not ends


def _picked(value: Any, keep: list[int], axis: int) -> Any:
    if isinstance(value, Tensor):
        return take(value, keep, axis)
    if isinstance(value, np.ndarray):
        return value.take(keep, axis)
    rows = list(value)
    picked = [rows[row] for row in keep]
    return value.from_cuts(picked) if tree.is_cut_set(value) else type(value)(picked)
