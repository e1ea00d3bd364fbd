"""Looks for bad values in a tensor without copying it, since the rerun has no memory to spare."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

# The square of a larger gradient overflows float32, so the step guard counts it as non-finite.
HUGE = 1.8e19
_PIECES = 32


class BadValues(NamedTuple):
    """What is kept of a tensor that holds some."""

    shape: torch.Size
    dtype: torch.dtype
    has_plus_inf: bool
    # For each of the first two axes, the indexes at which there is a bad value.
    indexes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tensor: Tensor, limit: float = math.inf) -> BadValues:
        tensor, indexes = tensor.detach(), []
        for axis in range(min(tensor.dim(), 2)):
            others = [each for each in range(tensor.dim()) if each != axis]
            low, high = (tensor.amin(others), tensor.amax(others)) if others else (tensor, tensor)
            pairs = enumerate(zip(low.tolist(), high.tolist()))
            indexes.append(tuple(at for at, (a, b) in pairs if not -limit < a <= b < limit))
        plus_inf = any(piece.isposinf().any() for piece in _pieces(tensor))
        return cls(tensor.shape, tensor.dtype, plus_inf, tuple(indexes))


def highest(tensor: Tensor) -> float:
    """It is NaN if any value is."""
    return float(tensor.detach().amax())


def lowest(tensor: Tensor) -> float:
    return float(tensor.detach().amin())


def is_within(tensor: Tensor, limit: float = math.inf) -> bool:
    return not tensor.numel() or (highest(tensor) < limit and lowest(tensor) > -limit)


def largest_finite(tensor: Tensor) -> float:
    if is_within(tensor):
        return max(highest(tensor), -lowest(tensor))
    return max(highest(piece.nan_to_num(0, 0, 0).abs_()) for piece in _pieces(tensor))


def has_stray_minus_inf(tensor: Tensor) -> bool:
    """A tensor that holds only 0 and -inf is an additive mask, and so does not count."""
    if lowest(tensor) > -math.inf or not any(each.isneginf().any() for each in _pieces(tensor)):
        return False
    return not all((piece.isneginf() | (piece == 0)).all() for piece in _pieces(tensor))


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """For the tests that no reduction can make. Each piece is a view."""
    tensor = tensor.detach() if tensor.dim() else tensor.detach()[None]
    return tuple(tensor.chunk(_PIECES, tensor.shape.index(max(tensor.shape))))
