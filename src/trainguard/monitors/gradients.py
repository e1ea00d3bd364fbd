"""Leaves a row out for the rest of a stage once it has twice made a step's gradients non-finite."""

from __future__ import annotations

import time
from collections import Counter

from ..incidents.evidence import Evidence
from ..incidents.findings import Fault, Finding, group_faults
from ..incidents.folder import RunFolder
from ..incidents.journal import Follower
from ..incidents.record import Incident
from ..incidents.reporter import Reporter
from ..layouts.view import BatchView
from ..watch.batch_info import BatchInfo
from .protocol import Monitor

CODE = "non-finite-grad"
_TIMES = 2


class GradientMonitor(Monitor):
    """A shuffle takes a row from rank to rank, so it counts what the other ranks have seen too."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._rank = reporter, 0
        self._journals: Follower | None = None
        self.on_stage()

    def on_stage(self) -> None:
        self._started, self.is_idle = time.time(), True
        self._times: Counter[tuple[str, str | None]] = Counter()
        self._out: dict[str, Evidence] = {}

    def on_folder(self, folder: RunFolder | None) -> None:
        self._journals = Follower(folder.place[0], CODE) if folder else None
        self._rank = folder.place[1] if folder else 0

    def on_pass(self) -> None:
        for written, incident in self._journals.read_new() if self._journals else ():
            if written >= self._started and incident.rank != self._rank:
                self.on_incident(incident)

    def on_incident(self, incident: Incident) -> None:
        for entry in incident.details.get("affected", ()) if incident.code == CODE else ():
            evidence = Evidence.from_json(CODE, {**entry, "setup": {}})
            key = entry["ids"][-1], evidence.transcript
            self._times[key] += 1
            if self._times[key] >= _TIMES and self._reporter.policy.drops_rows(CODE):
                self._out[key[0]], self.is_idle = evidence, False

    def on_batch(self, view: BatchView, info: BatchInfo, peak: float | None) -> list[Finding]:
        names = view.utterances.ids.steady
        if not info.training or self._out.keys().isdisjoint(names):
            return []
        found = f"has made the gradients of {_TIMES} steps non-finite"
        faults = [
            Fault(CODE, "dropped", found, row, own=False)
            for row, name in enumerate(names)
            if name in self._out and self._out[name].fits(view.utterances[row], {})
        ]
        return group_faults(faults, dict(enumerate(view.utterances)))
