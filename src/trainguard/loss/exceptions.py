"""An exception from the loss function: explain it, and on request drop what causes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from ..diagnosis.frames import innermost_module
from ..failures import add_note
from ..incidents.record import Finding
from ..incidents.text import describe_error, describe_module, printable, some
from ..incidents.ticket import Ticket


def explain(error: Exception, ticket: Ticket, models: Iterable[nn.Module]) -> tuple[Finding, str]:
    """A finding, and a sentence on where the error was raised."""
    place = innermost_module(error, models)
    details: dict[str, Any] = {"error": type(error).__name__}
    where = "in the loss function"
    if place is not None:
        where = f"in {describe_module(place.name)} ({place.kind})"
        where += f", called with shapes {some(place.shapes, 8)}" if place.shapes else ""
        details["shapes"] = [list(shape) for shape in place.shapes]
    held = f" The batch holds {some((o.id for o in ticket.origins), 50)}." if ticket.origins else ""
    finding = Finding(
        "exception",
        f"{describe_error(error)}, raised {where}.{held}",
        "raised",
        "Raised it again.",
        origins=tuple(ticket.origins),
        module=place and place.name,
        details=details,
        fatal=True,
    )
    return finding, where


def annotate(error: Exception, ticket: Ticket, where: str, dump: str | None) -> None:
    note = f"trainguard: {ticket.where}: raised {where}."
    if ticket.origins:
        note += f" The batch holds {some((origin.id for origin in ticket.origins), 50)}."
    if dump is not None:
        note += f" It is saved in {dump}."
    add_note(error, printable(note))


def find_culprits(utterances: Sequence[int], fails: Callable[[list[int]], bool]) -> list[int]:
    """Those that fail on their own, by halving. `utterances` together are known to fail."""
    if len(utterances) == 1:
        return list(utterances)
    middle = len(utterances) // 2
    halves = list(utterances[:middle]), list(utterances[middle:])
    return [index for half in halves if fails(half) for index in find_culprits(half, fails)]
