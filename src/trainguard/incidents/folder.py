"""Everything one rank writes to the run folder. Nothing here may end a run."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ..settings import Limits
from . import journal
from .crash import FlightRecord, claim_crashes
from .dumps import Dump, DumpFolder
from .log import Log
from .record import Finding, Incident
from .ticket import Ticket


class RunFolder:
    def __init__(self, path: Path, rank: int, log: Log) -> None:
        self.place = (path, rank, os.getpid())
        self._path, self._rank, self._log = path, rank, log
        self._dumps: DumpFolder | None = None
        self._flight: FlightRecord | None = None
        self._flight_tried = False
        self._in_flight: Ticket | None = None

    def crashes(self, ranks: int) -> list[tuple[Finding, int, int]]:
        found = []
        with self._log.survives("look for earlier crashes"):
            for crash in claim_crashes(self._path, self._rank, ranks):
                found.append(crash)
        return found

    def note_in_flight(self, ticket: Ticket) -> None:
        if ticket is self._in_flight:
            return
        self._in_flight = ticket
        with self._log.survives(f"keep a crash record in {self._path}"):
            if not self._flight_tried:
                self._flight_tried = True
                self._flight = FlightRecord(self._path, self._rank)
            if self._flight is not None:
                self._flight.write(ticket.account.step, ticket.origins)

    def append(self, incident: Incident) -> None:
        with self._log.survives(f"write the journal in {self._path}"):
            journal.append(self._path, incident)

    def dump(
        self, make: Callable[[], Dump], incidents: Sequence[Incident], limits: Limits
    ) -> str | None:
        with self._log.survives(f"save a batch in {self._path}"):
            self._dumps = self._dumps or DumpFolder(self._path, self._rank)
            if self._dumps.has_room(incidents[0].code, limits):
                return self._dumps.save(make(), incidents, limits)
        return None

    def close(self) -> None:
        if self._flight is not None:
            self._flight.close()
            self._flight = None
