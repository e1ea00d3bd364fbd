"""Before the loss function runs: finds its batches, and checks those that no loader has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from torch import nn

from ... import tree
from ...batch.utterances import NO_UTTERANCES
from ...compat.tensors import write_counts
from ...explain.loss.copies import Copies, is_paired
from ...explain.loss.finder import BatchFinder, Found
from ...explain.loss.findings import lost_with
from ...incidents.record import UsageError
from .. import training
from ..batch_info import BatchInfo, CallBatch
from ..handouts import Handouts, shape_of
from ..loader.checked import NOTHING, Checked, Options
from ..loader.replacement import LastGoodArguments
from .arguments import Arguments, Signature
from .call import Call, CallPlan

_tensor_of, _mode_of = itemgetter(1), attrgetter("training")
_APART = "Give each loader's batch a guarded function of its own, and add their losses."


def as_handed_out(
    handouts: Handouts[BatchInfo], located: tree.Located, key: int
) -> tuple[CallBatch | None, list[int]]:
    """The batch, if the arguments hold a loader's own tensors, unchanged, and no others.

    With it comes how often each of the tensors has been written to.
    """
    tensors = list(map(_tensor_of, located))
    handout, writes = handouts.exactly(tensors, key), write_counts(tensors)
    if handout is None or writes != handout.writes:
        return None, writes
    path = handout.path_within(located[0][0])
    return CallBatch(handout.info, handout.info.utterances, path, True), writes


class CallInputs:
    """There is one for each guarded function."""

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        plan: CallPlan,
        last_good: LastGoodArguments,
    ) -> None:
        self._function, self._signature, self._plan = function, signature, plan
        self._reporter, self._tracker = plan.reporter, plan.reporter.tracker
        self._handouts, self._last_good = self._tracker.handouts, last_good
        self._own_modules = [function] if isinstance(function, nn.Module) else []
        self._finder = BatchFinder(self._tracker, plan.key, plan.batches, plan.batch_plans)
        self._copies = Copies(plan)
        # The last call held a copy of a loader's batch, as when a trainer moves it to a device.
        self._gets_copies = False

    def begin(self, arguments: Arguments) -> Call:
        plan = self._plan
        named, declared = self._signature.read(arguments)
        models = plan.models.alive() or [*self._own_modules, *arguments.modules()]
        try:
            located = arguments.tensors(named, self._handouts.batch_types)
        except Exception as error:
            located = []
            self._reporter.log.trouble("find the batch among the arguments", error)
        batch, writes = as_handed_out(self._handouts, located, plan.key)
        if batch is not None:
            expected = training.of_call(models, (batch,), declared, plan.has_trained_in_eval_mode)
            if batch.info.gaps:
                return self._checked(arguments, located, named, [Found(batch)], expected)
            if self._tracker.position is not None:
                self._tracker.place(batch.info)
            call = Call(plan, arguments, located, (batch,), expected)
            call.dummy, call.writes, call.is_intact = batch.info.dummy, writes, True
            call.modes = list(map(_mode_of, models))
            return call
        guess = training.of_call(models, (), declared, plan.has_trained_in_eval_mode)
        found = self._find(arguments, located, named, guess.training)
        batches = [each.batch for each in found]
        expected = training.of_call(models, batches, declared, plan.has_trained_in_eval_mode)
        call = self._checked(arguments, located, named, found, expected)
        call.modes = list(map(_mode_of, models))
        return call

    def _find(
        self, arguments: Arguments, located: tree.Located, named: tree.Path | None, trains: bool
    ) -> list[Found]:
        found: list[Found] = []
        try:
            found = self._as_copied(arguments, located) if self._gets_copies else []
            if not found:
                found = self._finder.find(arguments, located, named, trains)
                self._gets_copies = len(found) == 1 and _is_copy(found[0])
        except UsageError:
            raise
        except Exception as error:
            self._reporter.log.trouble("find the batch among the arguments", error)
        return found or [Found(CallBatch(self._tracker.open(1, trains), NO_UTTERANCES))]

    def _as_copied(self, arguments: Arguments, located: tree.Located) -> list[Found]:
        """The one batch in flight that has these shapes, lengths, transcripts and ids."""
        plan, shapes = self._plan, list(map(shape_of, map(_tensor_of, located)))
        alike = [each for each in self._handouts.within_reach() if each.shapes == shapes]
        path = alike[0].path_within(located[0][0]) if alike and located else None
        if path is None or located[-1][0][: len(path)] != path:
            return []
        node = arguments.get(path)
        readable = plan.batches.may_read(node, warn=False)
        view = plan.batches.read(node, plan.batch_plans[path]) if readable else None
        if view is None or view.malformed or view.inputs.grad_fn is not None:
            return []
        same = [each for each in alike if each.info.utterances.columns == view.utterances.columns]
        if len(same) != 1 or plan.key in same[0].used_by:
            return []
        view.utterances = same[0].info.utterances
        return [Found(CallBatch(same[0].info, view.utterances, path, True), True, view)]

    def _checked(
        self,
        given: Arguments,
        located: tree.Located,
        named: tree.Path | None,
        found: list[Found],
        expected: training.Expectation,
    ) -> Call:
        arguments, batches, lost, gaps = given, [], [], set[int]()
        for each in found:
            batch = each.batch
            self._tracker.place(batch.info)
            if each.unchecked and batch.path is not None:
                arguments, batch, checked = self._check(arguments, each, found, located, expected)
                lost += [batch] * (checked.batch is NOTHING)
                gaps.update(checked.gaps)
            batches.append(batch)
        requested = None
        for batch in lost:
            last_good = self._last_good.of(self._function, batch.path or ())
            if last_good:
                arguments = arguments.with_value(batch.path or (), last_good.take().batch)
                requested = given
        filled, held = (arguments, tuple(batches)), batches[0]
        rows = len(held.utterances) or held.info.rows
        dropped = tuple(sorted(gaps)) if not (batches[1:] or lost) else ()
        gaps.update(held.info.gaps if rows == held.info.rows else ())
        gathers = self._plan.batches.gathers(expected.training, held.info.source)
        if batches[1:] or held.rivals or not gathers:
            gaps.clear()
        if 0 < len(gaps) < rows and not self._plan.issues_collectives:
            with self._reporter.log.survives("take the copies out of a batch"):
                arguments, batches[0] = self._copies.taken_out(
                    arguments, located, held, sorted(gaps), rows
                )
        if gathers:
            self._copies.note_call(located)
        if arguments is not given:
            located = arguments.tensors(named, self._handouts.batch_types)
        call = Call(self._plan, arguments, located, tuple(batches), expected)
        call.dummy = bool(lost) or any(batch.info.dummy for batch in batches)
        call.requested, call.writes = requested, write_counts(call.tensors)
        if gaps:
            call.gaps, call.rows, call.filled = tuple(sorted(gaps)), rows, filled
        elif dropped and held.utterances:
            call.places = dropped, rows + len(dropped)
        if call.dummy and len(batches) > 1:
            self._report_bystanders(batches)
        return call

    def _check(
        self,
        arguments: Arguments,
        found: Found,
        every: Sequence[Found],
        located: tree.Located,
        expected: training.Expectation,
    ) -> tuple[Arguments, CallBatch, Checked]:
        """The arguments with this batch repaired, the batch, and what came of its check."""
        batch, view, plan = found.batch, found.view, self._plan
        path = batch.path or ()
        others = [each.batch for each in every if each is not found]
        separate = [b.path for b in others if b.path is not None and b.info is not batch.info]
        paired = view is not None and is_paired(located, [path, *separate], view.row_count)
        gathers = plan.batches.gathers(expected.training, batch.info.source)
        was_sound = batch.info.source is not None
        # A NaN that the loader has let through for a gather stays, moved or not.
        strips = not batch.info.has_logged("non-finite-input")
        options = Options(expected.training, not paired, gathers, strips, was_sound=was_sound)
        node = arguments.get(path)
        if batch.info.source is not None:
            # One function may take the batches of two loaders, each with features of its own.
            plan.batch_plans[path] = batch.info.source.plan.in_calls[plan.key, path]
        checked = plan.batches.check(
            node, view, batch.info, plan.batch_plans[path], options, held=batch.utterances
        )
        self._reporter.enforce_budget(batch.info)
        if checked.batch is NOTHING or checked.batch is node:
            return arguments, batch, checked
        repaired = arguments.with_value(path, checked.batch)
        return repaired, batch._replace(utterances=checked.utterances), checked

    def _report_bystanders(self, batches: Sequence[CallBatch]) -> None:
        infos = [batch.info for batch in batches]
        others = [info for info in infos if info.lost < info.size]
        lost = next((info for info in infos if info.skipped_for or info.dummy), None)
        if others and lost is not None:
            self._reporter.record(others, lost_with(lost, "shares its loss call with", _APART))


def _is_copy(found: Found) -> bool:
    batch, view = found.batch, found.view
    is_loaded = view is not None and batch.info.source is not None and not batch.rivals
    return is_loaded and batch.utterances.columns == batch.info.utterances.columns
