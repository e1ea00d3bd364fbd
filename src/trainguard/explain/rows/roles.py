"""Works out what each field of a batch holds for its rows, by what earlier batches have shown."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from itertools import accumulate, product
from typing import Any

import numpy as np
from torch import Tensor

from ... import tree
from ...layouts.rows import is_whole
from ...watch.loader.fields import Field, Sample, fields_in, sample_of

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


class FieldRoles:
    def __init__(self, batch: Any, rows: int, earlier: Sequence[Sample]) -> None:
        self.batch, self.rows = batch, rows
        self.own, self._earlier = sample_of(batch, rows, reads_device=True), earlier
        self.values = dict(fields_in(batch))
        # The batch axis of each field that has one.
        self.axes: dict[tree.Path, int] = {}
        for path, field in self.own.fields.items():
            is_inside = any(path[:end] in self.axes for end in range(1, len(path)))
            if not is_inside and (axis := self._batch_axis(path, field)) is not None:
                self.axes[path] = axis

    def left_alone(self) -> list[tree.Path]:
        """The fields that are as long as the batch only by chance."""
        fields = self.own.fields.items()
        return [p for p, f in fields if f.shape[:1] == (self.rows,) and self._is_fixed(p, f)]

    def ids(self) -> list[str]:
        """Those that the batch shows under a usual key, if they differ from row to row."""
        for path in self.axes:
            values = self.own.fields[path].values or ()
            is_named = str(path[-1]).lower() in _ID_KEYS and len(set(values)) == self.rows
            if is_named and all(type(each) is str for each in values):
                return list(values)
        return []

    def covers(self, path: tree.Path) -> bool:
        """Whether this field loses a part with each row."""
        joined = [other for lengths, _ in self.all_lengths() for other in self.joined_by(lengths)]
        return path in joined or any(path[:end] in self.axes for end in range(len(path) + 1))

    def would_go_stale(self, known: Container[Any] = ()) -> bool:
        """Whether `pick` would leave indexes as they are, or tokens that are packed together."""
        lengths = [path for path, _ in self.all_lengths()]
        joined = {other for path in lengths for other in self.joined_by(path)}
        derived = {other for path in lengths for other, _ in self.derived_from(path)}
        for path, value in self.values.items():
            if not is_whole(value, (1, 2, 3)) or path in derived or path in known:
                continue
            shapes = {each.fields[path].shape for each in self.samples_with(path)}
            if not value.numel() or (value.numel() <= self.rows and len(shapes) == 1):
                continue
            if path in joined:
                # Tokens come in no order, and the row or the place of each frame does.
                if bool((value[1:] >= value[:-1]).all() and (value[-1] > value[0]).all()):
                    return True
            elif not (self.covers(path) or self._follows_width(path) or self._is_table(path)):
                return True
        return False

    def samples_with(self, *paths: tree.Path) -> list[Sample]:
        """Those in which these fields have as many axes as here."""
        own = self.own.fields
        return [
            each
            for each in (self.own, *self._earlier)
            if all(
                p in each.fields and len(each.fields[p].shape) == len(own[p].shape) for p in paths
            )
        ]

    def always(self, holds: Callable[[Sample], bool], *paths: tree.Path) -> bool:
        return all(map(holds, self.samples_with(*paths)))

    def _batch_axis(self, path: tree.Path, field: Field) -> int | None:
        value = self.values[path]
        if self._is_fixed(path, field):
            return None
        if isinstance(value, (list, tuple)) and value:
            # A pair such as (features, lengths) in a batch of two is not a list of rows.
            is_columns = all(getattr(each, "shape", ())[:1] == (self.rows,) for each in value)
            if is_columns and all(each.rows == self.rows for each in self._earlier):
                return None
        for axis in range(min(len(field.shape), 2)):
            if self.always(lambda s: s.fields[path].shape[axis : axis + 1] == (s.rows,), path):  # noqa: B023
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

        return self.always(holds, path)

    def _is_table(self, path: tree.Path) -> bool:
        own, (_, *earlier) = self.own.fields[path], self.samples_with(path)
        return len(own.shape) == 1 and {each.fields[path] for each in earlier} == {own}

    def _is_repeated(self) -> bool:
        """Whether one batch has come again and again, as a small validation set does.

        Its lengths, labels or ids then never change either.
        """
        columns = (f.values for f in self.own.fields.values() if f.shape == (self.rows,))
        varied = (each for each in columns if each and len(set(each)) > 1)
        has_own = any(type(each[0]) is not float for each in varied)
        return has_own and all(each.fields == self.own.fields for each in self._earlier)

    def all_lengths(self) -> Iterator[tuple[tree.Path, Sequence[int]]]:
        for path in self.axes:
            values = self.own.fields[path].values
            if values and all(type(each) is int and each >= 0 for each in values):
                yield path, values

    def padded_to(self, lengths: tree.Path) -> Iterator[tuple[tree.Path, int, Callable[..., int]]]:
        """The axes whose width has always followed the longest of these lengths, and how."""
        if not self._earlier and "len" not in str(lengths[-1]):
            return
        for path, batch_axis in self.axes.items():
            if not isinstance(self.values[path], (Tensor, np.ndarray)):
                continue
            samples = self.samples_with(path, lengths)
            longest = [max(each.fields[lengths].values or (0,)) for each in samples]
            for axis, width in enumerate(self.own.fields[path].shape):
                widths = [(*each.fields[path].shape[axis:], -1)[0] for each in samples]
                # A decoder's input has a token more, and a waveform has a hop for each frame.
                rules = [(1, width - longest[0]), (width // max(longest[0], 1), 0)]
                for factor, more in rules if len(set(longest)) > 1 else [(1, 0)]:
                    fits = widths == [factor * each + more for each in longest] and abs(more) < 3
                    if axis != batch_axis and fits and self._varies(path, axis, lengths):
                        yield path, axis, lambda most, a=factor, b=more: a * most + b
                        break

    def derived_from(self, lengths: tree.Path) -> Iterator[tuple[tree.Path, Callable[..., Any]]]:
        """The fields that have always been computed from these lengths, as fairseq's `ntokens`."""
        samples = self._with_same_fields()
        columns = [each.fields[lengths].values or (0,) for each in samples]
        for path, formula in product(self.values.keys() - {lengths}, _FORMULAS):
            found = [each.fields[path].values or () for each in samples]
            pairs = zip(found, map(formula, columns))
            if all(map(_are_close, pairs)) and (len(set(found)) > 1 or _is_a_count(path)):
                yield path, formula

    def _varies(self, path: tree.Path, axis: int, lengths: tree.Path) -> bool:
        """A class's number may equal a fixed width by chance, unless its key calls it a length."""
        widths = {each.fields[path].shape[axis] for each in self.samples_with(path)}
        return len(widths) > 1 or "len" in str(lengths[-1])

    def joined_by(self, lengths: tree.Path) -> Iterator[tree.Path]:
        """Targets may follow one another in one vector."""
        for path, value in self.values.items():

            def is_sum(sample: Sample, path: tree.Path = path) -> bool:
                return sample.fields[path].shape[:1] == (sum(sample.fields[lengths].values or ()),)

            if (
                path not in self.axes
                and isinstance(value, Tensor)
                and self.always(is_sum, path, lengths)
            ):
                yield path

    def row_counts(self) -> Iterator[tree.Path]:
        """The plain numbers, such as fairseq's `nsentences`, that have followed the rows."""
        samples = self._with_same_fields()
        sizes_vary = len({each.rows for each in samples}) > 1
        for path, value in self.values.items():
            follows = all(each.fields[path].values == (each.rows,) for each in samples)
            if type(value) is int and follows and (sizes_vary or _counts_rows(path)):
                yield path

    def _with_same_fields(self) -> list[Sample]:
        every = self.own, *self._earlier
        return [each for each in every if each.fields.keys() == self.own.fields.keys()]


def _is_a_count(path: tree.Path) -> bool:
    return any(word in str(path[-1]) for word in ("size", "tokens", "max_"))


def _counts_rows(path: tree.Path) -> bool:
    """A `chunk_size` may equal a fixed batch size by chance."""
    return path[-1] == "size" or any(word in str(path[-1]) for word in ("batch", "sentences"))


def _are_close(pair: tuple[Sequence[Any], Sequence[float]]) -> bool:
    are_numbers = all(type(each) in (int, float) for each in pair[0])
    return are_numbers and len(pair[0]) == len(pair[1]) and np.allclose(*pair, 0, 1e-6)
