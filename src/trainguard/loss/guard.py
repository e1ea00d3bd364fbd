"""Decides on the result of a loss function, and keeps a bad one from training."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batch.guard import BatchGuard
from ..batch.replacement import LastGoodArguments
from ..device import Flag, HostQueue, Values, all_of, read, to_device_of
from ..diagnosis.rerun import Rerunner
from ..incidents.findings import Finding
from ..incidents.reporter import Reporter
from ..model.batchnorm import largest_values
from ..model.guard import ModelGuard
from ..step.accumulation import MicroBatch
from ..step.backward import BackwardPass, leaves_of
from ..step.guard import StepGuard
from ..step.optimizers import Optimizers
from ..tracker import BatchInfo
from . import call as calls
from . import findings
from .backward import BackwardGuard
from .call import CallContext, LossCall, Purpose
from .decision import Decision, LossNumbers, decide_loss
from .errors import Errors
from .report import CallReport
from .results import with_loss
from .samples import InputSamples, rows_moved
from .saved import SavedCall
from .watchers import Watchers

_SKIP = Decision(skip=True, restore_statistics=True, grad_masked=True)


class Returned(NamedTuple):
    """One call that has returned."""

    saved: SavedCall
    call: LossCall
    # Its `batches` may still be guesses, and its `grad_masked` is not known yet.
    micro_batch: MicroBatch
    result: Any
    losses: list[tuple[Any, Tensor]]
    # Whether it trains, or `None` if it returned no loss to tell by.
    training: bool | None
    dummy: bool
    # The function ran its own backward pass, and maybe the optimizer too.
    ran_backward: bool
    stepped: bool
    samples: InputSamples


class LossGuard:
    def __init__(
        self,
        reporter: Reporter,
        queue: HostQueue,
        batches: BatchGuard,
        models: ModelGuard,
        steps: StepGuard,
        optimizers: Optimizers,
    ) -> None:
        self.reporter, self.queue = reporter, queue
        self.batches, self.models, self.steps = batches, models, steps
        self.rerunner = Rerunner(reporter, models)
        self._policy, self._tracker = reporter.policy, reporter.tracker
        self._optimizers = optimizers
        self.last_good = LastGoodArguments(reporter.log)
        self.watchers = Watchers()
        self.errors = Errors(reporter, models)
        self.backward = BackwardGuard(reporter, steps, self.errors)
        # For the backward pass under way: its batches, and whether a bad loss zeroes it.
        self._in_pass: list[tuple[BatchInfo, bool]] = []
        self._last_decision = Decision(False, False, False)

    def finish(self, returned: Returned, on_backward: Callable[[], None]) -> tuple[Any, bool]:
        """The result to hand to the user, and whether its batches are known to be good."""
        decision, found, saved = self._decide(returned)
        self._last_decision = decision
        micro_batch = returned.micro_batch._replace(
            batches=saved.batches, grad_masked=decision.grad_masked
        )
        raises = any(finding.action == "raised" for finding in found)
        restore = raises or decision.restore_statistics
        self.models.statistics.restore(micro_batch.statistics, restore)
        infos = [batch.info for batch in saved.batches]
        self.reporter.report(infos, found, saved.dump)
        self.reporter.enforce_budget(infos[-1])

        result, losses = returned.result, [loss for _, loss in returned.losses]
        if decision.skip is not False:
            # The zero stays on the real graph, since DDP and GradScaler need its backward pass.
            with torch.enable_grad():
                losses = [_zeroed(loss, decision.skip) for loss in losses]
            for (path, _), loss in zip(returned.losses, losses):
                result = with_loss(result, path, loss)
        if returned.ran_backward:
            on_backward()
            if not returned.stepped:
                self.steps.add(micro_batch)
        if any(loss.requires_grad for loss in losses):
            self.steps.keep_for_step(
                saved if self._policy.sync and not (returned.dummy or returned.stepped) else None
            )
            late = self._skip_if_it_trains(found) if not returned.training else []
            if late:
                decision, micro_batch = _SKIP, micro_batch._replace(grad_masked=True)
            self._await_backward(returned, saved, micro_batch, losses, decision, on_backward, late)
        return result, decision.skip is not True

    def trained_nothing(self, loss: Tensor | None) -> Flag:
        """Whether the latest call, which gave this loss, was skipped or had no row left."""
        skip, _, masked = self._last_decision if self._policy.active else (False, False, False)
        if skip is True or masked is False or loss is None:
            return skip
        flag = all_of([(loss.detach() == 0).all(), masked])
        return bool(flag) if self._policy.sync or not isinstance(flag, Tensor) else flag.reshape(())

    def close(self) -> None:
        self.last_good.forget()
        self.backward.close()

    def _decide(self, returned: Returned) -> tuple[Decision, list[Finding], SavedCall]:
        saved, training = returned.saved, bool(returned.training)
        statistics = self.models.statistics.after_forward()
        if returned.dummy:
            self._mark_computed(returned, saved.context)
            return _SKIP, [], saved
        row_losses = returned.call.row_losses
        trained = [each for each in row_losses if each.purpose is not Purpose.SCORING]
        # A NaN gradient that is not masked here must meet a guarded optimizer.
        later = not self._policy.sync and (bool(self._optimizers) or not training)
        # A loss that is returned as it is hides no NaN row, so the device need not look for one.
        returns = {id(loss) for _, loss in returned.losses}
        numbers = LossNumbers(
            [_total(loss) for _, loss in returned.losses],
            largest_values(statistics),
            [each.numbers[0] for each in trained if not (later and id(each.result) in returns)],
            [each.left_out for each in trained if each.left_out is not None],
            [each.skipping for each in trained if each.skipping is not None],
        )
        can_skip = training and not returned.ran_backward
        probes = returned.call.probes
        plain = [each.without_tensors() for each in row_losses]
        report = CallReport(
            saved.context,
            plain,
            statistics,
            training,
            can_skip,
            [advise for _, advise in probes],
            returned.call.has_left_out_unwanted,
        )
        samples = returned.samples.take() if saved.context.names.is_learning else []
        groups = [
            *numbers,
            samples,
            *(each.numbers for each in row_losses),
            *(tensors for tensors, _ in probes),
        ]
        same_inputs = returned.samples.are_same
        if later:
            self._mark_computed(returned, saved.context)
            self.queue.send(groups, partial(self._report_late, report, same_inputs))
            with torch.no_grad():
                return decide_loss(numbers, self._policy, training, can_skip), [], saved

        on_host, sampled, row_values = _split(self.queue.read(groups))
        decision = decide_loss(on_host, self._policy, training, can_skip)
        if decision.grad_masked is False and not any(each.zero_infinity for each in trained):
            returned.call.is_clean()

        def inputs_moved(after_fault: bool) -> bool | None:
            needs_read = after_fault and not sampled
            return rows_moved(read(returned.samples.take()) if needs_read else sampled, same_inputs)

        found: list[Finding] = []
        with self.reporter.log.survives("explain a loss"):
            context, found = report.explain(on_host, row_values, inputs_moved, saved)
            saved = saved if context is saved.context else saved._replace(context=context)
        self._mark_computed(returned, saved.context)
        return decision, found, saved

    def _mark_computed(self, returned: Returned, context: CallContext) -> None:
        for batch in context.batches:
            self._tracker.computed(batch, returned.micro_batch.function or 0, returned.training)

    def _report_late(
        self, report: CallReport, same_inputs: bool, values: list[Values], in_loop: bool
    ) -> None:
        numbers, sampled, row_values = _split(values)
        with self.reporter.log.survives("explain a loss"):
            moved = rows_moved(sampled, same_inputs)
            context, found = report.explain(numbers, row_values, lambda _: moved, None)
            self.reporter.record([batch.info for batch in context.batches], found)

    def _skip_if_it_trains(self, found: list[Finding]) -> list[Finding]:
        """A bad loss that was taken for evaluation is skipped after all if backward reaches it."""
        bad = (each for each in found if each.code == "non-finite-loss" and "batch" in each.details)
        decided = self._policy.decide(replace(each, remedy="skipped") for each in bad)
        return [each for each in decided if each.action == "skipped"]

    def _await_backward(
        self,
        returned: Returned,
        saved: SavedCall,
        micro_batch: MicroBatch,
        losses: list[Tensor],
        decision: Decision,
        on_backward: Callable[[], None],
        late: list[Finding],
    ) -> None:
        zeroed = []
        if decision.skip is True:
            inside = [parameter for module in saved.modules() for parameter in module.parameters()]
            leaves = leaves_of(losses, [*self.models.parameters(), *inside])
            zeroed = list(map(weakref.ref, leaves))
        context = saved.context if returned.call.may_recur else None
        statistics = self.models.statistics

        def restore_if_run_again(writes: int) -> None:
            # Checkpointing runs the forward pass a second time.
            if statistics.write_count() != writes:
                statistics.restore(micro_batch.statistics, decision.restore_statistics)

        # This function lives as long as the user's loss, so it must not refer to the batch.
        def enter(running: BackwardPass) -> None:
            on_backward()
            self.backward.note_reached(micro_batch.batches)
            self._optimizers.warn_if_blind()
            self.steps.add(micro_batch, running)
            self.reporter.record([batch.info for batch in micro_batch.batches], late)
            self._note_in_pass(running, micro_batch, decision.skip is True)
            running.zero_gradients(leaf for each in zeroed if (leaf := each()) is not None)
            if context is not None:
                again = LossCall(context)
                running.at_end(partial(calls.stop, again))
                calls.start(again, in_backward=True)
            if decision.restore_statistics is not False:
                running.at_end(partial(restore_if_run_again, statistics.write_count()))

        self.steps.passes.on_backward(losses, enter)

    def _note_in_pass(self, running: BackwardPass, micro_batch: MicroBatch, bad: bool) -> None:
        if not self._in_pass:
            running.at_end(self._in_pass.clear)
        self._in_pass += [(batch.info, bad) for batch in micro_batch.batches]
        if len(self._in_pass) > len(micro_batch.batches):
            running.after_success(partial(self._report_shared_pass, list(self._in_pass)))

    def _report_shared_pass(self, batches: Sequence[tuple[BatchInfo, bool]]) -> None:
        """Zeroing the gradients of a bad loss zeroes those of any loss that was added to it."""
        bad = [info for info, is_bad in batches if is_bad]
        good = [info for info, is_bad in batches if not is_bad and info.lost < info.size]
        if bad and good:
            fix = "Call backward on each loss by itself, and only the bad one is lost."
            self.reporter.record(good, findings.lost_with(bad[0], "had its loss added to", fix))


def _split(values: list[Values]) -> tuple[LossNumbers, Values, list[Values]]:
    """Takes apart the groups that `_decide` sent."""
    count = len(LossNumbers._fields)
    return LossNumbers(*values[:count]), values[count], values[count + 1 :]


def _total(loss: Tensor) -> Tensor:
    return loss if loss.numel() == 1 else loss.detach().sum(dtype=torch.float32)


def _zeroed(loss: Tensor, skip: Flag) -> Tensor:
    if not isinstance(skip, Tensor):
        return loss.masked_fill(torch.ones_like(loss, dtype=torch.bool), 0)
    return loss.masked_fill(to_device_of(skip.squeeze() if skip.dim() else skip, loss), 0)
