"""One-line use from other people's trainers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..guard import Guard


def guard_from(guard: Guard | None, arguments: Mapping[str, Any]) -> Guard:
    if guard is None:
        return Guard(**arguments)
    guard.configure(**arguments)
    return guard
