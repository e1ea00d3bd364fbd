"""Findings about a model, which both the loss and the step can make."""

from __future__ import annotations

from collections.abc import Sequence

from ..diagnosis.causes import BAD_INPUT, BAD_MASK, Diagnosis
from ..incidents.record import Finding
from ..incidents.text import some
from ..incidents.ticket import Ticket
from .statistics import Snapshot


def bad_statistics(snapshot: Snapshot) -> Finding | None:
    modules = snapshot.non_finite_modules()
    if not modules:
        return None
    return Finding(
        "non-finite-buffer",
        f"the running statistics of {some(modules)} are non-finite.",
        "repaired",
        "Restored the statistics.",
        module=modules[0],
        details={"modules": modules},
    )


def blame(finding: Finding, ticket: Ticket, utterances: Sequence[int]) -> None:
    finding.rows = tuple(utterances)
    finding.origins = tuple(ticket.origins[index] for index in utterances)


def conclude(finding: Finding, ticket: Ticket, diagnosis: Diagnosis | None) -> list[Finding]:
    """Add what a rerun showed, and say who is affected. Returns any finding that this adds."""
    if diagnosis is not None:
        finding.found += f" {diagnosis.found}"
        finding.module, finding.fix = diagnosis.module, diagnosis.fix
        finding.details["cause"] = diagnosis.cause
        if diagnosis.rows or diagnosis.cause == "bad weights":
            blame(finding, ticket, diagnosis.rows)
        if diagnosis.cause == BAD_INPUT and diagnosis.rows:
            finding.culprits = finding.origins
    if finding.origins:
        finding.found += f" It affects {some(origin.id for origin in finding.origins)}."
    elif ticket.origins:
        finding.found += f" The batch holds {some(origin.id for origin in ticket.origins)}."
    if diagnosis is None or diagnosis.cause != BAD_MASK:
        return []
    found = f"the output is non-finite. {diagnosis.found}"
    return [Finding(BAD_MASK, found, "logged", origins=finding.origins, module=finding.module)]
