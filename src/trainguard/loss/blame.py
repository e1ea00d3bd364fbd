"""Leads from the rows of a loss to the utterances of the batch, or declines to."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..incidents.record import Action, Finding
from ..incidents.text import some
from ..incidents.ticket import Ticket
from .call import RowFault, Rows


def utterances_of(rows: Rows, ticket: Ticket) -> list[int] | None:
    """The utterance of each row; `None` unless the rows are demonstrably the batch's."""
    size = len(ticket.origins)
    if len(rows.frames) != size or len(ticket.lengths) != size:
        return None
    if rows.segments is not None:
        return _through_segments(rows, ticket)
    suspects = {fault.row for fault in rows.faults}.union(rows.with_nan)
    if _reordered(ticket.lengths, rows.frames, suspects):
        return None
    if ticket.token_counts and _reordered(ticket.token_counts, rows.token_counts, suspects):
        return None
    return list(range(size))


def _through_segments(rows: Rows, ticket: Ticket) -> list[int] | None:
    segments = rows.segments or ()
    in_loss = sorted(range(len(segments)), key=lambda i: (segments[i], rows.frames[i]))
    in_batch = sorted(
        range(len(ticket.rows)), key=lambda i: (ticket.rows[i], ticket.starts[i], ticket.lengths[i])
    )
    if [segments[i][0] for i in in_loss] != [ticket.rows[i] for i in in_batch]:
        return None
    mapping = dict(zip(in_loss, in_batch))
    return [mapping[index] for index in range(len(segments))]


def _reordered(before: Sequence[int], after: Sequence[int], suspects: Collection[int]) -> bool:
    """Subsampling and added tokens never make a longer row the shorter one. Sorting does."""

    def in_step(rows: Sequence[int]) -> bool:
        ranked = [b for _, b in sorted((before[row], after[row]) for row in rows)]
        return ranked == sorted(ranked)

    every = range(len(before))
    if in_step(every):
        return False
    # A faulty row may be out of step by itself. That the others are, or that all are sorted, tells.
    was_sorted = list(after) in (sorted(after), sorted(after, reverse=True))
    return was_sorted or not in_step([row for row in every if row not in suspects])


def row_findings(rows: Rows, ticket: Ticket, zero_infinity: bool) -> list[Finding]:
    """One finding for each kind of fault."""
    known = utterances_of(rows, ticket)
    kinds: dict[tuple[str, Action], dict[int, RowFault]] = {}
    for fault in rows.faults:
        kinds.setdefault((fault.code, fault.remedy), {}).setdefault(fault.row, fault)
    findings = []
    for (code, remedy), by_row in kinds.items():
        faults = sorted(by_row.values(), key=lambda fault: known[fault.row] if known else fault.row)
        if known:
            utterances = tuple(known[fault.row] for fault in faults)
            names = [ticket.origins[index].id for index in utterances]
        else:
            utterances = ()
            names = [f"row {fault.row} of the loss's {len(rows.frames)}" for fault in faults]
        found = some((f"{name} {f.found}" for name, f in zip(names, faults)), separator="; ") + "."
        if not known and ticket.origins:
            found += f" These are not the batch's {len(ticket.origins)} rows, so no id is given."
        origins = tuple(ticket.origins[index] for index in utterances)
        handled = zero_infinity and code != "bad-token"
        them = "it" if len(faults) == 1 else "them"
        details = {key: [f.details.get(key) for f in faults] for key in faults[0].details}
        # With more rows than utterances, as when a model doubles them, a share is all one can tell.
        lost = -(-len(faults) * (len(ticket.origins) or len(rows.frames)) // len(rows.frames))
        findings.append(
            Finding(
                code,
                found,
                remedy,
                f"{'zero_infinity=True left' if handled else 'Left'} {them} out of this loss."
                * (remedy == "dropped"),
                origins=origins,
                culprits=tuple(origin for origin, fault in zip(origins, faults) if fault.own),
                rows=utterances,
                lost=lost,
                details={"loss_rows": [fault.row for fault in faults], **details},
                handled=handled,
            )
        )
    return findings
