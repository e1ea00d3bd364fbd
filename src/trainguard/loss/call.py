"""One call of a guarded loss function, as the stand-ins for the loss libraries see it."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from .. import compat
from ..batch.guard import BatchGuard
from ..device import Values
from ..incidents.record import Action, Finding, GuardError
from ..incidents.text import some
from ..incidents.ticket import Ticket


class RowFault(NamedTuple):
    row: int
    code: str
    remedy: Action
    # Follows the utterance's name in a sentence.
    found: str
    details: Mapping[str, int] = {}
    # The utterance's own data is at fault.
    own: bool = True


@dataclass
class Rows:
    """What the host learned about the rows of one loss."""

    frames: Sequence[int]
    token_counts: Sequence[int] = ()
    faults: list[RowFault] = field(default_factory=list)
    with_nan: Sequence[int] = ()
    # k2 sorts its rows. For each: the row of the model's output, and the frame where it starts.
    segments: Sequence[tuple[int, int]] | None = None
    output_rows: int | None = None


class Term(NamedTuple):
    """One loss computed during the call. `judge` gets `evidence` once that is on the host."""

    evidence: list[Tensor]
    judge: Callable[[Values], Rows]
    trains: bool
    # The user's own `zero_infinity=True` leaves its infinite rows out.
    zero_infinity: bool = False


class Call:
    def __init__(self, batches: BatchGuard, ticket: Ticket, quiet: bool = False) -> None:
        self.batches = batches
        self.reporter = batches.reporter
        self.ticket = ticket
        # A second run, which protects as the first did and reports nothing.
        self.quiet = quiet
        self.terms: list[Term] = []
        # Flags on the device: rows that the guard left out, and those that cost the whole batch.
        self.left_out: list[Tensor] = []
        self.skipping: list[Tensor] = []
        # Set once the verdict is read and is good.
        self.known_clean = False
        # Checkpointing may compute one of its losses again in the backward pass.
        self.may_recur = False
        # For stand-ins that work in two stages.
        self.scratch: dict[str, Any] = {}

    def rows_to_leave_out(self, bad: Mapping[str, Tensor]) -> Tensor | None:
        """Of the rows that are bad for each code, those that the mode lets the guard touch."""
        settings = self.reporter.settings
        self.skipping += [rows for code, rows in bad.items() if settings.mode_for(code) == "skip"]
        masks = [rows for code, rows in bad.items() if settings.intervenes(code)]
        if not masks:
            return None
        self.left_out.append(functools.reduce(operator.or_, masks))
        return self.left_out[-1]

    def forget(self) -> None:
        for kept in (self.terms, self.left_out, self.skipping, self.scratch):
            kept.clear()

    def refuse(
        self, code: str, found: str, utterances: Sequence[int] | None, own: bool = False
    ) -> None:
        """Raise before a native call that would crash. `None` for utterances means the batch."""
        known = self.ticket.origins
        origins = tuple(known) if utterances is None else tuple(known[i] for i in utterances)
        if origins:
            what = "The batch holds" if utterances is None else "That is"
            found += f" {what} {some(origin.id for origin in origins)}."
        finding = Finding(
            code,
            found,
            "raised",
            origins=origins,
            culprits=origins if own and utterances is not None else (),
            rows=tuple(utterances or ()),
            fatal=True,
        )
        rulings = self.reporter.settings.rule([finding])
        if rulings and self.quiet:
            raise GuardError(found)
        self.reporter.report(self.ticket, rulings, self.reporter.dump_current)


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []


running = _Running()
# Calls whose backward pass is under way. Checkpointing computes the loss again there, maybe on
# one of autograd's own threads, and it must be the same loss.
in_backward: list[Call] = []


def current(tensor: Any) -> Call | None:
    """The call that a loss on this tensor belongs to. Other threads' losses belong to none."""
    if not isinstance(tensor, Tensor) or compat.is_traced(tensor):
        return None
    if running.calls:
        call = running.calls[-1]
        call.may_recur |= compat.may_be_checkpointed()
        return call
    return in_backward[-1] if in_backward and compat.in_backward() else None
