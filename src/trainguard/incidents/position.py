"""Where in a run something happened, by the trainer's own numbers if it has given them."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from .record import UsageError


class Position(NamedTuple):
    epoch: int | None = None
    step: int | None = None
    # That step has had its batch, and the next was loaded before the trainer gave its number.
    is_past: bool = False

    def moved_to(self, epoch: Any, step: Any) -> Position:
        """An epoch that is not given stays, and so does the step within one epoch."""
        epoch, step = _whole("epoch", epoch), _whole("step", step)
        if step is None and epoch in (None, self.epoch):
            return self
        return Position(self.epoch if epoch is None else epoch, step)

    def numbers(self) -> dict[str, int]:
        pairs = ("epoch", self.epoch), ("step", self.step)
        return {name: number for name, number in pairs if number is not None}

    def __str__(self) -> str:
        words = describe(self.numbers())
        return words.replace("step", "after step") if self.is_past else words


class Place(NamedTuple):
    """It prints as the words that lead a message."""

    step: int
    position: Position | None = None
    training: bool = True

    def __str__(self) -> str:
        words = str(self.position or f"step {self.step}")
        return words if self.training else f"{words}, evaluation"


def describe(numbers: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {number}" for name, number in numbers.items())


def _whole(name: str, value: Any) -> int | None:
    try:
        return None if value is None else operator.index(value)
    except TypeError:
        raise UsageError(f"guard.set_position({name}={value!r}): give a whole number.") from None
