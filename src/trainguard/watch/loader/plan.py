"""The plan of one source of batches: the shape that its earlier ones lead the guard to expect."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ... import tree
from ...layouts.view import BatchView, Kind
from .fields import RowFields
from .lengths import LengthVotes

# Audio has no more channels than this, and at least so many samples for each.
_MOST_CHANNELS, _SAMPLES_A_CHANNEL = 16, 25


class FirstBatch(NamedTuple):
    """The first sound batch of a kind."""

    shape: tuple[int, ...]
    feature_axis: int | None
    width: int
    # The shapes of all its tensors, by their paths.
    tensors: Mapping[tree.Path, torch.Size]


class BatchPlan:
    def __init__(self) -> None:
        self._first: dict[Kind, FirstBatch] = {}
        # The kinds whose batches have shown beyond doubt which axis is time.
        self._certain: set[Kind] = set()
        # The kinds that these batches only look like.
        self._foreign: set[Kind] = set()
        # For each kind of which only one sound batch has come: the odd shape that followed, if any.
        self._unconfirmed: dict[Kind, object] = {}
        # The last batch with sound lengths was exactly as wide as its longest utterance.
        self.padded_to_longest = False
        # How far past their longest rows all sound batches have been padded, or else zero, and
        # the greatest common divisor of their widths.
        self._margin: int | None = None
        self._divisor = 0
        # Its collate function has been seen to cut a row short, and to keep the whole length.
        self.cuts_short = False
        self.fields = RowFields()
        # One of its first batches had fields that slicing may get wrong.
        self.has_own_fields = False
        self.lengths = LengthVotes()
        # Those of a loader's batches as each function gets them, by its key and their argument.
        self.in_calls: dict[tuple[int, tree.Path], BatchPlan] = defaultdict(BatchPlan)

    def first(self, view: BatchView) -> FirstBatch | None:
        return self._first.get(view.kind)

    def settles(self, view: BatchView) -> bool:
        """Whether earlier batches show that an ambiguous one is of this layout, and faulty."""
        first = self._first.get(view.kind)
        if first is None:
            return False
        # While axis 1 has never changed its size, it may still be the feature axis.
        return view.kind in self._certain or view.inputs.shape[1:2] != first.shape[1:2]

    def learn(self, batch: Any, view: BatchView) -> None:
        longest = max(view.utterances.columns.lengths, default=0)
        width = view.inputs.shape[view.time_axis]
        self.padded_to_longest = longest == width
        if self._margin != 0 and longest <= width and all(view.utterances.columns.lengths):
            self._margin = width - longest if self._margin in (None, width - longest) else 0
            self._divisor = math.gcd(self._divisor, width)
        if view.by_position and self.lengths.to_come:
            self.lengths.vote(view)
        if self._unconfirmed:
            self._unconfirmed.pop(view.kind, None)
        if view.kind in self._certain or view.kind in self._foreign:
            return
        first = self._first.get(view.kind)
        features = _features(view)
        certain = features is None or view.axes_given or longest > features
        # A square batch cannot show which axis is which.
        if features == width or not (certain or longest == width):
            return
        if first is None:
            shapes = {path: tensor.shape for path, tensor in tree.find_tensors(batch)}
            shape = tuple(view.inputs.shape)
            first = self._first[view.kind] = FirstBatch(shape, view.feature_axis, width, shapes)
            self._unconfirmed[view.kind] = None
        if first.width != width or certain:
            self._certain.add(view.kind)

    def margin(self) -> int:
        """The frames that each batch has past its longest row, as for Emformer's right context."""
        # Widths that are fixed or rounded up have a divisor larger than their margin.
        return self._margin if self._margin and self._divisor <= self._margin else 0

    def gives_up_on(self, view: BatchView) -> bool:
        """For a misfit that shows axis 1 to be the features, which the first filled by chance."""
        first = self._first.get(view.kind)
        is_open = first is not None and view.kind not in self._certain and not view.malformed
        if first and is_open and view.width == first.width and view.longest < view.width:
            del self._first[view.kind]
            self._foreign.add(view.kind)
        return view.kind in self._foreign

    def note_misfit(self, view: BatchView) -> None:
        """If the two batches after the first agree with each other, the first was the odd one."""
        if view.kind in self._unconfirmed and not (view.malformed or view.ambiguous):
            form = view.inputs.dim(), view.feature_axis, _features(view)
            if form == self._unconfirmed[view.kind]:
                del self._first[view.kind], self._unconfirmed[view.kind]
                self._certain.discard(view.kind)
            else:
                self._unconfirmed[view.kind] = form

    def fits(self, view: BatchView) -> bool:
        """Whether the inputs have the rank and the number of features that the first had."""
        first, shape = self._first.get(view.kind), view.inputs.shape
        if first is None:
            return True
        axis = first.feature_axis
        if len(shape) != len(first.shape) or axis is None or shape[axis] == first.shape[axis]:
            return len(shape) == len(first.shape)
        # Multi-channel audio may have another number of microphones in each batch.
        channels = max(shape[axis], first.shape[axis])
        return channels <= min(_MOST_CHANNELS, min(view.width, first.width) / _SAMPLES_A_CHANNEL)


def _features(view: BatchView) -> int | None:
    return None if view.feature_axis is None else view.inputs.shape[view.feature_axis]
