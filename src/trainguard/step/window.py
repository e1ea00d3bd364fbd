"""The micro-batches whose gradients the next optimizer step will use."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..device import Flag, any_of
from ..diagnosis.causes import Diagnosis
from ..incidents.dumps import Dump
from ..incidents.ticket import Ticket
from ..model.statistics import Snapshot

# More than any real accumulation. It bounds memory where no guarded optimizer ever steps.
_MOST_BATCHES = 1024
_order = itertools.count()


@dataclass
class Contribution:
    ticket: Ticket | None
    # As they were before its forward pass.
    statistics: Snapshot
    # The guard zeroed some or all of it.
    touched: Flag = False
    order: int = field(default_factory=_order.__next__)


class Evidence(NamedTuple):
    """How to look into the latest micro-batch. Earlier ones are not kept."""

    ticket: Ticket
    locate: Callable[[], Diagnosis | None]
    dump: Callable[[], Dump]


class Window:
    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._parameters = parameters
        self.evidence: Evidence | None = None
        self._in_backward = False
        self.reset()

    def reset(self) -> None:
        self.tickets: deque[Ticket] = deque(maxlen=_MOST_BATCHES)
        self.first: Contribution | None = None
        self.touched: Flag = False
        # No loss has looked at the statistics.
        self.unchecked = False
        self.stepped_by: set[int] = set()
        # Its gradients are used or discarded. It stays readable, for the other optimizers.
        self.closed = False

    def add(self, contribution: Contribution) -> None:
        if self.closed:
            self.reset()
        if self.first is None or contribution.order < self.first.order:
            self.first = contribution
        if contribution.ticket is not None and contribution.ticket not in self.tickets:
            self.tickets.append(contribution.ticket)
        self.touched = any_of([self.touched, contribution.touched])

    def add_in_backward(self, contribution: Contribution) -> Callable[[], None]:
        """Returns what to call when this backward pass ends."""
        # GradScaler skips a step without telling anyone; then only the gradients show it.
        if self.first is not None and not (self.closed or self._in_backward):
            self.closed = self._gradients_are_gone()
        self._in_backward = True
        self.add(contribution)
        return self._end_backward

    def _end_backward(self) -> None:
        self._in_backward = False

    def _gradients_are_gone(self) -> bool:
        gone = False
        for parameter in self._parameters():
            if parameter.grad is not None:
                return False
            gone = True
        return gone
