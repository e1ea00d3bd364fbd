"""The shape that the earlier batches of one source lead the guard to expect."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .. import tree
from ..incidents.findings import Finding, batch_holds
from .view import BatchView, Kind


class FirstBatch(NamedTuple):
    """The first sound batch of a kind."""

    shape: tuple[int, ...]
    feature_axis: int | None
    width: int
    # The shapes of all its tensors, by their paths.
    tensors: Mapping[tree.Path, torch.Size]


class ExpectedShape:
    def __init__(self) -> None:
        self._first: dict[Kind, FirstBatch] = {}
        # The kinds whose batches have shown beyond doubt which axis is time.
        self._certain: set[Kind] = set()
        # The last batch with sound lengths was exactly as wide as its longest utterance.
        self.padded_to_longest = False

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
        longest, width = view.longest, view.width
        self.padded_to_longest = longest == width
        if view.kind in self._certain:
            return
        features = None if view.feature_axis is None else view.inputs.shape[view.feature_axis]
        certain = features is None or view.axes_given or longest > features
        # A square batch cannot show which axis is which.
        if features == width or not (certain or longest == width):
            return
        if view.kind not in self._first:
            shapes = {path: tensor.shape for path, tensor in tree.find_tensors(batch)}
            shape = tuple(view.inputs.shape)
            self._first[view.kind] = FirstBatch(shape, view.feature_axis, width, shapes)
        if self._first[view.kind].width != width or certain:
            self._certain.add(view.kind)

    def check(self, view: BatchView) -> Finding | None:
        shape, first = tuple(view.inputs.shape), self._first.get(view.kind)
        earlier, axis = (shape, None) if first is None else first[:2]
        if len(shape) != len(earlier):
            problem = f"earlier batches had {len(earlier)} axes, such as {earlier}"
        elif axis is not None and shape[axis] != earlier[axis]:
            problem = f"earlier batches had {earlier[axis]} features on axis {axis}"
            other = view.time_axis if axis != view.time_axis else 3 - axis
            if shape[other] == earlier[axis]:
                problem += f", so axes {min(axis, other)} and {max(axis, other)} look swapped"
        elif view.malformed:
            problem = view.malformed
        else:
            return None
        held = batch_holds([each for each in view.utterances if not each.positional])
        return Finding(
            "bad-shape",
            f"the inputs have shape {shape}, and {problem}.{held}",
            "skipped",
            details={"shape": list(shape), "batch": [each.id for each in view.utterances]},
        )
