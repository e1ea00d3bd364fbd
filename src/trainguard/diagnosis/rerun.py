"""Runs a loss function a second time and leaves no trace, to find where a NaN began."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import compat
from ..device import read
from ..incidents.reporter import Reporter
from ..model.guard import ModelGuard
from ..model.state import ModelState
from ..parallel import ddp, fsdp
from ..parallel.collectives import CollectiveRefused
from ..step.backward import leaves_of
from .causes import Diagnosis, diagnose
from .reordering import BackwardInRerun, RowWatch
from .tracer import Tracer

Run = Callable[[], list[Tensor]]


class Rerun(NamedTuple):
    diagnosis: Diagnosis | None
    gradients_are_finite: bool


class Rerunner:
    """In each method, `run` calls the function again and returns its losses. It is given these
    `arguments`, and its backward pass starts from a gradient of `seed`."""

    def __init__(self, reporter: Reporter, models: ModelGuard) -> None:
        self._reporter, self._models = reporter, models
        self._used = 0
        self._last_step = 0

    def locate(
        self, run: Run, arguments: Sequence[nn.Module], seed: float | None
    ) -> Diagnosis | None:
        """With no `seed`, only the forward pass is run."""
        if not self._may_run(arguments) or not self._models or not self._take_turn():
            return None
        rerun = self._attempt(run, arguments, seed, traced=True)
        return rerun.diagnosis if rerun else None

    def run_backward(
        self, run: Run, arguments: Sequence[nn.Module], seed: float, must_trace: bool = False
    ) -> Rerun | None:
        """This is not rate-limited. Its diagnosis is, since tracing is slow."""
        if not self._may_run(arguments):
            return None
        rerun = None if must_trace else self._attempt(run, arguments, seed, traced=False)
        if must_trace or (rerun and not rerun.gradients_are_finite and self._take_turn()):
            return self._attempt(run, arguments, seed, traced=True) or rerun
        return rerun

    def _may_run(self, arguments: Sequence[nn.Module]) -> bool:
        if not self._reporter.policy.settings.locate:
            return False
        # FSDP follows the order of the passes, so even one that is abandoned would upset it.
        return not compat.in_process_group() or not fsdp.is_sharded([*self._models, *arguments])

    def _take_turn(self) -> bool:
        limits, step = self._reporter.policy.limits, self._reporter.tracker.step
        if self._used >= limits.locate_burst and step - self._last_step < limits.locate_every:
            return False
        self._used, self._last_step = self._used + 1, step
        return True

    def _attempt(
        self, run: Run, arguments: Sequence[nn.Module], seed: float | None, traced: bool
    ) -> Rerun | None:
        # One rank alone must issue no collective, so a function that has one is abandoned there.
        with (
            self._reporter.log.survives("rerun a batch to find where a NaN began"),
            suppress(CollectiveRefused),
        ):
            return self._run(run, [*self._models, *arguments], seed, traced)
        return None

    def _run(self, run: Run, modules: list[nn.Module], seed: float | None, traced: bool) -> Rerun:
        with ExitStack() as stack:
            stack.callback(ModelState(modules).restore)
            parameters = [parameter for module in modules for parameter in module.parameters()]
            # The function may clear the gradients itself, and then it must find none to clear.
            stack.enter_context(_GradientsSetAside(parameters))
            stack.enter_context(compat.compilation_paused())
            stack.enter_context(ddp.bypassed())
            rows = RowWatch()
            models = self._models if traced else ()
            tracer = stack.enter_context(Tracer(models, traced and seed is not None, rows))
            losses: list[Tensor] = []
            with ExitStack() as forward, suppress(BackwardInRerun):
                if seed is None:
                    # The first run's activations are still there, and a second set may not fit.
                    forward.enter_context(
                        torch.autograd.graph.saved_tensors_hooks(_forget, _forget)
                    )
                if traced:
                    forward.enter_context(rows)
                losses = [loss for loss in run() if loss.requires_grad]
            tracer.stop_forward(losses)
            finite = True
            if seed is not None and losses:
                finite = _run_backward(losses, leaves_of(losses, parameters), seed)
            return Rerun(diagnose(tracer), finite)


class _GradientsSetAside:
    def __init__(self, leaves: Sequence[Tensor]) -> None:
        self._saved = [(leaf, leaf.grad) for leaf in leaves]

    def __enter__(self) -> None:
        for leaf, _ in self._saved:
            leaf.grad = None

    def __exit__(self, *error: object) -> None:
        for leaf, gradient in self._saved:
            leaf.grad = gradient


def _run_backward(losses: list[Tensor], leaves: list[Tensor], seed: float) -> bool:
    """Returns whether the gradients are finite."""
    seeds = [torch.full_like(loss, seed) for loss in losses]
    if compat.in_process_group():
        # Accumulating into `.grad` would start DDP's all-reduce.
        return _are_finite(torch.autograd.grad(losses, leaves, seeds, allow_unused=True))
    # Reentrant checkpointing allows only a real backward pass.
    with _GradientsSetAside(leaves):
        torch.autograd.backward(losses, seeds)
        return _are_finite([leaf.grad for leaf in leaves])


def _are_finite(gradients: Sequence[Tensor | None]) -> bool:
    dense = (compat.sparse_values(g) if g.is_sparse else g for g in gradients if g is not None)
    sums = read([each.sum(dtype=torch.float32) for each in dense if not each.is_complex()])
    return all(map(math.isfinite, sums))


def _forget(tensor: object) -> Any:
    return None
