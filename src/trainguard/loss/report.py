"""Turns the numbers of one loss call into decided findings, once they are on the host."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ..device import Values
from ..incidents.findings import Finding
from ..model.batchnorm import Snapshot, bad_statistics, statistics_are_finite
from ..policy import Policy, as_unavoidable
from . import findings, naming
from .call import CallContext, Purpose, RowLosses
from .decision import LossNumbers
from .naming import LossRows
from .saved import SavedCall
from .watchers import RowWatcher, row_losses


class CallReport(NamedTuple):
    """It holds no activation, since with sync=False it is used after later calls have begun."""

    context: CallContext
    row_losses: list[RowLosses]
    statistics: Snapshot
    training: bool
    can_skip: bool
    # What turns each group of numbers after those of the losses into advice.
    advisers: list[Callable[[Values], list[Finding]]]
    has_left_out_unwanted: bool

    def explain(
        self,
        numbers: LossNumbers,
        row_values: list[Values],
        inputs_moved: Callable[[bool], bool | None],
        saved: SavedCall | None,
    ) -> tuple[CallContext, list[Finding]]:
        """The call's context, with any guess that its losses have settled, and the findings.

        `inputs_moved` is told whether there is a fault, and so whether another read is worth it.
        """
        context, training = self.context, self.training
        policy, tracker = context.reporter.policy, context.reporter.tracker
        losses = [(loss, loss.explain(own)) for loss, own in zip(self.row_losses, row_values)]
        every = [rows for _, rows in losses]
        if any(batch.rivals for batch in context.batches):
            settled = (naming.settle(b, every) if b.rivals else b for b in context.batches)
            context = context._replace(batches=tuple(settled))
        moved = inputs_moved(any(rows.faults or rows.with_nan for rows in every))
        context.names.learn(every, context.batches, moved)
        if every and not any(batch.utterances for batch in context.batches):
            tracker.resize(context.batches[0].info, max(len(rows.frames) for rows in every))

        found = findings.row_findings(context, losses, training)
        bad = findings.bad_loss(context, [each.item() for each in numbers.losses], losses, training)
        if bad is not None and not policy.ignores(bad.code):
            # An infinite row that was not left out is no second incident.
            found = [each for each in found if each.code != bad.code or _is_left_out(each, policy)]
            explained = saved and saved._replace(context=context).explain(bad, backward=False)
            found += explained or findings.with_diagnosis(bad, context.batches, None)
        # A skipped batch takes its statistics with it, and that is no second incident either.
        skipped = bad is not None and training and policy.intervenes(bad.code)
        if not skipped and not statistics_are_finite(numbers.statistics):
            found.append(bad_statistics(self.statistics))
        for advise, values in zip(self.advisers, row_values[len(losses) :]):
            found += context.reporter.news(advise(values))
        if training and bad is None:
            trained = [rows for loss, rows in losses if loss.purpose is Purpose.TRAINING]
            found += self._from_watchers(context, trained, numbers)
        return context, policy.decide(found, self.can_skip)

    def _from_watchers(
        self, context: CallContext, losses: list[LossRows], numbers: LossNumbers
    ) -> list[Finding]:
        reporter, info, found = context.reporter, context.batches[-1].info, []
        total, watcher = sum(each.item() for each in numbers.losses), context.watchers.rows
        with reporter.log.survives("watch the losses"):
            for listen in context.watchers.of_losses if numbers.losses else ():
                found += listen(context.function, info, total)
            if watcher is None:
                return found
            rows = row_losses(context.names, losses, context.batches)
            # A batch that repeats another in place of a lost one is no new visit.
            found += watcher.note_rows(context.function, info, rows) if info.size else []
            if self.has_left_out_unwanted:
                reporter.record([info], as_unavoidable(self._left_out(context, watcher)))
        return found

    def _left_out(self, context: CallContext, watcher: RowWatcher) -> Finding:
        finding = watcher.left_out_finding(context.unwanted)
        if context.names.keeps_order:
            return finding
        found = "rows were left out as suspects, and the function may have moved its rows."
        return replace(finding, found=found, named=(), drops=(), lost=len(context.unwanted))


def _is_left_out(finding: Finding, policy: Policy) -> bool:
    return finding.handled or (finding.remedy == "dropped" and policy.intervenes(finding.code))
