"""What GradScaler tells a fused optimizer, and what the guard tells it in the same way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...compat.optimizers import FOUND_INF_NEEDS_SCALE
from ...device import to_device_of

# Under bfloat16 nothing overflows, so the scale grows past this until sound squares do.
_HUGE_SCALE = 2.0**40
_FLAGS = ("found_inf", "grad_scale")


def unscaled(squares: Tensor, optimizer: Any) -> Tensor:
    """GradScaler calls a fused optimizer with scaled gradients, even after an overflow.

    An overflow is the scaler's own business and no fault, so its squares are made finite.
    """
    scale, overflow = vars(optimizer).get("grad_scale"), vars(optimizer).get("found_inf")
    if not isinstance(overflow, Tensor):
        return squares
    excused = to_device_of(overflow, squares) != 0
    if isinstance(scale, Tensor):
        scale = to_device_of(scale, squares)
        squares = squares / scale / scale
        excused = excused | (scale > _HUGE_SCALE)
    return torch.where(excused, squares.nan_to_num(1.0, 1.0), squares)


def flags_of(optimizer: Any) -> dict[str, Any]:
    attributes = vars(optimizer)
    return {name: attributes[name] for name in attributes.keys() & _FLAGS}


def restore_flags(optimizer: Any, before: dict[str, Any]) -> None:
    """What the guard tells a fused optimizer holds for one step. GradScaler removes its own."""
    attributes = vars(optimizer)
    for name in _FLAGS:
        attributes.pop(name, None)
    attributes.update(before)


def make_found_inf_count(optimizer: Any, like: Tensor) -> None:
    if FOUND_INF_NEEDS_SCALE and vars(optimizer).get("grad_scale") is None:
        optimizer.grad_scale = like.new_ones(())


def skip_on_device(optimizer: Any, skip: Tensor) -> None:
    """Make a fused optimizer's step do nothing if `skip` holds, without reading it."""
    overflow = vars(optimizer).get("found_inf")
    if isinstance(overflow, Tensor):
        skip = skip | to_device_of(overflow != 0, skip)
    # Fused Adam subtracts this from its step counts, which have no axes, so it must have none.
    optimizer.found_inf = (skip.squeeze() if skip.dim() else skip).float()


def would_leave_momentum_unwritten(optimizer: Any) -> bool:
    """After an overflow in its first step, fused SGD keeps uninitialised memory as its momentum."""
    overflow = vars(optimizer).get("found_inf")
    is_first = not optimizer.state and any(g.get("momentum") for g in optimizer.param_groups)
    return is_first and isinstance(overflow, Tensor) and bool(overflow)
