"""`trainguard report`: the journals of all ranks, merged."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ...explain.batch.missing import is_missing
from ...incidents import first_batches, journal, ledger, totals
from ...incidents.codes import CODES
from ...incidents.findings import to_incident
from ...incidents.locating import require_run_folder
from ...incidents.position import describe
from ...incidents.quarantine import Quarantine
from ...incidents.record import Incident
from ...incidents.suspects import judge, score_files
from ...incidents.text import count
from .listening import MOST_SHOWN, REFUSED, Listening
from .losses import gain_curve, loss_curve
from .restarts import Restarts
from .stops import Stops

JSON_VERSION = 1
MOST_LISTED, _WORST_SCORERS = 15, 10


@dataclass
class Cause:
    code: str
    example: str
    fix: str
    actions: Counter[str] = field(default_factory=Counter)
    lost: int = 0
    steps: Counter[int] = field(default_factory=Counter)
    # The time and the place of its earliest and its latest incident, over all ranks and restarts.
    first: tuple[float, str] = (math.inf, "")
    last: tuple[float, str] = (-math.inf, "")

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

    def __init__(
        self, *run_dirs: Path, cuts: Sequence[Path] = (), allow_commands: bool = False
    ) -> None:
        """Nodes that share no file system each have a folder of their own."""
        found = map(require_run_folder, run_dirs)
        self.run_dirs = list({each.resolve(): each for each in found}.values())
        self.latest = totals.of_latest_job(self.run_dirs)
        # The ids that failed to load, by the file that could not be read.
        self._files: dict[str, dict[str, None]] = {}
        self.warnings: list[str] = []
        self.ranks: set[int] = set()
        # For each dump, the fix for each of its codes.
        self.dumps: dict[tuple[Path, str], dict[str, str]] = {}
        self._causes: dict[str, Cause] = {}
        self._recordings: dict[str, Recording] = {}
        self._unalignable: dict[str, None] = {}
        quarantine, restarts = Quarantine(), Restarts(self.run_dirs)
        for run_dir in self.run_dirs:
            for time, incident in journal.read_with_times(run_dir, self.warnings.append):
                self._add(incident, run_dir, time, restarts.step_of(time, incident))
                quarantine.add(time, incident)
            quarantine.add_entries(ledger.read(run_dir))
        self.stops = Stops(self.run_dirs)
        self.quarantined = quarantine.ids()
        # So far, only the journals can have given a warning.
        self._is_damaged = bool(self.warnings)
        self._cuts_at_fault = len(quarantine.first_ids_of(self.quarantined))
        # Ranks that share no folder could not see this in training.
        shared = first_batches.shared_by_ranks(self.run_dirs)
        if shared is not None and shared.code not in self._causes:
            self._add(to_incident(shared, "step 1", step=1), self.run_dirs[0], 0.0, 1)
        self.has_scores = bool(score_files(self.run_dirs))
        self.suspects, self.why_no_suspects, worst = judge(self.run_dirs, _WORST_SCORERS)
        # With no suspect, the highest scorers are still the first to listen to.
        self.shown_suspects = self.suspects[:MOST_SHOWN] or list(worst)
        self.unalignable = [each for each in self._unalignable if each in self.quarantined]
        shown = [*(each.id for each in self.shown_suspects), *self.unalignable[:MOST_SHOWN]]
        names = [each.id for each in self.suspects]
        self.listening = Listening(names, shown, cuts, allow_commands) if cuts else None
        self.gatherings = self.listening.gatherings() if self.listening else []
        if self.listening and self.listening.missing:
            self.warnings.append(f"{count(self.listening.missing, 'suspect')} not found in --cuts.")
        if self.listening and self.listening.refused:
            whose = count(len(self.listening.refused), "cut")
            self.warnings.append(f"The audio of {whose} is not read. {REFUSED}")

    def _add(self, incident: Incident, run_dir: Path, time: float, step: int) -> None:
        code, details = incident.code, incident.details
        fix = details.get("fix", "")
        cause = self._causes.setdefault(code, Cause(code, incident.message, fix))
        cause.actions[incident.action] += 1
        cause.steps[step] += 1
        position = details.get("position")
        place = describe(position) if isinstance(position, dict) else f"step {step}"
        if time < cause.first[0]:
            cause.first, cause.example = (time, place), incident.message
        if time >= cause.last[0]:
            cause.last = time, place
        cause.lost += details.get("lost", 0)
        self.ranks.add(incident.rank)
        at_fault = set(details.get("quarantine", ()))
        for cut in filter(at_fault.__contains__, incident.ids):
            name = details.get("recordings", {}).get(cut, cut)
            recording = self._recordings.setdefault(name, Recording(name))
            recording.codes[code] += 1
            recording.cuts[cut] = None
            self._unalignable.update({cut: None} if code == "unalignable" else {})
        for file, ids in details.get("files", {}).items() if code == "load-error" else ():
            self._files.setdefault(file, {}).update(dict.fromkeys(ids))
        if "dump" in details:
            self.dumps.setdefault((run_dir, details["dump"]), {})[code] = fix

    @cached_property
    def loss(self) -> list[tuple[int, float]]:
        return loss_curve(self.run_dirs)

    @cached_property
    def learning(self) -> list[tuple[int, float, float | None]]:
        return gain_curve(self.run_dirs)

    @property
    def about_learning(self) -> str:
        if not self.learning:
            return ""
        # One reading is noisy, so the last few are taken together.
        _, gains, shares = zip(*self.learning[-5:])
        gain, share = sum(gains) / len(gains), shares[-1]
        blanks = "" if share is None else f", and {share:.0%} of the frames were blank"
        return f"At the end the audio gain was {gain:.2f} nats for each token{blanks}."

    @property
    def causes(self) -> list[Cause]:
        return sorted(self._causes.values(), key=lambda c: (-c.lost, -c.incidents, c.code))

    @property
    def worst(self) -> list[Recording]:
        return self._at_fault()[:MOST_LISTED]

    @property
    def files(self) -> list[tuple[str, str, list[str]]]:
        """Each file that failed to load, how it is now, and its utterances. The worst is first."""
        ranked = sorted(self._files.items(), key=lambda pair: (-len(pair[1]), pair[0]))
        return [(f, "missing" if is_missing(f) else "there", list(ids)) for f, ids in ranked]

    @property
    def about_latest(self) -> str:
        """What is no incident, and must not pass for a run in which all went well."""
        latest = self.latest
        if latest is None or not (latest.excluded or latest.skipped_steps or latest.updates == 0):
            return ""
        return f"The latest job: {latest.totals}."

    def _at_fault(self) -> list[Recording]:
        at_fault = (r for r in self._recordings.values() if self.quarantined.intersection(r.cuts))
        return sorted(at_fault, key=lambda r: (-r.incidents, r.name))

    @property
    def incidents(self) -> int:
        return sum(cause.incidents for cause in self._causes.values())

    @property
    def lost(self) -> int:
        return sum(cause.lost for cause in self._causes.values())

    @property
    def headline(self) -> str:
        if not self.incidents:
            return "No readable incidents." if self._is_damaged else "No incidents."
        return (
            f"{count(self.incidents, 'incident')} on {count(len(self.ranks), 'rank')}. "
            f"{count(self.lost, 'utterance')} lost, counting each epoch. "
            f"{count(self._cuts_at_fault, 'cut')} at fault."
        )

    @property
    def about_suspects(self) -> str:
        if not self.suspects:
            return self.why_no_suspects or "No transcript stands out so far."
        return (
            f"{count(len(self.suspects), 'transcript')} may be wrong. Listen before you delete any."
        )

    @property
    def about_gatherings(self) -> list[str]:
        if self.listening is None or not self.suspects:
            return []
        lines = [
            f"{g.suspects} of them are among the {g.cuts} cuts of {g.kind} {g.name}."
            for g in self.gatherings
        ]
        return lines or ["They gather in no speaker and no recording."]

    def as_json(self) -> dict[str, Any]:
        causes = [
            {
                "code": c.code,
                "actions": c.actions,
                "lost": c.lost,
                "fix": c.fix,
                "example": c.example,
                "first": c.first[1],
                "last": c.last[1],
            }
            for c in self.causes
        ]
        recordings = [
            {"name": each.name, "codes": each.codes, "cuts": list(each.cuts)}
            for each in self._at_fault()
        ]
        return {
            "version": JSON_VERSION,
            "incidents": self.incidents,
            "lost": self.lost,
            "causes": causes,
            "recordings": recordings,
            "files": [{"file": file, "now": now, "ids": ids} for file, now, ids in self.files],
            "latest": self.latest and vars(self.latest),
            "quarantined": sorted(self.quarantined),
            "suspects": list(map(vars, self.suspects)),
            "highest": list(map(vars, self.shown_suspects)),
            "why_no_suspects": self.why_no_suspects,
            "gatherings": [each._asdict() for each in self.gatherings],
            "loss": self.loss,
            "learning": self.learning,
            "ranks": list(map(vars, self.stops.beats)),
            "warnings": self.warnings,
        }
