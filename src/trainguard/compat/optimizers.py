"""The private state of optimizers, schedulers and GradScaler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .versions import TORCH_2

# The fused optimizers of this one release ignore `found_inf` unless `grad_scale` is set too.
FOUND_INF_NEEDS_SCALE = torch.__version__.startswith("2.0.0")


# torch 1.13 has only the private name.
LRScheduler: Any = getattr(torch.optim.lr_scheduler, "LRScheduler", None) or (
    torch.optim.lr_scheduler._LRScheduler
)


def before_every_step(hook: Callable[..., Any]) -> Any:
    """Register a hook for all optimizers, and return its handle; `None` on torch 1.13."""
    if not TORCH_2:
        return None
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    return register_optimizer_step_pre_hook(hook)


def obeys_found_inf(optimizer: Any) -> bool:
    return (
        TORCH_2
        and isinstance(optimizer, torch.optim.Optimizer)
        and getattr(optimizer, "_step_supports_amp_scaling", False)
        and all(group.get("fused") for group in optimizer.param_groups)
    )


def steps_for_joined_ranks(optimizer: Any) -> bool:
    """Under `Join`, ZeRO steps and sends its shards also on a rank that has run out of batches."""
    is_zero = hasattr(optimizer, "_sync_params") and hasattr(optimizer, "_join_config")
    return is_zero and bool(optimizer._join_config.enable)


def note_skipped_step(optimizer: Any) -> None:
    """Keep LR schedulers from warning that `step` was never called, and ranks from waiting."""
    if steps_for_joined_ranks(optimizer):
        from torch.distributed.algorithms.join import Join

        Join.notify_join_context(optimizer)
        optimizer._sync_params()
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        optimizer._opt_called = True
    if hasattr(optimizer.step, "_with_counter"):
        optimizer._step_count += 1


def grad_scaler_class() -> Any:
    return getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


def is_called_after_overflow(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def scaler_numbers(scaler: Any, optimizer: Any) -> list[Tensor]:
    """After `step`: the scale, the steps since it last changed, and each device's `found_inf`."""
    found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    return [scaler._scale, scaler._growth_tracker, *found.values()]


def initial_scale(scaler: Any) -> float:
    """A loaded checkpoint sets it too."""
    return float(scaler._init_scale)


def undo_backoff(scaler: Any, steps_before: int) -> None:
    scaler._scale.div_(scaler.get_backoff_factor())
    # The scale grows only when the count meets the interval exactly.
    scaler._growth_tracker.add_(steps_before).clamp_(max=scaler.get_growth_interval() - 1)
