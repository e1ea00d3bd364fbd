"""Guards the steps of DeepSpeed's optimizers, which keep the gradients to themselves.

DeepSpeed measures their norm over all ranks, and then calls the torch optimizer within. So the
guard decides there, by that norm, and needs no collective of its own.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ...compat.devices import world_size
from ...compat.optimizers import note_skipped_step
from ...explain.step.deepspeed import report_bad_gradients, report_overflow
from ...incidents.reporter import Reporter
from ...patching import Patch, SharedPatches
from ..model.models import ModelGuard
from .accumulation import StepInputs
from .steps import StepGuard
from .verdict import decide_step, is_sound

_ENGINE = "deepspeed.runtime.engine"


def deepspeeds_within(optimizer: Any) -> Any:
    """DeepSpeed's optimizer, also from within Accelerate's wrapper. Otherwise `None`."""
    base = getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "DeepSpeedOptimizer", ())
    found = (optimizer, getattr(optimizer, "optimizer", None)) if base else ()
    return next((each for each in found if isinstance(each, base)), None)


class DeepSpeedSteps:
    def __init__(
        self, steps: StepGuard, models: ModelGuard, reporter: Reporter, add: Callable[[Any], None]
    ) -> None:
        """`add` is the method that guards an optimizer."""
        self._steps, self._models, self._reporter = steps, models, reporter
        self._policy, self._add = reporter.policy, weakref.WeakMethod(add)
        self._engines: weakref.WeakSet[Any] = weakref.WeakSet()

    def watch(self) -> None:
        self._engines.clear()
        if _ENGINE in sys.modules:
            _watchers.add(self)
            _stand_in.acquire(id(self))

    def close(self) -> None:
        _watchers.discard(self)
        _stand_in.release(id(self))

    def meet(self, engine: Any) -> None:
        """The model may have been guarded before its engine was made."""
        if engine not in self._engines and self._policy.active:
            self._engines.add(engine)
            guarded, add = set(map(id, self._models.parameters())), self._add()
            if add is not None and not guarded.isdisjoint(map(id, engine.parameters())):
                add(engine.optimizer)

    def step(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        inner, scale = optimizer.optimizer, _reducible_scale(optimizer)
        inputs, plain = self._steps.begin_without_gradients(inner), inner.step
        is_skipped: bool | None = None

        def inner_step(*args: Any, **kwargs: Any) -> Any:
            # It is called once for each group of parameters.
            nonlocal is_skipped
            is_skipped = self._skips(optimizer, inputs) if is_skipped is None else is_skipped
            return None if is_skipped else plain(*args, **kwargs)

        own = {name: value for name, value in vars(inner).items() if name == "step"}
        vars(inner)["step"] = inner_step
        try:
            result = step()
        finally:
            del vars(inner)["step"]
            vars(inner).update(own)
        overflow = bool(getattr(optimizer, "overflow", False))
        if overflow or is_skipped:
            note_skipped_step(inner)
            self._reporter.tracker.note_skipped_step(inputs.batches)
        if overflow and scale is not None:
            report_overflow(self._reporter, inputs, scale)
        elif overflow or not is_sound(_squared_norm(optimizer) or 0.0):
            if inputs.accumulated is not None and self._policy.intervenes("non-finite-grad"):
                self._models.statistics.restore(inputs.accumulated.first.statistics)
            report_bad_gradients(self._reporter, inputs, by_deepspeed=overflow)
        if self._reporter.tracker.budget.is_unchecked:
            self._reporter.enforce_budget(inputs.batches[-1])
        return result

    def _skips(self, optimizer: Any, inputs: StepInputs) -> bool:
        square, accumulated = _squared_norm(optimizer), inputs.accumulated
        if square is None:
            self._reporter.log.once(
                "deepspeed norm",
                "DeepSpeed gives no gradient norm, so trainguard cannot skip its steps. A lost "
                "batch adds no gradient, but momentum still moves the weights. Leave "
                "compute_grad_norm on.",
            )
            return False
        if square and is_sound(square):
            return False
        # Ranks cannot tell each other what they masked. That all did shows as a norm of zero.
        masked = accumulated is not None and bool(accumulated.grad_masked)
        masked = self._policy.repairs if world_size() > 1 else masked
        return bool(decide_step([square], [], masked, self._policy).skip)


def _squared_norm(optimizer: Any) -> float | None:
    norm = getattr(optimizer, "_global_grad_norm", None)
    if norm is None:
        return None
    # DeepSpeed gives a non-finite norm as a negative one.
    value = float(norm)
    return float("nan") if value < 0 else value * value


def _reducible_scale(optimizer: Any) -> float | None:
    """The loss scale, if DeepSpeed would answer an overflow by lowering it."""
    scaler = getattr(optimizer, "loss_scaler", None)
    is_dynamic = getattr(scaler, "dynamic", False) and scaler.cur_scale > scaler.min_scale  # type: ignore[union-attr]
    return float(optimizer.loss_scale) if is_dynamic else None


_watchers: weakref.WeakSet[DeepSpeedSteps] = weakref.WeakSet()


def _step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    for watcher in list(_watchers):
        watcher.meet(engine)
    return original(engine, *args, **kwargs)


@functools.cache
def _patches() -> list[Patch]:
    return [Patch(sys.modules[_ENGINE].DeepSpeedEngine, "step", _step, runs_model=True)]


_stand_in = SharedPatches(_patches)
