"""A finding, the incident it becomes once an action is chosen, and the guard's errors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .codes import CODES
from .text import printable

Action = Literal["repaired", "dropped", "skipped", "logged", "raised"]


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


class Origin(NamedTuple):
    """Where an utterance came from."""

    id: str
    recording: str | None = None
    # Other ids that it may have in the user's manifest.
    aliases: tuple[str, ...] = ()
    # The id is only a place in a batch or dataset, so no manifest holds it.
    positional: bool = False


@dataclass
class Finding:
    """What a checkpoint saw. `Settings.action` decides what is done about it."""

    code: str
    found: str
    # What repair mode does, and the sentence that says so.
    remedy: Action
    did: str = ""
    fix: str | None = None
    origins: tuple[Origin, ...] = ()
    # Those whose own data is at fault: what `quarantined` returns.
    culprits: tuple[Origin, ...] = ()
    # The utterances it is about, as indexes into the batch, and how many a drop loses.
    rows: tuple[int, ...] = ()
    lost: int = 0
    module: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    # For a finding that is only logged: what overriding its code to "repair" does.
    on_request: Action | None = None
    # The user's own code applies the remedy, so strict mode has no change to object to.
    handled: bool = False
    # Going on would crash the process, so even log mode raises.
    fatal: bool = False


class Ruling(NamedTuple):
    finding: Finding
    action: Action


_DID: dict[Action, str] = {
    "repaired": "Repaired it.",
    "dropped": "Dropped it.",
    "skipped": "Skipped the batch.",
    "logged": "Changed nothing.",
    "raised": "Stopped the run.",
}


def ids_of(origins: Iterable[Origin]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(origin.id for origin in origins))


def to_incident(ruling: Ruling, where: str, step: int = 0, rank: int = 0, **more: Any) -> Incident:
    finding, action = ruling
    as_planned = action == (finding.on_request or finding.remedy)
    did = finding.did if as_planned and finding.did else _DID[action]
    fix = finding.fix or CODES[finding.code].fix
    details = {**finding.details, **more, "fix": fix}
    if finding.rows:
        details["rows"] = list(finding.rows)
    named = [origin for origin in finding.culprits if not origin.positional]
    if named:
        details["quarantine"] = sorted(
            {n for origin in named for n in (origin.id, *origin.aliases)}
        )
    recordings = {origin.id: origin.recording for origin in finding.origins if origin.recording}
    if recordings:
        details["recordings"] = recordings
    message = printable(f"{where}: {finding.found} {did} {fix} [{finding.code}]")
    return Incident(
        finding.code, action, ids_of(finding.origins), step, rank, finding.module, message, details
    )
