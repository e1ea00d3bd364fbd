"""What users get to see of a fault: the incident, and the guard's errors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Incident:
    """One fault, and what the guard did about it."""

    code: str
    action: str
    ids: tuple[str, ...] = ()
    step: int = 0
    rank: int = 0
    module: str | None = None
    message: str = ""
    details: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        return self.message


class GuardError(RuntimeError):
    """Root of all errors the guard raises. `incident` holds the cause, if it was a fault."""

    def __init__(self, message: str, incident: Incident | None = None) -> None:
        super().__init__(message)
        self.incident = incident


class UsageError(GuardError, ValueError):
    """An argument, an environment variable or a file given to trainguard is wrong."""
