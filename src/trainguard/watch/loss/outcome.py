"""Screens the result of a loss function, and keeps a bad one from training."""

from __future__ import annotations

import math
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ... import tree
from ...compat.devices import world_size
from ...compat.versions import TORCH_2
from ...device import Flag, HostQueue, Values, all_of
from ...explain.errors.notes import Errors
from ...explain.loss import empty_terms, skipping, stand_ins
from ...explain.loss.groups import cut_across
from ...explain.loss.kept import dump_call
from ...explain.loss.moved import identify, with_blame_on_loop
from ...explain.loss.report import explain_call
from ...explain.loss.samples import take_samples
from ...explain.rerun import take_back_statistics
from ...explain.rows.findings import repair_loss
from ...explain.step.skipped import take_back_nan
from ...incidents.findings import Finding
from ...incidents.reporter import Reporter
from ...losses.screened import LossRows
from ...monitors.protocol import Monitors
from ..loader.batches import BatchGuard
from ..loader.replacement import LastGoodArguments
from ..model.models import ModelGuard, are_same
from ..model.statistics import Snapshot, largest_values
from ..step.optimizers import Optimizers
from ..step.passes import BackwardPass, MicroBatch
from ..step.steps import StepGuard
from ..training import Purpose
from . import running
from .backward import BackwardGuard
from .call import Call, CallPlan
from .decision import SKIP, TRAIN, Decision, LossNumbers, decide_loss, zeroed
from .results import with_loss, without_non_finite
from .sizes import BatchSizes
from .visits import tell_monitors


class LossGuard:
    """What all the loss functions of one guard share."""

    def __init__(
        self,
        reporter: Reporter,
        queue: HostQueue,
        batches: BatchGuard,
        models: ModelGuard,
        steps: StepGuard,
        optimizers: Optimizers,
        monitors: Monitors,
    ) -> None:
        self.reporter, self.queue, self.monitors = reporter, queue, monitors
        self.batches, self.models, self.steps = batches, models, steps
        self._policy, self._tracker = reporter.policy, reporter.tracker
        self._optimizers = optimizers
        self.last_good = LastGoodArguments(reporter.log)
        self.sizes = BatchSizes()
        self.errors = Errors(reporter, models, self.sizes)
        self.backward = BackwardGuard(reporter, steps, self.errors)
        self._last_decision = TRAIN
        # For a trainer that pairs results with rows. It sets this back before each call.
        self.latest_gaps: tuple[int, ...] = ()

    def finish(
        self, call: Call, result: Any, located: tree.Located, losses: list[Tensor]
    ) -> tuple[Any, bool]:
        """The result to hand to the user, and whether its batches are known to be good."""
        statistics = self.models.statistics
        found: list[Finding] = []
        after = statistics.after_forward()
        is_dummy = call.dummy
        if is_dummy:
            decision = SKIP
            take_back_statistics(call)
            # The ranks of a plain loop may gather their lists, which must then stay even.
            may_be_uneven = self.batches.strips or self.batches.never_gathers or world_size() == 1
            # In training a counter may time the steps, and must go on with the loop.
            if call.before is not None and may_be_uneven and not call.expected.training:
                call.before.restore()
        else:
            call.losses = losses
            decision, found = self._decide(call, losses, after)
            if decision.skip is True and call.function is not None:
                with self.reporter.log.survives("take a NaN out of what the function keeps"):
                    call.plan.habits.use_spares(call.roots(call.function, call.arguments))
            if found and (call.has_bad_index or decision.skip is True or not call.training):
                with self.reporter.log.survives("find the rows that cause a bad loss"):
                    if (culprits := repair_loss(call, found)) is not None:
                        if not call.shapes:
                            stand_ins.note_first_run(culprits.smaller, call, result)
                        return culprits, False
            is_smaller = call.repairs or call.is_remade
            if is_smaller and call.training and not call.ran_backward and decision.skip is not True:
                with self.reporter.log.survives("look at how a smaller batch is reshaped"):
                    cuts = self._policy.decide(cut_across(call, losses))
                    found = [*found, *cuts]
                    if any(each.action == "skipped" for each in cuts):
                        decision = SKIP
                        statistics.restore(call.statistics)
        self._last_decision = decision
        for batch in call.batches:
            self._tracker.computed(batch, call.plan.key, call.training)
        if found:
            found = with_blame_on_loop(call, found)
            if any(finding.action == "raised" for finding in found):
                statistics.restore(call.statistics)
            self.reporter.report(
                [each.info for each in call.batches], found, partial(dump_call, call)
            )
        source = call.batches[0].info.source
        if not call.training and self._tracker.handouts.is_over(source):
            self.reporter.tell_scored(source)
        if self._tracker.budget.is_unchecked:
            self.reporter.enforce_budget(call.batches[-1].info)

        if call.model_state is not None and self._policy.retries_out_of_memory:
            self.backward.keep(call, losses, skipped=decision.skip is True)
        if not call.training and (is_dummy or found):
            with self.reporter.log.survives("keep a lost row out of a score"):
                result = stand_ins.as_evaluated(call, result, found)
        elif decision.skip is not False:
            losses = [zeroed(loss, decision.skip) for loss in losses]
            for (path, _), loss in zip(located, losses):
                result = with_loss(result, path, loss)
            if decision.skip is True and losses and not isinstance(result, Tensor):
                with self.reporter.log.survives("clear the numbers beside a skipped loss"):
                    result = without_non_finite(result)
                    skipping.clear_gradients_of_outputs(result)
        was_skipped = call.stepped and any(batch.info.skipped_for for batch in call.batches)
        if was_skipped or (decision.skip is True and call.training):
            take_back_nan(call)
        micro_batch = MicroBatch(call.batches, call.order, call.statistics, call.plan.key)
        micro_batch.grad_masked = decision.grad_masked
        if call.ran_backward and not call.stepped:
            self.steps.add(micro_batch)
        if self.steps.passes.on_backward(losses, micro_batch):
            if self._policy.sync and not (is_dummy or call.stepped):
                self.steps.calls.append(call)
            if decision is not TRAIN or call.may_recur or not call.training:
                self._prepare_backward(call, micro_batch, losses, decision, found)
            if not TORCH_2:
                micro_batch.prepare += (self._optimizers.warn_if_blind,)
        return result, decision.skip is not True

    def trained_nothing(self, loss: Tensor | None) -> Flag:
        """Whether the latest call, which gave this loss, was skipped or had no row left."""
        skip, _, masked = self._last_decision if self._policy.active else TRAIN
        if skip is True or masked is False or loss is None:
            return skip
        flag = all_of([(loss.detach() == 0).all(), masked])
        return bool(flag) if self._policy.sync or not isinstance(flag, Tensor) else flag.reshape(())

    def close(self) -> None:
        self.last_good.forget()
        self.batches.gathering.close()
        self.backward.close()

    def _decide(
        self, call: Call, losses: list[Tensor], after: Snapshot
    ) -> tuple[Decision, list[Finding]]:
        """Reads the call's numbers now, or else decides on the device and reports later."""
        totals = []
        for loss in losses:
            totals.append(loss.detach().sum(dtype=torch.float32) if loss.dim() else loss)
        largest, groups = largest_values(after), []
        left_out: list[Tensor] = []
        skips: list[Tensor] = []
        for each in call.row_losses:
            groups.append(each.numbers)
            if each.purpose is not Purpose.SCORING:
                left_out += () if each.left_out is None else (each.left_out,)
                skips += () if each.skipping is None else (each.skipping,)
        skips += call.bad_indexes
        samples: list[Tensor] = []
        if call.plan.names.is_learning:
            samples = take_samples(call.tensors, call.model_inputs)
        for decoded in call.decoded:
            groups.append(decoded.numbers)
        groups += map(itemgetter(0), call.probes)
        groups = [totals, largest, left_out, skips, samples, call.measured, *groups]
        # A NaN gradient that is not masked here must meet a guarded optimizer.
        if self._policy.sync or (call.training and not self._optimizers):
            return self._judge(call, after, self.queue.read(groups))

        late = call.without_arguments()
        late.row_losses = [each.without_tensors() for each in call.row_losses]
        late.probes = [([], advise) for _, advise in call.probes]
        late.decoded = [each._replace(numbers=()) for each in call.decoded]
        late.has_same_inputs = are_same(call.tensors, call.model_inputs)
        self.queue.send(groups, partial(self._report_late, late, after))
        # A loss that is returned as it is hides no NaN row, so the device need not look for one.
        returned = set(map(id, losses))
        rows = [
            each.numbers[0]
            for each in call.row_losses
            if each.purpose is not Purpose.SCORING and id(each.result) not in returned
        ]
        with torch.no_grad():
            decision = decide_loss(LossNumbers(totals, largest, rows, left_out, skips), call)
        self.models.statistics.restore(call.statistics, decision.restore_statistics)
        return decision, []

    def _report_late(
        self, call: Call, after: Snapshot, values: list[Values], in_loop: bool
    ) -> None:
        _, found = self._judge(call, after, values, is_late=True)
        if found:
            self.reporter.record([batch.info for batch in call.batches], found)

    def _judge(
        self, call: Call, after: Snapshot, values: list[Values], is_late: bool = False
    ) -> tuple[Decision, list[Finding]]:
        totals, largest, left_out, skips, samples, measured, *of_rows = values
        beyond_rows = of_rows[len(call.row_losses) :]
        decoded, probed = beyond_rows[: len(call.decoded)], beyond_rows[len(call.decoded) :]
        total = sum(totals)
        found: list[Finding] = []
        rows: list[LossRows] = []
        is_clear = math.isfinite(total + sum(chain(*largest))) and not any(chain(*left_out))
        if call.bad_indexes:
            call.has_bad_index = any(chain(*skips[-len(call.bad_indexes) :]))
            is_clear &= not call.has_bad_index
        try:
            for loss, own in zip(call.row_losses, of_rows):
                rows.append(loss.explain(own))
                is_clear = is_clear and not (rows[-1].faults or rows[-1].with_nan)
        except Exception as error:
            is_clear = False
            self.reporter.log.trouble("explain a loss", error)
        decision, is_sound, is_empty = TRAIN, True, False
        if math.isnan(total) and not call.ran_backward:
            with self.reporter.log.survives("look at the terms of a loss"):
                is_empty = math.isfinite(sum(chain(*largest))) and empty_terms.has_empty_term(
                    call.losses
                )
            totals = [0.0] * len(totals) if is_empty else totals
        call.frames = rows[0].frames if rows else ()
        if is_clear:
            # No row was left out, which saves masking the gradients.
            for mask in call.masks:
                mask.remove()
        elif not is_late:
            pairs = zip(call.row_losses, of_rows)
            trained = [own[0] for loss, own in pairs if loss.purpose is not Purpose.SCORING]
            decision = decide_loss(LossNumbers(totals, largest, trained, left_out, skips), call)
            # This comes before any rerun, which an interrupt may cut short.
            self.models.statistics.restore(call.statistics, decision.restore_statistics)
            identify(call)
        first, *others = call.batches
        if not is_clear or call.plan.names.is_learning or others or first.rivals:
            is_sound = False
            with self.reporter.log.survives("explain a loss"):
                found, is_sound = explain_call(call, rows, totals, largest, after, samples)
        if is_empty:
            found, is_sound = [*found, *self.reporter.news([empty_terms.ADVICE])], False
        for (_, advise), own in zip(call.probes, probed):
            with self.reporter.log.survives("look at the first calls of a loss"):
                found += self.reporter.news(advise(own))
        if (
            rows
            and not first.utterances.columns.lengths
            and not any(b.utterances for b in call.batches)
        ):
            self._tracker.resize(call.batches[0].info, max(len(each.frames) for each in rows))
        if not call.training and totals and math.isfinite(total):
            call.plan.note_score(first.info, totals[0])
        elif call.training and is_sound and not first.info.is_probe:
            try:
                numbers = rows, total if totals else None, measured, decoded
                found += tell_monitors(self.monitors, call, *numbers)
            except Exception as error:
                self.reporter.log.trouble("watch the losses", error)
        can_skip = bool(call.training) and not call.ran_backward
        return decision, self._policy.decide(found, can_skip) if found else found

    def _prepare_backward(
        self,
        call: Call,
        micro_batch: MicroBatch,
        losses: list[Tensor],
        decision: Decision,
        found: list[Finding],
    ) -> None:
        """Says what a backward pass must do when it reaches these losses, beyond counting them."""
        if not call.training:
            micro_batch.prepare += (partial(_note_training, call.plan),)
            decision = skipping.skip_if_it_trains(call, micro_batch, found) or decision
        if decision.skip is True:
            skipping.zero_gradients(call, micro_batch, losses, self.steps.passes)
        if call.may_recur:
            micro_batch.prepare += (partial(_stand_in_again, call.without_arguments()),)
        if decision.restore_statistics is not False:
            when = decision.restore_statistics
            restore = partial(self.models.statistics.restore_if_run_again, call.statistics, when)
            micro_batch.prepare += (lambda backward: backward.at_end(restore()),)


def _note_training(plan: CallPlan, backward: BackwardPass) -> None:
    plan.has_trained_in_eval_mode = True


def _stand_in_again(call: Call, backward: BackwardPass) -> None:
    """Checkpointing computes a loss again in the backward pass, and it must be masked as before."""
    again = call.again()
    backward.at_end(partial(running.stop, again))
    running.start(again, None)
