"""Gives the batch of a loss call its ticket, and checks it if no guarded loader has."""

from __future__ import annotations

from typing import Any

from ..batch.guard import NOTHING, BatchGuard, off_host
from ..batch.history import History
from ..incidents.ticket import Ticket


class Admission:
    """There is one for each guarded function."""

    def __init__(self, batches: BatchGuard) -> None:
        self._batches = batches
        self._reporter = batches.reporter
        self.history = History()
        self._last: Ticket | None = None

    def admit(self, batch: Any, training: bool) -> tuple[Any, Ticket]:
        """The batch to run, which is `NOTHING` if none of it is left, and its ticket."""
        batches, handover = self._batches, self._batches.handover
        if batch is NOTHING:
            self._last = self._without_batch(training)
            return batch, self._last
        ticket = handover.same(batch)
        if ticket is not None:
            if id(self) in ticket.trained_by:
                # A batch that is trained on twice counts twice.
                ticket = ticket.again(self._reporter.open(len(ticket.origins), training).account)
                handover.give(batch, ticket, waits=False)
            return batch, ticket
        ticket, exact = handover.lookalike(batch)
        if ticket is not None and exact and off_host(batch):
            return batch, ticket
        readable = batches.may_read(batch)
        view = batches.read(batch, self.history) if readable else None
        if ticket is None or not (exact or ticket.account.training == training):
            ticket = self._reporter.open(1 if view is None else view.size(), training)
        elif view is not None and not view.origins:
            if exact and list(view.lengths) == list(ticket.lengths):
                view.origins = ticket.origins
        elif not readable and not exact:
            ticket = Ticket(ticket.account, ticket.position, from_loader=True)
        if readable:
            batch = batches.inspect(batch, view, ticket, self.history, can_skip=training)
            self._reporter.enforce_budget(ticket)
        return batch, ticket

    def _without_batch(self, training: bool) -> Ticket:
        """The function takes its tensors one by one: the loader's latest batch is the one."""
        ticket = self._batches.handover.newest()
        if ticket is not None:
            return ticket
        # A second guarded function, on the batch that the first has just had.
        ticket = self._reporter.current
        if ticket and ticket.from_loader and ticket is not self._last and not ticket.stepped:
            return ticket
        return self._reporter.open(1, training)
