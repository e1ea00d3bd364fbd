"""Finds the masks and alignments that must stay as wide as the inputs or the targets."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import tree
from ...layouts.view import BatchView
from ...watch.loader.plan import FirstBatch

_SUBSAMPLING = (2, 3, 4, 6, 8, 160, 320)


class Companion(NamedTuple):
    """A tensor that shares the batch axis and the time axis of the inputs."""

    path: tree.Path
    tensor: Tensor
    batch_axis: int
    time_axes: tuple[int, ...]

    @property
    def is_mask(self) -> bool:
        return self.tensor.dtype == torch.bool or "mask" in str(self.path[-1])


def companions_of(batch: Any, view: BatchView, first: FirstBatch | None) -> list[Companion]:
    found = []
    for path, tensor in _others(batch, view):
        time_first = view.batch_axis == 1 and tensor.shape[:2] == view.inputs.shape[:2]
        if not time_first and len(tensor) != view.row_count:
            continue
        # An axis that is as long as the inputs only by chance was not so in the first batch.
        earlier = first.tensors.get(path) if first else None
        axes = tuple(
            axis
            for axis in ((0,) if time_first else range(1, tensor.dim()))
            if tensor.shape[axis] == view.width
            and (not first or not earlier or earlier[axis : axis + 1] == (first.width,))
        )
        if axes:
            found.append(Companion(path, tensor, int(time_first), axes))
    return found


def has_subsampled_companion(batch: Any, view: BatchView) -> bool:
    """A mask or an alignment at a lower frame rate cannot be trimmed, so the inputs must not be."""
    return any(
        abs(tensor.shape[1 - view.batch_axis] - view.width / factor) <= 2
        and view.width not in tensor.shape
        for path, tensor in _others(batch, view)
        if tensor.dtype == torch.bool or any(word in str(path[-1]) for word in ("mask", "ali"))
        for factor in _SUBSAMPLING
    )


def has_companion_of_width(batch: Any, view: BatchView, width: int) -> bool:
    return any(width in tensor.shape[1:] for _, tensor in _others(batch, view))


def companions_of_targets(batch: Any, view: BatchView) -> list[tree.Path]:
    """Such as a mask of the targets, or a copy of them that is shifted by one token."""
    width = view.token_width
    return [
        path
        for path, tensor in _others(batch, view)
        if width is not None and abs(tensor.shape[1] - width) <= 1
        if not tensor.is_floating_point()
    ]


def _others(batch: Any, view: BatchView) -> tree.Located:
    known = [view.inputs]
    if view.fields.targets is not None and view.utterances[0].token_count is not None:
        known.append(tree.get(batch, view.fields.targets))
    return [
        (path, tensor)
        for path, tensor in tree.find_tensors(batch)
        if tensor.dim() > 1 and not any(tensor is each for each in known)
    ]
