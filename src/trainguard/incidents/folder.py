"""Everything one rank writes to the run folder. Nothing here may end a run."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ..batch.utterances import Utterances
from ..settings import Limits
from . import journal
from .crash import FlightRecord, claim_crashes
from .dumps import Dump, DumpFolder
from .findings import Finding
from .log import Log
from .position import Place
from .record import Incident
from .summary import Summary
from .totals import Totals, TotalsFile


class RunFolder:
    def __init__(self, path: Path, rank: int, log: Log) -> None:
        self.place = (path, rank, os.getpid())
        self._path, self._rank, self._log = path, rank, log
        self._dumps = DumpFolder(path, rank)
        self._load_errors = journal.Follower(path, "load-error")
        self._flight: FlightRecord | None = None
        self._flight_tried = False
        self._totals: TotalsFile | None = None
        self._in_flight: tuple[Place, Utterances] | None = None

    def crashes(self, ranks: int) -> list[tuple[Finding, Place, int]]:
        found = []
        with self._log.survives("look for earlier crashes"):
            for crash in claim_crashes(self._path, self._rank, ranks):
                found.append(crash)
        return found

    def new_load_errors(self) -> list[tuple[float, Incident]]:
        """What any rank or earlier run has written since the last call."""
        with self._log.survives(f"read the journals in {self._path}"):
            return list(self._load_errors.read_new())
        return []

    def note_in_flight(self, place: Place, batch: str, utterances: Utterances) -> None:
        if (place, utterances) == self._in_flight:
            return
        self._in_flight = place, utterances
        try:
            if not self._flight_tried:
                self._flight_tried = True
                self._flight = FlightRecord(self._path, self._rank)
            if self._flight is not None:
                self._flight.write(place, utterances.ids_in(batch))
        except Exception as error:
            self._log.trouble(f"keep a crash record in {self._path}", error)

    def write_totals(self, summary: Summary) -> None:
        with self._log.survives(f"write the totals in {self._path}"):
            self._totals = self._totals or TotalsFile(self._path, self._rank)
            self._totals.write(summary)

    def end_totals(self, summary: Summary) -> list[Totals] | None:
        """As `TotalsFile.end`. It is `None` if the ranks cannot see each other's."""
        with self._log.survives(f"write the totals in {self._path}"):
            return self._totals.end(summary) if self._totals else None
        return None

    def append(self, incident: Incident) -> None:
        with self._log.survives(f"write the journal in {self._path}"):
            journal.append(self._path, incident)

    def has_room(self, code: str, limits: Limits) -> bool:
        with self._log.survives(f"save a batch in {self._path}"):
            return self._dumps.has_room(code, limits)
        return False

    def dump(
        self, make: Callable[[], Dump], incidents: Sequence[Incident], limits: Limits
    ) -> str | None:
        with self._log.survives(f"save a batch in {self._path}"):
            if self._dumps.has_room(incidents[0].code, limits):
                return self._dumps.save(make(), incidents, limits)
        return None

    def close(self) -> None:
        if self._flight is not None:
            self._flight.close()
            self._flight = None
