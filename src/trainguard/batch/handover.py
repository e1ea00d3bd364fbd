"""Recognises, in the loss function, a batch that the loader has already counted and checked."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

from torch import Tensor

from .. import tree
from ..incidents.ticket import Ticket


class Handover:
    def __init__(self) -> None:
        self._by_tensor: dict[int, tuple[weakref.ref[Tensor], Ticket, list[Any]]] = {}
        # Handed out, and not yet seen by a loss. Trainers prefetch, so there can be several.
        self._waiting: deque[tuple[Ticket, list[Any]]] = deque(maxlen=64)

    def give(self, batch: Any, ticket: Ticket, waits: bool = True) -> None:
        anchor, outline = _outline(batch)
        if waits:
            self._waiting.append((ticket, outline))
        if anchor is not None:
            key, known = id(anchor), self._by_tensor
            known[key] = (weakref.ref(anchor, lambda _: known.pop(key, None)), ticket, outline)

    def forget_waiting(self) -> None:
        self._waiting.clear()

    def same(self, batch: Any) -> Ticket | None:
        """The ticket of this very batch."""
        anchor, outline = _outline(batch)
        reference, ticket, expected = self._by_tensor.get(id(anchor), (None, None, None))
        if reference is None or ticket is None or reference() is not anchor or outline != expected:
            return None
        self._claim(ticket)
        return ticket

    def lookalike(self, batch: Any) -> tuple[Ticket | None, bool]:
        """For a batch that was moved or altered on the way: a ticket, and if its ids still hold."""
        _, outline = _outline(batch)
        matches = [ticket for ticket, expected in self._waiting if expected == outline]
        if matches:
            self._claim(matches[0])
            return matches[0], len(matches) == 1
        return self.newest(), False

    def newest(self) -> Ticket | None:
        ticket = self._waiting[-1][0] if self._waiting else None
        self._waiting.clear()
        return ticket

    def _claim(self, ticket: Ticket) -> None:
        if any(waiting is ticket for waiting, _ in self._waiting):
            while self._waiting.popleft()[0] is not ticket:
                pass


def _outline(batch: Any) -> tuple[Tensor | None, list[Any]]:
    """Its first tensor, and what a move to a device leaves alone: shapes and texts."""
    anchor = None
    outline: list[Any] = []
    for leaf in tree.leaves(batch):
        if isinstance(leaf, Tensor):
            anchor = leaf if anchor is None else anchor
            outline.append(leaf.shape)
        elif isinstance(leaf, str):
            outline.append(leaf)
    return anchor, outline
