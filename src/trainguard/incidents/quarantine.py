"""The cuts that were at fault in a run, to be kept out of the next."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from . import journal
from .log import logger
from .record import Incident


def quarantined(run_dir: str | os.PathLike[str], *, missing_ok: bool = False) -> set[str]:
    """The ids whose own data was at fault, on any rank, as they stand in the manifest.

    Pass it to `guard.loader` as `exclude`. Bystanders in a skipped batch are not among them, nor
    is what the guard only logs, such as silence, nor a cut that loaded later. With `missing_ok`, a
    folder that does not exist yet gives an empty set.
    """
    path = Path(run_dir).expanduser()
    if missing_ok and not path.exists():
        return set()
    warn = partial(logger.warning, "%s")
    return Quarantine(journal.read_with_times(path, warn)).ids()


class Quarantine:
    """A load error may pass, so a later incident can clear it. Other faults stay."""

    def __init__(self, incidents: Iterable[tuple[float, Incident]] = ()) -> None:
        self._faulty: set[str] = set()
        # For each id, the time of the latest word on loading it. For these that was a failure.
        self._times: dict[str, float] = {}
        self.failing: set[str] = set()
        for time, incident in incidents:
            self.add(time, incident)

    def add(self, time: float, incident: Incident) -> None:
        if incident.code != "load-error":
            self._faulty.update(incident.details.get("quarantine", ()))
            return
        for key, note in (("quarantine", self.failing.add), ("cleared", self.failing.discard)):
            for name in incident.details.get(key, ()):
                if time >= self._times.get(name, time):
                    self._times[name] = time
                    note(name)

    def ids(self) -> set[str]:
        return self._faulty | self.failing
