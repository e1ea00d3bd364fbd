"""Compares what a model was given with the loss function's arguments, to see if rows were moved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...device import Values

_FRAMES = slice(1, 9)


def take_samples(arguments: Sequence[Tensor], model_inputs: Sequence[Tensor]) -> list[Tensor]:
    """A few values of each row, from an argument and from a model's input in turn."""
    pairs = (
        (given, used)
        for used in model_inputs
        if not any(used is given for given in arguments)
        for given in arguments
        if given.shape == used.shape and given.is_floating_point()
    )
    return [each.detach()[_index(each)] for pair in pairs for each in pair]


def _index(tensor: Tensor) -> Any:
    return slice(None), _FRAMES, *[0] * (tensor.dim() - 2)


def rows_moved(samples: Values, are_same: bool) -> bool | None:
    """`None` if the values were changed too much on the way to tell."""
    in_place = are_same
    arrays = list(map(np.asarray, samples))
    for given, used in zip(arrays[::2], arrays[1::2]):
        # Masking, as in SpecAugment, leaves some values as they were.
        matches = (used[:, None] == given[None]).sum(2)
        own = np.diagonal(matches)
        if (matches.max(1) > own + given.shape[1] // 2).any():
            return True
        in_place |= bool((2 * own > given.shape[1]).all())
    return False if in_place else None
