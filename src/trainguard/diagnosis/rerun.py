"""Runs a loss function a second time and leaves no trace, to find where a NaN began."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..incidents.reporter import Reporter
from ..model.guard import ModelGuard
from ..model.state import ModelState
from ..step.backward import leaves_of
from .causes import Diagnosis, diagnose
from .reordering import BackwardInRerun, RowWatch
from .tracer import Tracer


class Rerunner:
    def __init__(self, reporter: Reporter, models: ModelGuard) -> None:
        self._reporter, self._models = reporter, models
        self._used = 0
        self._last_step = 0

    def locate(
        self, run: Callable[[], list[Tensor]], arguments: Sequence[nn.Module], backward: bool
    ) -> Diagnosis | None:
        """`run` calls the function again and returns its losses. It is given these modules."""
        settings, step = self._reporter.policy.settings, self._reporter.tracker.step
        models, limits = list(self._models), settings.limits
        if not settings.locate or not models or not _is_safe(arguments, models):
            return None
        if self._used >= limits.locate_burst and step - self._last_step < limits.locate_every:
            return None
        self._used, self._last_step = self._used + 1, step
        with self._reporter.log.survives("rerun a batch to find where a NaN began"):
            return self._trace(run, [*models, *arguments], backward)
        return None

    def _trace(
        self, run: Callable[[], list[Tensor]], modules: list[nn.Module], backward: bool
    ) -> Diagnosis | None:
        with ExitStack() as stack:
            stack.callback(ModelState(modules).restore)
            parameters = [parameter for module in modules for parameter in module.parameters()]
            # The function may clear the gradients itself, and then it must find none to clear.
            stack.enter_context(_GradientsSetAside(parameters))
            stack.enter_context(compat.compilation_paused())
            if compat.world_size() > 1:
                stack.enter_context(compat.collectives_refused())
            rows = RowWatch()
            tracer = stack.enter_context(Tracer(self._models, backward, rows))
            losses: list[Tensor] = []
            with ExitStack() as forward, suppress(BackwardInRerun):
                if not backward:
                    # The first run's activations are still there, and a second set may not fit.
                    forward.enter_context(
                        torch.autograd.graph.saved_tensors_hooks(_forget, _forget)
                    )
                forward.enter_context(rows)
                losses = [loss for loss in run() if loss.requires_grad]
            tracer.stop_forward(losses)
            if backward and losses:
                _run_backward(losses, leaves_of(losses, parameters))
            return diagnose(tracer)


class _GradientsSetAside:
    def __init__(self, leaves: Sequence[Tensor]) -> None:
        self._saved = [(leaf, leaf.grad) for leaf in leaves]

    def __enter__(self) -> None:
        for leaf, _ in self._saved:
            leaf.grad = None

    def __exit__(self, *error: object) -> None:
        for leaf, gradient in self._saved:
            leaf.grad = gradient


def _is_safe(arguments: Sequence[nn.Module], models: list[nn.Module]) -> bool:
    """One rank alone must issue no collective, and a forward pass through DDP can."""
    if not compat.in_process_group():
        return True
    # Only a DDP model among the arguments can be swapped for the model inside it.
    if not any(map(compat.is_ddp, arguments)):
        return False
    collective = any(
        isinstance(module, nn.SyncBatchNorm)
        or any(map(compat.is_sharded, module.parameters(False)))
        for model in models
        for module in model.modules()
    )
    return compat.TORCH_2 and not collective


def _run_backward(losses: list[Tensor], leaves: list[Tensor]) -> None:
    ones = [torch.ones_like(loss) for loss in losses]
    if compat.in_process_group():
        # Accumulating into `.grad` would start DDP's all-reduce.
        torch.autograd.grad(losses, leaves, ones, allow_unused=True)
        return
    # Reentrant checkpointing allows only a real backward pass.
    with _GradientsSetAside(leaves):
        torch.autograd.backward(losses, ones)


def _forget(tensor: object) -> Any:
    return None
