"""Explains an exception from the loss function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from ..failures import add_note
from ..incidents.findings import Finding, Utterance, batch_holds
from ..incidents.text import describe_error, describe_module, printable, some
from .frames import innermost_module

_MOST_LISTED = 50
_REPLAY = "Reproduce it with trainguard.replay."
_DROP = 'To drop the utterances that cause it, pass overrides={"exception": "repair"}.'


def explain(
    error: Exception, held: tuple[Utterance, ...], models: Iterable[nn.Module]
) -> tuple[Finding, str]:
    """A finding, and a phrase on where the error was raised."""
    place = innermost_module(error, models)
    details: dict[str, Any] = {"error": type(error).__name__}
    where = "in the loss function"
    if place is not None:
        where = f"in {describe_module(place.name)} ({place.kind})"
        where += f", called with shapes {some(place.shapes, 8)}" if place.shapes else ""
        details["shapes"] = [list(shape) for shape in place.shapes]
    finding = Finding(
        "exception",
        f"{describe_error(error)}, raised {where}.{batch_holds(held, _MOST_LISTED)}",
        "raised",
        wording={"raised": "Raised it again."},
        named=held,
        module=place and place.name,
        details=details,
        fatal=True,
    )
    return finding, where


def advice(is_dumped: bool, could_drop: bool) -> str:
    return " ".join([_REPLAY] * is_dumped + [_DROP] * could_drop)


def annotate(error: Exception, what: str, held: Sequence[Utterance], dump: str | None) -> None:
    saved = "" if dump is None else f" It is saved in {dump}."
    add_note(error, printable(f"trainguard: {what}.{batch_holds(held, _MOST_LISTED)}{saved}"))


def find_culprits(utterances: Sequence[int], fails: Callable[[list[int]], bool]) -> list[int]:
    """Those that fail on their own, by halving. `utterances` together are known to fail."""
    if len(utterances) == 1:
        return list(utterances)
    middle = len(utterances) // 2
    halves = list(utterances[:middle]), list(utterances[middle:])
    return [index for half in halves if fails(half) for index in find_culprits(half, fails)]
