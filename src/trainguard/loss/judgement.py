"""Turns the numbers that one loss call sent to the host into findings."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..device import Values
from ..incidents.record import Finding
from ..incidents.reporter import Reporter
from ..incidents.ticket import Ticket
from ..model.findings import bad_statistics, blame
from ..model.statistics import Snapshot
from .blame import row_findings, utterances_of
from .call import Rows


@dataclass
class Judgement:
    of_rows: list[Finding] = field(default_factory=list)
    bad_loss: Finding | None = None
    bad_statistics: Finding | None = None

    def __bool__(self) -> bool:
        return bool(self.of_rows or self.bad_loss or self.bad_statistics)


@dataclass
class Docket:
    """What is needed to read one call's numbers. It keeps no activation alive."""

    ticket: Ticket
    training: bool
    losses: int
    statistics: Snapshot
    statistic_groups: int
    # For each term: how many values are its own, its judge, if it trains, and `zero_infinity`.
    terms: Sequence[tuple[int, Callable[[Values], Rows], bool, bool]]

    def judge(self, values: Values, reporter: Reporter) -> Judgement:
        judgement, ticket = Judgement(), self.ticket
        at = self.losses + self.statistic_groups
        numbers = [value.item() for value in values[:at]]
        with_nan: set[int] = set()
        nan_rows: list[int] = []
        for size, judge, trains, zero_infinity in self.terms:
            rows = judge(values[at : at + size])
            at += size
            if not ticket.origins:
                reporter.resize(ticket.account, len(rows.frames))
            if rows.faults:
                _add_new(judgement.of_rows, row_findings(rows, ticket, zero_infinity))
            if rows.with_nan and (trains or not self.training):
                nan_rows = nan_rows or list(rows.with_nan)
                known = utterances_of(rows, ticket)
                with_nan.update(known[row] for row in rows.with_nan if known)
        worst = next((n for n in numbers[: self.losses] if not math.isfinite(n)), None)
        if worst is not None or (nan_rows and self.training):
            judgement.bad_loss = self._bad_loss(worst, nan_rows, sorted(with_nan))
        if not all(map(math.isfinite, numbers[self.losses :])):
            judgement.bad_statistics = bad_statistics(self.statistics)
        return judgement

    def _bad_loss(self, worst: float | None, nan_rows: list[int], utterances: list[int]) -> Finding:
        found = (
            f"the loss is {worst}." if worst is not None else "the loss hides rows that are NaN."
        )
        finding = Finding(
            "non-finite-loss",
            found,
            "skipped" if self.training else "logged",
            "Skipped the batch." if self.training else "Returned it as it is.",
            details={"loss_rows": nan_rows, "batch": [origin.id for origin in self.ticket.origins]},
        )
        # Once BatchNorm has mixed the rows all are NaN, and that tells nothing about any of them.
        if len(utterances) < len(self.ticket.origins) or len(utterances) == 1:
            blame(finding, self.ticket, utterances)
        return finding


def _add_new(findings: list[Finding], more: list[Finding]) -> None:
    """Intermediate CTC losses, and the simple and pruned RNN-T ones, meet the same rows."""
    for finding in more:
        same = [f for f in findings if (f.code, f.remedy) == (finding.code, finding.remedy)]
        if any(
            f.rows == finding.rows and f.details["loss_rows"] == finding.details["loss_rows"]
            for f in same
        ):
            continue
        if finding.rows:
            gone = {row for f in findings if f.remedy == "dropped" for row in f.rows}
            finding.lost = len(set(finding.rows) - gone)
        findings.append(finding)
