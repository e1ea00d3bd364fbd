"""A few values of each row of a batch, by which a copy of it is known after a fault."""

from __future__ import annotations

from itertools import chain, repeat
from typing import NamedTuple

import torch
from torch import Tensor

from .. import tree
from ..effects.kinds import is_dense

# How many places are taken on each axis. Either of the first two may have the rows.
_MOST = 1024, 32, 2


class Mark(NamedTuple):
    """There is one for each tensor of a batch."""

    path: tree.Path
    shape: torch.Size
    values: Tensor


def marks_of(found: tree.Located) -> list[Mark]:
    own = (pair for pair in found if pair[1].is_cpu and can_mark(pair[1]))
    return [Mark(path, tensor.shape, samples_of(tensor)) for path, tensor in own]


def can_mark(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and is_dense(tensor) and not tensor.is_complex()
    return is_plain and tensor.dim() > 0 and tensor.numel() > 0


def samples_of(tensor: Tensor) -> Tensor:
    """Their places depend only on the shape."""
    most = chain(_MOST, repeat(1))
    places = tuple(slice(None, None, -(-size // n)) for size, n in zip(tensor.shape, most))
    return tensor.detach()[places].clone()
