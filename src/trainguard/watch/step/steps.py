"""Screens each optimizer step by one norm over its gradients, which is the same on all ranks."""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ...compat.devices import world_size
from ...compat.optimizers import steps_for_joined_ranks
from ...device import HostQueue, Values, any_of, read_lists
from ...explain.step.report import report_step
from ...explain.step.skipped import report_skipped, skipped_by_trainer
from ...explain.step.weights import CODE as BAD_STATE
from ...explain.step.weights import bad_rate, check_state, overflowing_moments
from ...incidents.device_errors import note_device_error
from ...incidents.findings import Finding
from ...incidents.record import Incident
from ...incidents.reporter import Reporter
from ...monitors.protocol import Monitors
from ..loss.call import Call
from ..model.models import ModelGuard
from ..model.statistics import largest_values
from . import scaler
from .accumulation import Accumulated, GradientProbes, Step, StepInputs
from .gradients import Gradients
from .passes import BackwardPasses, MicroBatch
from .verdict import FLOAT16_MAX, FLOAT32_MAX, StepDecision, decide_step, is_sound

# It bounds the batches that are kept for one step under a GradScaler.
_MOST_CALLS = 64
# By then every optimizer of a loop has stepped.
STEPS_FOR_OPTIMIZERS = 10


class StepGuard:
    def __init__(
        self,
        reporter: Reporter,
        models: ModelGuard,
        queue: HostQueue,
        monitors: Monitors,
        parameters: Callable[[], Iterable[Tensor]],
    ) -> None:
        self._reporter, self._policy, self._tracker = reporter, reporter.policy, reporter.tracker
        self._models, self._queue, self._monitors = models, queue, monitors
        self._probes = GradientProbes(parameters)
        self.mark_gradients, self.stop_probing = self._probes.mark, self._probes.stop
        self.forget_parameters = models.on_freed = self._probes.forget
        self.passes = BackwardPasses(self.add, self.mark_gradients)
        self._accumulated: Accumulated | None = None
        # Several optimizers may share one backward pass, so the last step's inputs are kept.
        self._last: StepInputs | None = None
        self._stepped: set[int] = set()
        # The `id` of each optimizer that has stepped in this stage, and the steps before that.
        self.in_use: set[int] = set()
        self._stage_began = 0
        # The tracker's `loads` at the last backward pass, and whether an optimizer that is not
        # guarded has stepped since.
        self._loads, self.other_has_stepped = 0, False
        # The call that is running. A loss function may run backward and step by itself.
        self.running: Call | None = None
        # The calls that may have to be run again, to explain the coming step.
        self.calls: deque[Call] = deque(maxlen=1)
        # The step that a GradScaler has begun, until it calls the optimizer.
        self._scaled: tuple[int, StepInputs] | None = None
        # For each optimizer, by its `id`: what it and the weights were when last checked.
        self._checked: dict[int, tuple[int, ...]] = {}

    def add(self, micro_batch: MicroBatch, in_backward: bool = False) -> None:
        """A backward pass has reached this micro-batch, or is reaching it `in_backward`."""
        if in_backward and self._probes.marked and self._were_cleared():
            self._reporter.raise_any(self._note_cleared(self._is_next(micro_batch)))
        self._probes.marked, self._loads, self.other_has_stepped = [], self._tracker.loads, False
        self._accumulated = Accumulated.of(self._accumulated, micro_batch)
        for batch in micro_batch.batches:
            self._tracker.accumulated(batch.info, micro_batch.function)

    def begin_stage(self) -> None:
        """Another model or optimizer takes over, as in a sweep or after a change of head."""
        with self._reporter.log.survives("read the last results from the device"):
            self._queue.deliver(wait=True)
        self._reporter.begin_stage()
        self._monitors.on_stage()
        self.in_use, self._stage_began = set(), self._tracker.due_steps

    def note_new_optimizer(self) -> None:
        if abs(self._tracker.due_steps - self._stage_began) > STEPS_FOR_OPTIMIZERS:
            self.begin_stage()

    def look_for_skip(self) -> None:
        """A skip shows at the next backward pass, and after a run's last there is none."""
        if self._probes.marked and self._policy.active and not self.passes.under_way():
            with self._reporter.log.survives("look for a skipped step"):
                if self._were_cleared():
                    self._note_cleared(is_next_batch=True)

    def _is_next(self, micro_batch: MicroBatch) -> bool:
        is_loaded = any(batch.info.source is not None for batch in micro_batch.batches)
        return self._tracker.loads != self._loads or not is_loaded

    def _note_cleared(self, is_next_batch: bool) -> list[Incident]:
        batches, self._accumulated = self._tracker.gradients_cleared(), None
        last = None if self._last is None else len(self._last.batches)
        # A pass on the same batch again, or another optimizer's step, has used these gradients.
        is_used = self.other_has_stepped or not is_next_batch
        found = [] if is_used else skipped_by_trainer(self._probes, batches, last, self._policy)
        self._probes.marked = []
        return report_skipped(self._reporter, batches, found)

    def close(self) -> None:
        self.passes.end()
        self._accumulated = self._last = self._scaled = None
        self.calls.clear()
        self.forget_parameters()

    def begin_scaled(self, optimizer: Any) -> StepInputs:
        """A GradScaler is about to step this optimizer, or to skip it without a word."""
        inputs = self._begin(optimizer)
        self._scaled, self.calls = (id(optimizer), inputs), deque(maxlen=_MOST_CALLS)
        return inputs

    def begin_without_gradients(self, optimizer: Any) -> StepInputs:
        """For a trainer that has moved the gradients off the parameters."""
        return self._begin(optimizer, sees_gradients=False)

    def end_scaled(self) -> bool:
        """Returns whether the optimizer was called."""
        scaled, self._scaled = self._scaled, None
        return scaled is None

    def approve(self, optimizer: Any, gradients: Gradients, fused: bool) -> bool:
        """Whether to call `step`. A `fused` optimizer is always called, and told by `found_inf`."""
        try:
            reads_now = self._reads_now(optimizer) if fused else self._policy.sync
            # A late report needs each gradient's norm, since by then the gradients have changed.
            squares, measured = gradients.squares(optimizer, each=not reads_now)
            if squares is None:
                return True
            scaled, self._scaled = self._scaled, None
            inputs = scaled[1] if scaled and scaled[0] == id(optimizer) else self._begin(optimizer)
            unchecked = inputs.accumulated is not None and not inputs.accumulated.statistics_checked
            statistics = self._models.statistics.after_forward() if unchecked else {}
            if "found_inf" in vars(optimizer):
                squares = scaler.unscaled(squares, optimizer)
            if fused:
                scaler.make_found_inf_count(optimizer, squares)
            numbers = [[squares], largest_values(statistics) if statistics else []]
            values = self._queue.read(numbers) if reads_now else None
            if fused and reads_now and scaler.would_leave_momentum_unwritten(optimizer):
                return False
            limit = FLOAT16_MAX if gradients.has_float16 else FLOAT32_MAX
            if values is not None and _is_clear(values, limit):
                if self._tracker.budget.is_unchecked:
                    self._reporter.enforce_budget(inputs.batches[-1])
                return True
            parameters, order = gradients.parameters_of(optimizer), gradients.order
            step = Step(inputs, optimizer, parameters, order, statistics, not (reads_now or fused))
            with torch.no_grad():
                if values is None:
                    zero = None if fused else partial(gradients.zero, measured)
                    return self._decide_on_device(step, numbers, zero)
                return self._decide_now(step, values, gradients)
        except Exception as error:
            self.note_error(error)
            raise

    def are_bad_already(self, optimizer: Any, gradients: Gradients) -> bool:
        """For the gradients that wait when a closure begins. SAM moves the weights by those."""
        if self._accumulated is None or type(optimizer).__module__.startswith("torch.optim."):
            return False
        squares, _ = gradients.squares(optimizer, each=False)
        return squares is not None and not is_sound(sum(read_lists([squares])[0]))

    def note_error(self, error: Exception) -> None:
        note_device_error(self._reporter, error, "at the optimizer's step")

    def _were_cleared(self) -> bool:
        """GradScaler or the user may skip a step, and clear the gradients unseen."""
        if self._probes.is_unchanged():
            return False
        left = [
            each for each in self._probes.gradients() if type(each) is Tensor and not each.is_sparse
        ]
        # Clipping changes gradients too, and only their values tell it from `zero_grad`.
        if not left or not self._policy.sync:
            return True
        return not any(read_lists([each.any() for each in left]))

    def _reads_now(self, fused: Any) -> bool:
        if not fused.state:
            # A skipped first step still makes its state, and SGD's is then uninitialised memory.
            return self._policy.sync or any(group.get("momentum") for group in fused.param_groups)
        return self._policy.may_raise

    def _begin(self, optimizer: Any, sees_gradients: bool = True) -> StepInputs:
        self._reporter.progress.loop_thread = threading.get_ident()
        # A forward pass has opened the run folder, unless only the optimizer is guarded.
        if self._accumulated is None:
            self._reporter.start_training()
        if self._queue.pending:
            self._queue.deliver(in_loop=True)
        if self.running is not None:
            self.add(_so_far(self.running))
            self.running.stepped = True
        is_fresh = self._accumulated is not None or bool(self._tracker.loaded_since_step())
        if is_fresh or self._last is None or id(optimizer) in self._stepped:
            self._last = StepInputs(self._tracker.finish_step(), self._accumulated)
            self._accumulated, self._probes.marked, self._stepped = None, [], set()
        self._stepped.add(id(optimizer))
        self.in_use.add(id(optimizer))
        batches, accumulated, _ = self._last
        calls = []
        for call in self.calls:
            calls += [call] if call.batches[0].info in batches else []
        self.calls.clear()
        found: list[Finding] = []
        # Loading a checkpoint gives an optimizer a new `state`.
        state = (
            id(getattr(optimizer, "state", None)),
            len(optimizer.param_groups),
            self._models.loads,
        )
        is_new = sees_gradients and state != self._checked.get(id(optimizer))
        if is_new and not self._policy.ignores(BAD_STATE):
            if id(optimizer) not in self._checked:
                weakref.finalize(optimizer, self._checked.pop, id(optimizer), None).atexit = False
            self._checked[id(optimizer)] = state
            with self._reporter.log.survives("check the weights and the optimizer's state"):
                found = check_state(self._models, optimizer, batches[-1])
        for group in optimizer.param_groups:
            # A power of a negative number is complex, and a rate on a device would take a read.
            rate = group.get("lr")
            is_known = isinstance(rate, (float, complex)) or getattr(rate, "is_cpu", False)
            if is_known and (isinstance(rate, complex) or not math.isfinite(rate)):
                found += bad_rate(rate) if not found else []
        for monitor in self._monitors.on_step if sees_gradients else ():
            found += () if monitor.is_idle else monitor.on_step(batches[-1], optimizer)
        if found:
            self._reporter.report(batches, self._policy.decide(found))
        return StepInputs(batches, accumulated, tuple(calls))

    def _decide(self, step: Step, squares: Any, largest: Any) -> StepDecision:
        accumulated = step.inputs.accumulated
        masked = accumulated is not None and accumulated.grad_masked
        # Ranks cannot tell each other what they masked. That all did shows as a norm of zero.
        has_joined = accumulated is None and steps_for_joined_ranks(step.optimizer)
        masked = self._policy.repairs if world_size() > 1 and not has_joined else masked
        if not isinstance(squares, Tensor):
            masked = not any(squares) and bool(masked)
        decision = decide_step(squares, largest, masked, self._policy)
        if accumulated is not None:
            statistics = accumulated.first.statistics
            self._models.statistics.restore(statistics, decision.restore_statistics)
        return decision

    def _decide_now(self, step: Step, values: list[Values], gradients: Gradients) -> bool:
        (squares,), largest = values
        if gradients.has_float16 and is_sound(sum(squares)):
            overflowing = overflowing_moments(step.optimizer)
            if overflowing:
                squares = [
                    math.inf if id(step.parameters[at]) in overflowing else 0.0 for at in step.order
                ]
        is_empty, accumulated = not any(squares), step.inputs.accumulated
        decision = self._decide(step, squares, largest)
        if decision.skip and is_empty and (accumulated is None or accumulated.grad_masked is False):
            self._reporter.log.once(
                "zero norm",
                "trainguard skips steps whose gradients are all exactly zero: with many ranks "
                "that is how it knows that every rank lost its batch.",
            )
        if not is_sound(sum(squares)) and len(squares) < len(step.order):
            each, _ = gradients.squares(step.optimizer, each=True)
            (squares,) = (
                [squares] if each is None else read_lists([scaler.unscaled(each, step.optimizer)])
            )
        if decision.skip:
            self._tracker.note_skipped_step(step.inputs.batches)
        report_step(self._reporter, self._models, step, squares, largest, may_rerun=True)
        self._reporter.enforce_budget(step.inputs.batches[-1])
        return not decision.skip

    def _decide_on_device(
        self, step: Step, numbers: list[list[Tensor]], zero: Callable[[Tensor], None] | None
    ) -> bool:
        """`zero` clears the gradients unless its flag is set. A fused optimizer needs none."""
        (squares,), largest = numbers
        self._queue.send(numbers, partial(self._report_late, step))
        skip = self._decide(step, squares, largest).skip
        # A copy from the CPU has arrived already, and the batch to rerun is still at hand.
        self._queue.deliver(in_loop=True)
        self._reporter.enforce_budget(step.inputs.batches[-1])
        if not isinstance(skip, Tensor):
            return not skip
        if zero is None:
            scaler.skip_on_device(step.optimizer, skip)
        else:
            zero(~skip)
        return True

    def _report_late(self, step: Step, values: list[Values], in_loop: bool) -> None:
        if not _is_clear(values):
            (squares,), largest = values
            is_masked = not any(squares) and any(b.lost or b.dummy for b in step.inputs.batches)
            if decide_step(squares, largest, is_masked, self._policy).skip:
                self._tracker.note_skipped_step(step.inputs.batches)
            report_step(self._reporter, self._models, step, squares, largest, may_rerun=in_loop)


def _is_clear(values: list[Values], limit: float = FLOAT32_MAX) -> bool:
    """A norm of zero may mean that the guard has masked every gradient away."""
    (squares,), largest = values
    return 0 < sum(squares) <= limit and math.isfinite(sum(chain(*largest)))


def _so_far(call: Call) -> MicroBatch:
    """For an optimizer that steps before the function has returned."""
    micro_batch = MicroBatch(call.batches, call.order, call.statistics, call.plan.key)
    masks = (each.left_out for each in call.row_losses)
    micro_batch.grad_masked = any_of([call.dummy, *(m.any() for m in masks if m is not None)])
    return micro_batch
