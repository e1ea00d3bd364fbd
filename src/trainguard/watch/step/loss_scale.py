"""Sees the steps that GradScaler skips, and keeps its scale where no scale could help.

GradScaler takes every non-finite gradient for an overflow. One bad row in every few batches then
halves the scale again and again, until nothing trains.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...compat.devices import world_size
from ...compat.optimizers import (
    grad_scaler_class,
    initial_scale,
    is_called_after_overflow,
    scaler_numbers,
    undo_backoff,
)
from ...device import PendingCopy, has_streams, number
from ...explain.step.overflow import find_incurable, report_falls, report_incurable
from ...incidents.findings import Finding
from ...incidents.reporter import Reporter
from ...parallel import collectives
from ...patching import Patch, SharedPatches
from ...progress import STEP
from ..loss.call import Call
from ..model.models import ModelGuard
from .accumulation import StepInputs
from .optimizers import Optimizers
from .steps import StepGuard

# The scaler is still searching for its first scale until so many steps have been taken.
_STEPS_TO_SETTLE = 4
# So many falls with no growth between them are logged.
_FALLS_TO_LOG = 4


class _Outcome(NamedTuple):
    """One call of `GradScaler.step`."""

    inputs: StepInputs
    numbers: PendingCopy
    # The ranks have exchanged gradients since the step before.
    is_shared: bool


@dataclass
class _History:
    """What is known of one GradScaler. It is the same on all ranks."""

    # The scale that its last fall left, so a higher one has grown since.
    settled: float
    taken: int = 0
    falls: int = 0
    skipped_in_a_row: int = 0
    collectives: int = 0
    # A fused optimizer is told of an overflow on the device, so the host learns of it a step late.
    pending: deque[_Outcome] = field(default_factory=deque)
    # The last step to be judged, since several optimizers may share it.
    judged: object = None
    calls: tuple[Call, ...] = ()
    # For each fall that the next `update` is to undo: the steps that had passed without one.
    undo: list[int] = field(default_factory=list)


class LossScale:
    def __init__(
        self, reporter: Reporter, models: ModelGuard, steps: StepGuard, optimizers: Optimizers
    ) -> None:
        self._reporter, self._policy = reporter, reporter.policy
        self._models, self._steps, self.optimizers = models, steps, optimizers
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
        self._loss_is_guarded = False
        optimizers.keep_alive(self)

    def watch(self) -> None:
        _watchers.add(self)
        _stand_ins.acquire(id(self))

    def note_guarded_loss(self) -> None:
        self._loss_is_guarded = True

    def close(self) -> None:
        _watchers.discard(self)
        _stand_ins.release(id(self))
        self._histories.clear()

    def step(self, scaler: Any, optimizer: Any, inner: Any, step: Callable[[], Any]) -> Any:
        if scaler not in self._histories:
            self._histories[scaler] = _History(initial_scale(scaler))
        if "update" not in vars(scaler) and _has_own_update(type(scaler)):
            vars(scaler)["update"] = functools.partial(_update_once, weakref.ref(scaler))
        history, thread = self._histories[scaler], self._reporter.progress.thread
        outer, thread.activity = thread.activity, (STEP, self._reporter.tracker.last_computed_ids)
        try:
            # The read of this step's loss has brought them, so all ranks judge them here.
            while history.pending and (self._reruns() or history.pending[0].numbers.has_arrived()):
                self._judge(scaler, history, history.pending.popleft(), is_late=True)
            inputs = self._steps.begin_scaled(inner)
            try:
                result = step()
            finally:
                was_called = self._steps.end_scaled()
            self._note(scaler, optimizer, history, inputs, was_called)
            return result
        except Exception as error:
            self._steps.note_error(error)
            raise
        finally:
            thread.activity = outer

    def after_update(self, scaler: Any, was_automatic: bool) -> None:
        history = self._histories.get(scaler)
        if history is not None:
            for steps_before in history.undo if was_automatic else ():
                undo_backoff(scaler, steps_before)
            history.undo, history.calls = [], ()

    def _reruns(self) -> bool:
        """It follows from the settings alone, so that all ranks give one answer."""
        policy = self._policy
        wanted = policy.sync and policy.settings.locate and not policy.ignores("non-finite-grad")
        return wanted and self._loss_is_guarded

    def _note(
        self, scaler: Any, optimizer: Any, history: _History, inputs: StepInputs, was_called: bool
    ) -> None:
        before, history.collectives = history.collectives, collectives.issued()
        history.calls = inputs.calls or history.calls
        if was_called and not is_called_after_overflow(optimizer):
            history.taken, history.skipped_in_a_row = history.taken + 1, 0
            return
        numbers = scaler_numbers(scaler, optimizer)
        is_late = was_called and has_streams(numbers[0].device)
        outcome = _Outcome(
            inputs._replace(calls=history.calls),
            PendingCopy([numbers], wait=not is_late),
            is_shared=history.collectives != before and world_size() > 1,
        )
        if is_late:
            history.pending.append(outcome)
        else:
            self._judge(scaler, history, outcome, is_late=False)

    def _judge(self, scaler: Any, history: _History, outcome: _Outcome, is_late: bool) -> None:
        scale, steps_before, *found = map(number, outcome.numbers.values()[0])
        inputs = outcome.inputs
        if not any(found):
            history.taken, history.skipped_in_a_row = history.taken + 1, 0
            return
        if history.judged is inputs.batches:
            return
        self._reporter.tracker.note_skipped_step(inputs.batches)
        history.judged, lowered = inputs.batches, scale * scaler.get_backoff_factor()
        if scale > history.settled or (history.taken < _STEPS_TO_SETTLE and scale > 1):
            # The scaler tries scales that are too high on purpose: at first, and after each growth.
            history.settled, history.falls = lowered, 0
            return
        history.skipped_in_a_row += 1
        incurable = find_incurable(inputs, outcome.is_shared) if self._reruns() else None
        if incurable is not None and self._policy.intervenes("non-finite-grad"):
            history.undo.append(int(steps_before))
            if inputs.accumulated is not None and not is_late:
                self._models.statistics.restore(inputs.accumulated.first.statistics)
        else:
            history.settled = lowered
        if incurable is not None:
            report_incurable(self._reporter, inputs, *incurable)
        else:
            history.falls += 1
            if history.falls == _FALLS_TO_LOG:
                traceable = inputs if self._reruns() else inputs._replace(calls=())
                report_falls(self._reporter, traceable, _FALLS_TO_LOG, scale, lowered)
        self._enforce_budget(history, inputs, lowered)

    def _enforce_budget(self, history: _History, inputs: StepInputs, scale: float) -> None:
        self._reporter.enforce_budget(inputs.batches[-1])
        if history.skipped_in_a_row >= self._policy.limits.max_lost_batches:
            count, history.skipped_in_a_row = history.skipped_in_a_row, 0
            found = f"GradScaler skipped {count} steps in a row, and its scale is {scale:g}."
            finding = Finding("budget", found, "raised", details={"cause": "loss-scale"})
            self._reporter.report(inputs.batches, self._policy.decide([finding]))


_watchers: weakref.WeakSet[LossScale] = weakref.WeakSet()


def _step(
    original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    step = functools.partial(original, scaler, optimizer, *args, **kwargs)
    for watcher in list(_watchers) if scaler.is_enabled() else ():
        inner = watcher.optimizers.claim(optimizer)
        if inner is not None:
            return watcher.step(scaler, optimizer, inner, step)
    return step()


def _update(original: Callable[..., None], scaler: Any, new_scale: Any = None) -> None:
    original(scaler, new_scale)
    for watcher in list(_watchers):
        watcher.after_update(scaler, was_automatic=new_scale is None)


def _has_own_update(kind: Any) -> bool:
    """As FSDP's ShardedGradScaler, whose `update` does not end in the one that is patched."""
    return kind.update is not grad_scaler_class().update


def _update_once(reference: Callable[[], Any], new_scale: Any = None) -> None:
    scaler = reference()
    del vars(scaler)["update"]
    _update(type(scaler).update, scaler, new_scale)


@functools.cache
def _patches() -> list[Patch]:
    kind = grad_scaler_class()
    return [Patch(kind, "step", _step, runs_model=True), Patch(kind, "update", _update)]


_stand_ins = SharedPatches(_patches)
