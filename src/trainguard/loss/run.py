"""The state of one guarded loss call, from its arguments to its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..batch.guard import NOTHING, BatchGuard, dump_of
from ..batch.history import History
from ..batch.view import View
from ..incidents.dumps import Dump
from ..incidents.ticket import Ticket
from ..model.state import ModelState
from ..model.statistics import Snapshot
from .call import Call
from .invocation import Conditions, Invocation


@dataclass
class Run:
    call: Call
    # What is being run, and the same with the batch as it was before the function touched it.
    invocation: Invocation
    pristine: Invocation
    history: History
    statistics: Snapshot
    # Kept only if a rerun, a dump or a retry could need them.
    conditions: Conditions | None = None
    model_state: ModelState | None = None
    # The real batch was lost. This one runs only so that there is something to return.
    void: bool = False
    # What the user asked for, if a spare batch is run in its place.
    displaced: Invocation | None = None
    # The tensors of the batch, and how often they had been written to before the call.
    tensors: Sequence[Tensor] = ()
    write_count: int = 0

    @property
    def ticket(self) -> Ticket:
        return self.call.ticket

    @property
    def batches(self) -> BatchGuard:
        return self.call.batches

    def view(self) -> View | None:
        view = self.batches.read(self.pristine.batch, self.history)
        if view is None or view.malformed or len(view.lengths) != len(self.ticket.origins):
            return None
        view.origins = self.ticket.origins
        return view

    def dump(self) -> Dump:
        random_state = self.conditions.random_state if self.conditions else None
        batch: Any = self.pristine.batch
        if batch is NOTHING:
            # With no batch argument, the tensors that the function was given are the batch.
            arguments = (*self.pristine.args, *self.pristine.kwargs.values())
            return dump_of([a for a in arguments if hasattr(a, "shape")], None, random_state)
        return dump_of(batch, self.view(), random_state)
