"""`trainguard report`: the journals of all ranks, merged."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ...incidents import journal
from ...incidents.codes import CODES
from ...incidents.quarantine import Quarantine
from ...incidents.record import Incident
from ...incidents.text import count, some
from ..terminal import say, show_table
from .stops import Stops

_WORST = 15


@dataclass
class Cause:
    code: str
    example: str
    fix: str
    actions: Counter[str] = field(default_factory=Counter)
    lost: int = 0
    steps: Counter[int] = field(default_factory=Counter)

    @property
    def incidents(self) -> int:
        return sum(self.actions.values())

    @property
    def meaning(self) -> str:
        return CODES[self.code].meaning if self.code in CODES else ""

    @property
    def done(self) -> str:
        return ", ".join(f"{number} {action}" for action, number in self.actions.most_common())


@dataclass
class Recording:
    name: str
    codes: Counter[str] = field(default_factory=Counter)
    cuts: dict[str, None] = field(default_factory=dict)

    @property
    def incidents(self) -> int:
        return sum(self.codes.values())


class Report:
    """Totals only, so that a journal of any length fits in memory."""

    def __init__(self, *run_dirs: Path) -> None:
        """Nodes that share no file system each have a folder of their own."""
        self.run_dirs = list({each.resolve(): each for each in run_dirs}.values())
        self.warnings: list[str] = []
        self.ranks: set[int] = set()
        # For each dump, the fix for each of its codes.
        self.dumps: dict[tuple[Path, str], dict[str, str]] = {}
        self._causes: dict[str, Cause] = {}
        self._recordings: dict[str, Recording] = {}
        quarantine = Quarantine()
        for run_dir in self.run_dirs:
            for time, incident in journal.read_with_times(run_dir, self.warnings.append):
                self._add(incident, run_dir)
                quarantine.add(time, incident)
        self.stops = Stops(self.run_dirs)
        self.quarantined = quarantine.ids()

    def _add(self, incident: Incident, run_dir: Path) -> None:
        code, details = incident.code, incident.details
        fix = details.get("fix", "")
        cause = self._causes.setdefault(code, Cause(code, incident.message, fix))
        cause.actions[incident.action] += 1
        cause.steps[incident.step] += 1
        cause.lost += details.get("lost", 0)
        self.ranks.add(incident.rank)
        at_fault = set(details.get("quarantine", ()))
        for cut in (cut for cut in incident.ids if cut in at_fault):
            name = details.get("recordings", {}).get(cut, cut)
            recording = self._recordings.setdefault(name, Recording(name))
            recording.codes[code] += 1
            recording.cuts[cut] = None
        if "dump" in details:
            self.dumps.setdefault((run_dir, details["dump"]), {})[code] = fix

    @property
    def causes(self) -> list[Cause]:
        return sorted(self._causes.values(), key=lambda c: (-c.lost, -c.incidents, c.code))

    @property
    def worst(self) -> list[Recording]:
        at_fault = (r for r in self._recordings.values() if self.quarantined.intersection(r.cuts))
        return sorted(at_fault, key=lambda r: (-r.incidents, r.name))[:_WORST]

    @property
    def incidents(self) -> int:
        return sum(cause.incidents for cause in self._causes.values())

    @property
    def lost(self) -> int:
        return sum(cause.lost for cause in self._causes.values())

    @property
    def headline(self) -> str:
        if not self.incidents:
            return "No readable incidents." if self.warnings else "No incidents."
        return (
            f"{count(self.incidents, 'incident')} on {count(len(self.ranks), 'rank')}. "
            f"{count(self.lost, 'utterance')} lost, counting each epoch. "
            f"{count(len(self.quarantined), 'cut')} at fault."
        )

    def show(self) -> None:
        say(f"{some(self.run_dirs)}: {self.headline}", "bold")
        for warning in self.warnings[:5]:
            say(warning, "yellow")
        if self.stops.are_telling:
            say("")
            show_table("Where each rank stopped", ("rank", "state", "last seen"), self.stops.rows)
            say(self.stops.verdict)
        if not self.incidents:
            return
        say("")
        causes = [(c.code, c.lost, c.done, c.fix) for c in self.causes]
        show_table("What was lost, and why", ("code", "lost", "incidents", "fix"), causes)
        worst = [(r.name, r.incidents, ", ".join(r.codes), some(r.cuts, 3)) for r in self.worst]
        if worst:
            show_table("The worst recordings", ("recording", "incidents", "codes", "cuts"), worst)
