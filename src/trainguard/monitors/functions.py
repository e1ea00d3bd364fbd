"""What a monitor keeps for each loss function."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

State = TypeVar("State")


def by_function(make: Callable[[], State]) -> Callable[[int], State]:
    """A loop may decorate a new closure at each step, so only the latest few are kept."""
    return lru_cache(maxsize=8)(lambda function: make())
