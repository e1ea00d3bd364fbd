"""What a monitor keeps for each loss function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

State = TypeVar("State")
_MOST = 8


class ByFunction(Generic[State]):
    """A loop may decorate a new closure at each step, so only the latest few are kept."""

    def __init__(self, make: Callable[[], State]) -> None:
        self._make = make
        self._states: dict[int, State] = {}

    def __getitem__(self, function: int) -> State:
        state = self._states.pop(function) if function in self._states else self._make()
        self._states[function] = state
        if len(self._states) > _MOST:
            del self._states[next(iter(self._states))]
        return state
