"""Runs a loss function a second time and leaves no trace, to find where a NaN began."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..batch.guard import BatchGuard
from ..diagnosis.causes import Diagnosis, diagnose
from ..diagnosis.tracer import Tracer
from ..incidents.ticket import Ticket
from ..model.guard import ModelGuard
from ..model.state import ModelState
from . import patches
from .backward import leaves_of
from .call import Call, running
from .invocation import Conditions, Invocation
from .results import find_losses


@contextmanager
def standing_in(call: Call) -> Iterator[None]:
    patches.acquire()
    running.calls.append(call)
    try:
        yield
    finally:
        running.calls.pop()
        patches.release()


class Locator:
    def __init__(self, batches: BatchGuard, models: ModelGuard) -> None:
        self._batches = batches
        self._reporter = batches.reporter
        self._models = models
        self._used = 0
        self._last_step = 0

    def locate(
        self, invocation: Invocation, conditions: Conditions, ticket: Ticket, backward: bool
    ) -> Diagnosis | None:
        settings, step = self._reporter.settings, self._reporter.step
        models = list(self._models)
        if not settings.locate or not models or not _is_safe(invocation, models):
            return None
        limits = settings.limits
        if self._used >= limits.locate_burst and step - self._last_step < limits.locate_every:
            return None
        self._used, self._last_step = self._used + 1, step
        with self._reporter.log.survives("rerun a batch to find where a NaN began"):
            return self._trace(invocation, conditions, ticket, models, backward)
        return None

    def _trace(
        self,
        invocation: Invocation,
        conditions: Conditions,
        ticket: Ticket,
        models: list[nn.Module],
        backward: bool,
    ) -> Diagnosis | None:
        with ExitStack() as stack:
            stack.callback(ModelState([*models, *invocation.modules()]).restore)
            stack.enter_context(compat.compilation_paused())
            if compat.world_size() > 1:
                stack.enter_context(compat.collectives_refused())
            stack.enter_context(standing_in(Call(self._batches, ticket, quiet=True)))
            tracer = stack.enter_context(Tracer(models, backward))
            stack.enter_context(conditions.random_state.borrowed())
            with conditions.same_modes():
                if not backward:
                    # The first run's activations are still there; a second set may not fit.
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_forget, _forget))
                result = invocation.without_wrappers().run_on_copy()
                losses = [loss for _, loss in find_losses(result) if loss.requires_grad]
            tracer.stop_forward(losses)
            if backward and losses:
                _run_backward(losses, leaves_of(losses, self._models.parameters()))
            one_to_one = list(ticket.rows) == list(range(len(ticket.origins)))
            return diagnose(tracer, len(ticket.origins) if one_to_one else 0)


def _is_safe(invocation: Invocation, models: list[nn.Module]) -> bool:
    """One rank alone must issue no collective, and a forward pass through DDP can."""
    if not compat.in_process_group():
        return True
    # Only a DDP model among the arguments can be swapped for the model inside it.
    if not any(map(compat.is_ddp, invocation.modules())):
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
        # Accumulating into `.grad` would wake DDP's all-reduce.
        torch.autograd.grad(losses, leaves, ones, allow_unused=True)
        return
    # Reentrant checkpointing allows only a real backward pass.
    saved = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        torch.autograd.backward(losses, ones)
    finally:
        for leaf, gradient in zip(leaves, saved):
            leaf.grad = gradient


def _forget(tensor: object) -> Any:
    return None
