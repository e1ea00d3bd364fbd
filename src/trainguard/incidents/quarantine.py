"""The utterances that were at fault in a run, each with the evidence that the next one checks."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from . import journal, ledger
from .evidence import Evidence
from .locating import find_run_folder, require_run_folder
from .log import logger
from .record import Incident


class QuarantinedId(str):
    """An id that is left out only while its evidence holds. A plain string is an order."""

    evidence: tuple[Evidence, ...] = ()


class QuarantinedIds(set[str]):
    """A plain set would keep the quarantined id where the user adds the same one as an order."""

    def add(self, name: str) -> None:
        if not isinstance(name, QuarantinedId):
            self.discard(name)
        super().add(name)

    def update(self, *groups: Iterable[str]) -> None:
        for name in [name for group in groups for name in group]:
            self.add(name)

    def union(self, *groups: Iterable[Any]) -> Any:
        both = QuarantinedIds(self)
        both.update(*groups)
        return both

    def __or__(self, other: Any) -> Any:
        return self.union(other)

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(set(self))


def quarantined(run_dir: str | os.PathLike[str], *, missing_ok: bool = False) -> set[str]:
    """The ids whose own data was at fault, on any rank, as they stand in the manifest.

    Pass it to `guard.loader` as `exclude`, which leaves each out for as long as it is still at
    fault. With `missing_ok`, a folder in which no run has begun gives an empty set.
    """
    path = Path(run_dir).expanduser()
    if missing_ok and not path.exists():
        return QuarantinedIds()
    # A folder that is made for a run is empty until its first batch.
    if find_run_folder(path) is None and (missing_ok or not any(path.iterdir())):
        return QuarantinedIds()
    folder = require_run_folder(path, ", or pass missing_ok=True before the first run")
    return Quarantine.of(folder, partial(logger.warning, "%s")).ids()


class Sighting(NamedTuple):
    """The latest incident of one code that has blamed an utterance."""

    time: float
    # Every id of the utterance, the manifest's first.
    ids: tuple[str, ...]
    evidence: Evidence


class Quarantine:
    """The latest word on an id and a code stands, in whatever order the files are read."""

    def __init__(self) -> None:
        self._faults: dict[str, dict[str, Sighting]] = {}
        # By id and code, when it was last excluded and last released. `None` is every code.
        self._excluded: dict[tuple[str, str | None], float] = {}
        self._released: dict[tuple[str, str | None], float] = {}
        # The ids that are in it for a load error.
        self.failing: set[str] = set()
        # For the manifest's id of each utterance, all the ids that it has had.
        self._aliases: dict[str, set[str]] = {}

    @classmethod
    def of(cls, run_dir: Path, unreadable: Callable[[str], object]) -> Quarantine:
        quarantine = cls()
        for time, incident in journal.read_with_times(run_dir, unreadable):
            quarantine.add(time, incident)
        quarantine.add_entries(ledger.read(run_dir))
        return quarantine

    def add(self, time: float, incident: Incident) -> None:
        code, details = incident.code, incident.details
        for ids, evidence in _culprits(code, details):
            fault = Sighting(time, ids, evidence)
            self._aliases.setdefault(ids[0], set()).update(ids)
            for name in ids:
                own = self._faults.setdefault(name, {})
                own[code] = fault if time >= own.get(code, fault).time else own[code]
                self._follow(name)
        self.add_entries([ledger.Entry(time, "released", details.get("cleared", ()), code)])

    def add_entries(self, entries: Iterable[ledger.Entry]) -> None:
        for time, event, ids, code in entries:
            times = self._released if event == "released" else self._excluded
            for name in ids:
                times[name, code] = max(time, times.get((name, code), time))
                self._follow(name)

    def faults(self, name: str) -> list[Sighting]:
        """Those of this id that have not been released."""
        return [
            fault
            for code, fault in self._faults.get(name, {}).items()
            if self.last_seen(name, fault)
            > max(self._released.get((name, each), -math.inf) for each in (code, None))
        ]

    def last_seen(self, name: str, fault: Sighting) -> float:
        return max(fault.time, self._excluded.get((name, fault.evidence.code), fault.time))

    def ids(self) -> QuarantinedIds:
        found = QuarantinedIds()
        for name in map(QuarantinedId, self._faults):
            name.evidence = tuple(fault.evidence for fault in self.faults(name))
            found.update([name] if name.evidence else [])
        return found

    def first_ids_of(self, names: Iterable[str]) -> set[str]:
        """One for each utterance, since a cut that lhotse has renamed is in it under each id."""
        return {fault.ids[0] for name in names for fault in self.faults(name)}

    def all_ids_of(self, names: Iterable[str]) -> set[str]:
        return {name for first in self.first_ids_of(names) for name in self._aliases[first]}

    def _follow(self, name: str) -> None:
        is_failing = any(each.evidence.code == "load-error" for each in self.faults(name))
        (self.failing.add if is_failing else self.failing.discard)(name)


def _culprits(code: str, details: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Evidence]]:
    rest = dict.fromkeys(map(str, details.get("quarantine", ())))
    entries = details.get("evidence")
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and isinstance(entry.get("ids"), list) and entry["ids"]:
            ids = tuple(map(str, entry["ids"]))
            yield ids, Evidence.from_json(code, entry)
            for name in ids:
                rest.pop(name, None)
    # Journals up to 0.2.0 hold no evidence, so only what loading shows again stays out.
    yield from (((name,), Evidence(code)) for name in rest)
