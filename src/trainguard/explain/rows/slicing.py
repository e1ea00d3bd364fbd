"""Picks rows from a batch in an unknown layout, by what earlier batches have shown."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import tree
from ...layouts.rows import is_whole
from ...watch.loader.fields import Field, Sample, fields_in, sample_of
from ..batch.select import like, take

_ID_KEYS = (
    "id",
    "ids",
    "key",
    "keys",
    "name",
    "names",
    "utt",
    "utts",
    "utt_id",
    "utt_ids",
    "uttid",
)

# What a collate function computes from lengths: totals, relative lengths and offsets.
_FORMULAS: tuple[Callable[[Sequence[int]], list[Any]], ...] = (
    lambda lengths: [sum(lengths)],
    lambda lengths: [max(lengths)],
    lambda lengths: [each / max(*lengths, 1) for each in lengths],
    lambda lengths: list(accumulate(lengths)),
    lambda lengths: [0, *accumulate(lengths)],
    lambda lengths: [0, *accumulate(lengths[:-1])],
)


# The classes or the lengths of so many rows may number them by chance.
_FEW_ROWS = 4


class UnknownOrder(LookupError):
    """A field may number the rows, and nothing shows what it should hold for fewer of them."""


class Slicer:
    def __init__(self, batch: Any, rows: int, earlier: Sequence[Sample]) -> None:
        self._batch, self.rows = batch, rows
        self._own, self._earlier = sample_of(batch, rows, reads_device=True), earlier
        self._values = dict(fields_in(batch))
        # The batch axis of each field that has one.
        self.axes: dict[tree.Path, int] = {}
        for path, field in self._own.fields.items():
            is_inside = any(path[:end] in self.axes for end in range(1, len(path)))
            if not is_inside and (axis := self._batch_axis(path, field)) is not None:
                self.axes[path] = axis

    def left_alone(self) -> list[tree.Path]:
        """The fields that are as long as the batch only by chance."""
        fields = self._own.fields.items()
        return [p for p, f in fields if f.shape[:1] == (self.rows,) and self._is_fixed(p, f)]

    def ids(self) -> list[str]:
        """Those that the batch shows under a usual key, if they differ from row to row."""
        for path in self.axes:
            values = self._own.fields[path].values or ()
            is_named = str(path[-1]).lower() in _ID_KEYS and len(set(values)) == self.rows
            if is_named and all(type(each) is str for each in values):
                return list(values)
        return []

    def covers(self, path: tree.Path) -> bool:
        """Whether this field loses a part with each row."""
        joined = [other for lengths, _ in self._lengths() for other in self._joined_by(lengths)]
        return path in joined or any(path[:end] in self.axes for end in range(len(path) + 1))

    def would_go_stale(self, known: Container[Any] = ()) -> bool:
        """Whether `pick` would leave indexes as they are, or tokens that are packed together."""
        lengths = [path for path, _ in self._lengths()]
        joined = {other for path in lengths for other in self._joined_by(path)}
        derived = {other for path in lengths for other, _ in self._derived_from(path)}
        for path, value in self._values.items():
            if not is_whole(value, (1, 2, 3)) or path in derived or path in known:
                continue
            shapes = {each.fields[path].shape for each in self._samples_with(path)}
            if not value.numel() or (value.numel() <= self.rows and len(shapes) == 1):
                continue
            if path in joined:
                # Tokens come in no order, and the row or the place of each frame does.
                if bool((value[1:] >= value[:-1]).all() and (value[-1] > value[0]).all()):
                    return True
            elif not (self.covers(path) or self._follows_width(path) or self._is_table(path)):
                return True
        return False

    def pick(self, keep: list[int]) -> Any:
        batch = self._batch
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
        for path, lengths in self._lengths():
            kept, padded = [lengths[row] for row in keep], list(self._padded_to(path))
            sides = (
                _is_left(self._values[o], self.axes[o], axis, lengths) for o, axis, _ in padded
            )
            is_left = any(sides)
            for other, axis, width_for in padded:
                whole = self._own.fields[other].shape[axis]
                width = whole if keeps_width(other, lengths) else max(width_for(max(kept)), 1)
                widths.setdefault((other, axis), []).append((width, is_left))
            for other in self._joined_by(path):
                parts = self._values[other].split(list(lengths))
                new[other] = torch.cat([parts[row] for row in keep])
        for (path, axis), candidates in widths.items():
            # Another field's lengths may fit by chance, and must cut no real token off.
            width, is_left = max(candidates)
            span = slice(-width, None) if is_left else slice(width)
            new.update({path: new[path][(slice(None),) * axis + (span,)]} if path in new else {})
        for path, lengths in self._lengths():
            for other, formula in self._derived_from(path):
                old, values = self._values[other], formula([lengths[row] for row in keep])
                new[other] = values[0] if type(old) is int else like(old, values)
        new.update(dict.fromkeys(self._row_counts(), len(keep)))
        return {
            path: tree.pinned_like(v.contiguous(), self._values[path]) if torch.is_tensor(v) else v
            for path, v in new.items()
            if path not in known
        }

    @cached_property
    def _places(self) -> list[tree.Path]:
        """The fields that have always numbered the rows, each once, as a sort order does."""
        return [
            path
            for path in self.axes
            if self._always(lambda s: _numbers_rows(s.fields[path], s.rows), path)  # noqa: B023
            and (len(self._samples_with(path)) > 2 or self.rows > _FEW_ROWS)
        ]

    def _renumbered(self, path: tree.Path, keep: list[int]) -> Any:
        """One of the `_places`, for the rows that are kept. Raises `UnknownOrder` if unsure."""
        value, samples = self._values[path], self._samples_with(path)
        old, new = list(self._own.fields[path].values or ()), range(len(keep))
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
        for path, _ in self._lengths():
            columns = [each.fields.get(path, Field((), None)).values or () for each in samples]
            if list(map(len, columns)) != list(map(len, orders)) or path in self._places:
                continue
            taken = [[column[row] for row in order] for column, order in zip(columns, orders)]
            ways = (all(each == sorted(each, reverse=r) for each in taken) for r in (False, True))
            if any(ways) and any(len(set(each)) > 1 for each in taken):
                return True
        return False

    def _samples_with(self, *paths: tree.Path) -> list[Sample]:
        """Those in which these fields have as many axes as here."""
        own = self._own.fields
        return [
            each
            for each in (self._own, *self._earlier)
            if all(
                p in each.fields and len(each.fields[p].shape) == len(own[p].shape) for p in paths
            )
        ]

    def _rows_of(self, path: tree.Path, keep: list[int]) -> Any:
        value, axis, field = self._values[path], self.axes[path], self._own.fields[path]
        samples = self._samples_with(path)
        sizes_vary = len({each.rows for each in samples}) > 1
        if path in self._places:
            return self._renumbered(path, keep)
        if not axis and _indexes_own_frames(value):
            moves = value.new_tensor([new - old for new, old in enumerate(keep)]) * value.shape[1]
            return take(value, keep) + moves.view(-1, *[1] * (value.dim() - 1))
        is_square = all(each.fields[path].shape[:2] == (each.rows,) * 2 for each in samples)
        # A batch may have as many rows as its longest transcript has tokens.
        padded = (each[:2] for lengths, _ in self._lengths() for each in self._padded_to(lengths))
        if is_square and (path, 1 - axis) not in padded:
            is_symmetric = len(field.shape) == 2 and bool((value == value.T).all())
            if sizes_vary or is_symmetric:
                return _picked(_picked(value, keep, 0), keep, 1)
            if len(samples) > 1:
                raise LookupError("either of two axes may be that of the rows")
        return _picked(value, keep, axis)

    def _always(self, holds: Callable[[Sample], bool], *paths: tree.Path) -> bool:
        return all(map(holds, self._samples_with(*paths)))

    def _batch_axis(self, path: tree.Path, field: Field) -> int | None:
        value = self._values[path]
        if self._is_fixed(path, field):
            return None
        if isinstance(value, (list, tuple)) and value:
            # A pair such as (features, lengths) in a batch of two is not a list of rows.
            is_columns = all(getattr(each, "shape", ())[:1] == (self.rows,) for each in value)
            if is_columns and all(each.rows == self.rows for each in self._earlier):
                return None
        for axis in range(min(len(field.shape), 2)):
            if self._always(lambda s: s.fields[path].shape[axis : axis + 1] == (s.rows,), path):  # noqa: B023
                return axis
        return None

    def _is_fixed(self, path: tree.Path, field: Field) -> bool:
        others = [(s.rows, s.fields[path]) for s in self._earlier if path in s.fields]
        if field.shape[:1] != (self.rows,) or not others:
            return False
        if any(own.shape[:1] != (rows,) for rows, own in others):
            return all(own.shape[:1] == (self.rows,) for _, own in others)
        # With one batch size, a table shows in values that differ from each other and never change.
        values = field.values or ()
        is_table = len(set(values)) > 1 and not all(type(each) is int for each in values)
        # Relative lengths may repeat too, and the longest of those is 1.
        is_table &= not (all(type(each) is float for each in values) and max(values or [0]) == 1)
        is_table &= len(others) > 1 and all(own.values == values for _, own in others)
        return is_table and not self._is_repeated()

    def _follows_width(self, path: tree.Path) -> bool:
        """As the positions of the frames, which all rows share."""

        def holds(sample: Sample) -> bool:
            shapes = (field.shape for own, field in sample.fields.items() if own in self.axes)
            return any(sample.fields[path].shape[-1] in shape[1:] for shape in shapes)

        return self._always(holds, path)

    def _is_table(self, path: tree.Path) -> bool:
        own, (_, *earlier) = self._own.fields[path], self._samples_with(path)
        return len(own.shape) == 1 and {each.fields[path] for each in earlier} == {own}

    def _is_repeated(self) -> bool:
        """Whether one batch has come again and again, as a small validation set does.

        Its lengths, labels or ids then never change either.
        """
        columns = (f.values for f in self._own.fields.values() if f.shape == (self.rows,))
        varied = (each for each in columns if each and len(set(each)) > 1)
        has_own = any(type(each[0]) is not float for each in varied)
        return has_own and all(each.fields == self._own.fields for each in self._earlier)

    def _lengths(self) -> Iterator[tuple[tree.Path, Sequence[int]]]:
        for path in self.axes:
            values = self._own.fields[path].values
            if values and all(type(each) is int and each >= 0 for each in values):
                yield path, values

    def _padded_to(self, lengths: tree.Path) -> Iterator[tuple[tree.Path, int, Callable[..., int]]]:
        """The axes whose width has always followed the longest of these lengths, and how."""
        if not self._earlier and "len" not in str(lengths[-1]):
            return
        for path, batch_axis in self.axes.items():
            if not isinstance(self._values[path], (Tensor, np.ndarray)):
                continue
            samples = self._samples_with(path, lengths)
            longest = [max(each.fields[lengths].values or (0,)) for each in samples]
            for axis, width in enumerate(self._own.fields[path].shape):
                widths = [(*each.fields[path].shape[axis:], -1)[0] for each in samples]
                # A decoder's input has a token more, and a waveform has a hop for each frame.
                rules = [(1, width - longest[0]), (width // max(longest[0], 1), 0)]
                for factor, more in rules if len(set(longest)) > 1 else [(1, 0)]:
                    fits = widths == [factor * each + more for each in longest] and abs(more) < 3
                    if axis != batch_axis and fits and self._varies(path, axis, lengths):
                        yield path, axis, lambda most, a=factor, b=more: a * most + b
                        break

    def _derived_from(self, lengths: tree.Path) -> Iterator[tuple[tree.Path, Callable[..., Any]]]:
        """The fields that have always been computed from these lengths, as fairseq's `ntokens`."""
        samples = self._with_same_fields()
        columns = [each.fields[lengths].values or (0,) for each in samples]
        for path, formula in product(self._values.keys() - {lengths}, _FORMULAS):
            found = [each.fields[path].values or () for each in samples]
            pairs = zip(found, map(formula, columns))
            if all(map(_are_close, pairs)) and (len(set(found)) > 1 or _is_a_count(path)):
                yield path, formula

    def _varies(self, path: tree.Path, axis: int, lengths: tree.Path) -> bool:
        """A class's number may equal a fixed width by chance, unless its key calls it a length."""
        widths = {each.fields[path].shape[axis] for each in self._samples_with(path)}
        return len(widths) > 1 or "len" in str(lengths[-1])

    def _joined_by(self, lengths: tree.Path) -> Iterator[tree.Path]:
        """Targets may follow one another in one vector."""
        for path, value in self._values.items():

            def is_sum(sample: Sample, path: tree.Path = path) -> bool:
                return sample.fields[path].shape[:1] == (sum(sample.fields[lengths].values or ()),)

            if (
                path not in self.axes
                and isinstance(value, Tensor)
                and self._always(is_sum, path, lengths)
            ):
                yield path

    def _row_counts(self) -> Iterator[tree.Path]:
        """The plain numbers, such as fairseq's `nsentences`, that have followed the rows."""
        samples = self._with_same_fields()
        sizes_vary = len({each.rows for each in samples}) > 1
        for path, value in self._values.items():
            follows = all(each.fields[path].values == (each.rows,) for each in samples)
            if type(value) is int and follows and (sizes_vary or _counts_rows(path)):
                yield path

    def _with_same_fields(self) -> list[Sample]:
        every = self._own, *self._earlier
        return [each for each in every if each.fields.keys() == self._own.fields.keys()]


def _is_a_count(path: tree.Path) -> bool:
    return any(word in str(path[-1]) for word in ("size", "tokens", "max_"))


def _counts_rows(path: tree.Path) -> bool:
    """A `chunk_size` may equal a fixed batch size by chance."""
    return path[-1] == "size" or any(word in str(path[-1]) for word in ("batch", "sentences"))


def _are_close(pair: tuple[Sequence[Any], Sequence[float]]) -> bool:
    are_numbers = all(type(each) in (int, float) for each in pair[0])
    return are_numbers and len(pair[0]) == len(pair[1]) and np.allclose(*pair, 0, 1e-6)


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
