"""Checks each optimizer step by one norm over its gradients, which is the same on all ranks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import compat
from ..device import Flag, HostQueue, Values, any_row, read, sum_of
from ..incidents.device_errors import note_device_error
from ..incidents.findings import Action, Finding, batch_holds, ids_of
from ..incidents.reporter import Reporter
from ..incidents.text import some
from ..model.batchnorm import Snapshot, bad_statistics, largest_values, statistics_are_finite
from ..model.guard import ModelGuard
from ..tracker import BatchInfo
from . import scaler
from .accumulation import (
    Accumulated,
    Explainer,
    GradientMark,
    GradientProbes,
    MicroBatch,
    StepInputs,
)
from .backward import BackwardPass, BackwardPasses
from .decision import StepDecision, decide_step, is_sound
from .gradients import Gradients
from .state import CODE as BAD_STATE
from .state import StateCheck, parameter_names

# It bounds the batches that are kept for one step under a GradScaler.
_MOST_EXPLAINED = 64


class _Step(NamedTuple):
    """What it takes to report on one step, even after the next has begun."""

    batches: tuple[BatchInfo, ...]
    certain: bool
    grad_masked: Flag
    explainer: Explainer | None
    optimizer: Any
    parameters: list[Tensor]
    order: list[int]
    # The statistics at this step, if no loss has checked them.
    statistics: Snapshot
    # The optimizer is called even if the step is bad, with its gradients zeroed.
    steps_on_zeros: bool


class StepGuard:
    def __init__(
        self,
        reporter: Reporter,
        models: ModelGuard,
        queue: HostQueue,
        parameters: Callable[[], Iterable[Tensor]],
    ) -> None:
        self._reporter, self._policy, self._tracker = reporter, reporter.policy, reporter.tracker
        self._models, self._queue = models, queue
        self.passes = BackwardPasses()
        self._probes = GradientProbes(parameters)
        self._accumulated: Accumulated | None = None
        # The gradients as the last backward pass left them.
        self._mark: GradientMark | None = None
        # Several optimizers may share one backward pass, so the last step's inputs are kept.
        self._last: StepInputs | None = None
        self._stepped: set[int] = set()
        # A loss function may run backward and step by itself. This describes the one that runs.
        self._in_call: Callable[[], MicroBatch] | None = None
        self._stepped_in_call = False
        self._explainers: deque[Explainer] = deque(maxlen=1)
        # The step that a GradScaler has begun, until it calls the optimizer.
        self._scaled: tuple[int, StepInputs] | None = None
        self._state = StateCheck(models)
        # Each is called before each step, while the gradients are there, and gives advice.
        self.listeners: list[Callable[[BatchInfo], list[Finding]]] = []

    def add(self, micro_batch: MicroBatch, running: BackwardPass | None = None) -> None:
        """A backward pass has reached this micro-batch. `running` is that pass, until it ends."""
        if running is not None:
            if self._mark is not None and self._were_cleared(self._mark):
                self._accumulated = None
                self._tracker.gradients_cleared()
            running.at_end(self.mark_gradients)
        self._mark = None
        self._accumulated = Accumulated.of(self._accumulated, micro_batch)
        for batch in micro_batch.batches:
            self._tracker.accumulated(batch.info, micro_batch.function)

    def keep_for_step(self, explainer: Explainer | None) -> None:
        if explainer is not None:
            self._explainers.append(explainer)

    def enter_call(self, describe: Callable[[], MicroBatch]) -> None:
        self._in_call, self._stepped_in_call = describe, False

    def leave_call(self) -> bool:
        """Returns whether an optimizer stepped during the call."""
        self._in_call = None
        return self._stepped_in_call

    def close(self) -> None:
        self.passes.end()
        self._accumulated = self._last = self._scaled = None
        self._explainers.clear()

    def begin_scaled(self, optimizer: Any) -> StepInputs:
        """A GradScaler is about to step this optimizer, or to skip it without a word."""
        inputs = self._begin(optimizer)
        self._scaled, self._explainers = (id(optimizer), inputs), deque(maxlen=_MOST_EXPLAINED)
        return inputs

    def end_scaled(self) -> bool:
        """Returns whether the optimizer was called."""
        scaled, self._scaled = self._scaled, None
        return scaled is None

    def approve(self, optimizer: Any, gradients: Gradients, under_way: bool = False) -> bool:
        """Whether to call `step`. A fused optimizer is always called, and told by `found_inf`.

        If its step is `under_way` already, nobody would remove `found_inf`, so it is not set.
        """
        try:
            with torch.no_grad():
                if not gradients.collect(optimizer):
                    return True
                fused = not under_way and compat.obeys_found_inf(optimizer)
                return self._approve(optimizer, gradients, fused)
        except Exception as error:
            self.note_error(error)
            raise
        finally:
            gradients.release()

    def note_error(self, error: Exception) -> None:
        note_device_error(self._reporter, error, "at the optimizer's step")

    def mark_gradients(self) -> None:
        self._mark = self._probes.mark()

    def _were_cleared(self, mark: GradientMark) -> bool:
        """GradScaler or the user may skip a step, and clear the gradients unseen."""
        if mark.is_unchanged():
            return False
        left = [each for each in mark.gradients() if type(each) is Tensor and not each.is_sparse]
        # Clipping changes gradients too, and only their values tell it from `zero_grad`.
        if not left or not self._policy.sync:
            return True
        return not any(map(np.any, read([each.any() for each in left])))

    def _approve(self, optimizer: Any, gradients: Gradients, fused: bool) -> bool:
        policy, statistics = self._policy, self._models.statistics
        scaled, self._scaled = self._scaled, None
        begun = scaled[1] if scaled is not None and scaled[0] == id(optimizer) else None
        batches, accumulated, explainers = begun or self._begin(optimizer)
        unchecked = accumulated is not None and not accumulated.statistics_checked
        reads_now = self._reads_now(optimizer, fused)
        step = _Step(
            batches,
            accumulated is not None and accumulated.certain,
            accumulated is not None and accumulated.grad_masked,
            explainers[-1] if explainers else None,
            optimizer,
            gradients.parameters,
            gradients.order,
            statistics.after_forward() if unchecked else {},
            steps_on_zeros=not reads_now and not fused,
        )
        # A late report needs each gradient's norm, since by then the gradients have changed.
        squares = scaler.unscaled(gradients.squares(each=not reads_now), optimizer)
        if fused:
            scaler.make_found_inf_count(optimizer, squares)
        numbers = [[squares], largest_values(step.statistics)]
        # Ranks cannot tell each other what they masked. That all did shows as a norm of zero.
        maybe_masked = policy.repairs if compat.world_size() > 1 else step.grad_masked

        findings: list[Finding] = []
        if reads_now:
            decision, findings = self._decide_now(step, numbers, gradients, maybe_masked)
        else:
            decision = decide_step(squares, numbers[1], maybe_masked, policy)
            self._queue.send(numbers, partial(self._report_late, step))
        if accumulated is not None:
            statistics.restore(accumulated.first.statistics, decision.restore_statistics)
        self._report(step, findings)
        # A copy from the CPU has arrived already, and the batch to rerun is still at hand.
        self._queue.deliver(in_loop=True)
        self._reporter.enforce_budget(batches[-1])
        return _carry_out(decision, optimizer, gradients, fused)

    def _decide_now(
        self, step: _Step, numbers: list[list[Tensor]], gradients: Gradients, maybe_masked: Flag
    ) -> tuple[StepDecision, list[Finding]]:
        ((squares,), largest) = self._queue.read(numbers)
        all_zero = not any_row(squares)
        decision = decide_step(squares, largest, all_zero and bool(maybe_masked), self._policy)
        if decision.skip and all_zero and step.grad_masked is False:
            self._reporter.log.once(
                "zero norm",
                "trainguard skips steps whose gradients are all exactly zero: with many ranks "
                "that is how it knows that every rank lost its batch.",
            )
        if not is_sound(sum_of(squares)) and len(squares) < len(step.order):
            (squares,) = read([scaler.unscaled(gradients.squares(each=True), step.optimizer)])
        return decision, self._findings(step, [[squares], largest], may_rerun=True)

    def _begin(self, optimizer: Any) -> StepInputs:
        self._queue.deliver(in_loop=True)
        inputs = self._inputs_of(optimizer)
        explainers = tuple(e for e in self._explainers if e.batches[0].info in inputs.batches)
        self._explainers.clear()
        found: list[Finding] = []
        if not self._policy.ignores(BAD_STATE):
            loss_was_bad = inputs.batches[-1].skipped_for == "non-finite-loss"
            with self._reporter.log.survives("check the weights and the optimizer's state"):
                found = self._state.findings(optimizer, loss_was_bad)
        for listen in self.listeners:
            found += listen(inputs.batches[-1])
        if found:
            self._reporter.report(inputs.batches, self._policy.decide(found))
        return inputs._replace(explainers=explainers)

    def _inputs_of(self, optimizer: Any) -> StepInputs:
        if self._in_call is not None:
            self.add(self._in_call())
            self._stepped_in_call = True
        fresh = self._accumulated is not None or self._tracker.loaded_since_step()
        if fresh or self._last is None or id(optimizer) in self._stepped:
            self._last = StepInputs(self._tracker.finish_step(), self._accumulated)
            self._accumulated, self._mark, self._stepped = None, None, set()
        self._stepped.add(id(optimizer))
        return self._last

    def _reads_now(self, optimizer: Any, fused: bool) -> bool:
        policy = self._policy
        if fused and not optimizer.state:
            # A skipped first step still makes its state, and SGD's is then uninitialised memory.
            return policy.sync or any(group.get("momentum") for group in optimizer.param_groups)
        return policy.sync and (not fused or policy.may_raise)

    def _report_late(self, step: _Step, values: list[Values], in_loop: bool) -> None:
        self._report(step, self._findings(step, values, may_rerun=in_loop))

    def _report(self, step: _Step, findings: list[Finding]) -> None:
        if not findings:
            return
        # Among several micro-batches, the latest is dumped only if a rerun has shown it at fault.
        explainer, located = step.explainer, "cause" in findings[-1].details
        alone = explainer is not None and len(explainer.batches) == len(step.batches)
        dump = explainer.dump if explainer and (located or alone) else None
        self._reporter.report(step.batches, findings, dump)

    def _findings(self, step: _Step, values: list[Values], may_rerun: bool) -> list[Finding]:
        ((squares,), largest), policy = values, self._policy
        findings: list[Finding] = []
        if not is_sound(sum_of(squares)) and not policy.ignores("non-finite-grad"):
            # A bad loss whose gradients could not be masked in time is on record already.
            if all(info.skipped_for == "non-finite-loss" for info in step.batches):
                return []
            findings = self._explained(step, self._bad_gradients(step, squares), may_rerun)
            if policy.intervenes("non-finite-grad"):
                return policy.decide(findings)
        if not statistics_are_finite(largest):
            findings.append(bad_statistics(step.statistics))
        return policy.decide(findings)

    def _explained(self, step: _Step, finding: Finding, may_rerun: bool) -> list[Finding]:
        located = (
            step.explainer.explain_gradients(finding) if step.explainer and may_rerun else None
        )
        if located is not None:
            return located
        return [with_candidates(finding, step.batches, step.certain)]

    def _bad_gradients(self, step: _Step, squares: Any) -> Finding:
        names = parameter_names(self._models, step.optimizer)
        bad = np.flatnonzero(~np.isfinite(squares)).tolist() or [int(squares.argmax())]
        indexes = sorted(step.order[index] for index in bad)
        parameters = [names.get(id(step.parameters[index]), "?") for index in indexes]
        norm = "nan" if np.isnan(squares).any() else "inf in float32"
        wording: dict[Action, str] = {"skipped": "Skipped the step."}
        if step.steps_on_zeros:
            wording["skipped"] = "Stepped with zero gradients, since sync=False."
        return Finding(
            "non-finite-grad",
            f"the gradient norm is {norm}, from {some(parameters)} "
            f"({len(bad)} of {len(squares)} parameters).",
            "skipped",
            wording=wording,
            details={"parameters": parameters},
        )


def with_candidates(finding: Finding, batches: Sequence[BatchInfo], certain: bool) -> Finding:
    """For bad gradients whose origin is not known."""
    held = [each for info in batches for each in info.utterances]
    found = finding.found
    if len(batches) > 1:
        found += f" They are the sum of {len(batches)} batches."
    elif certain:
        found += batch_holds(held)
    details = {**finding.details, "candidates": list(ids_of(held))}
    return replace(finding, found=found, details=details if certain else finding.details)


def _carry_out(decision: StepDecision, optimizer: Any, gradients: Gradients, fused: bool) -> bool:
    """Returns whether to call `step`."""
    if not isinstance(decision.skip, Tensor):
        return not decision.skip
    if fused:
        scaler.skip_on_device(optimizer, decision.skip)
    else:
        gradients.zero(unless=~decision.skip)
    return True
