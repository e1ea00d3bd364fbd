"""Reports the items that failed to load, and takes a cut out of the quarantine once it loads."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...batch.cuts.names import is_random, prefixes
from ...compat.loaders import reraise
from ...incidents.findings import Action, Finding
from ...incidents.quarantine import Quarantine
from ...incidents.record import Incident
from ...incidents.reporter import Reporter
from ...incidents.text import some
from ...policy import as_logged
from ...watch.batch_info import BatchInfo
from ...watch.loader.notes import Notes
from .missing import is_missing
from .salvage import NOISE, Failure
from .sightings import Sightings

_OUTAGE = "Nothing else is known to load. If more fail, check the storage and the dataset's code."


class LoadErrors:
    """There is one for each guard, since a cut that one loader lost may load in another."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._policy = reporter, reporter.policy
        self._quarantine = Quarantine()
        self.failing = self._quarantine.failing
        self.sightings = Sightings(reporter)
        # The files of the noise that has been at fault in this run.
        self.noise_files: set[str] = set()

    def may_clear(self, ids: Iterable[str] | None) -> bool:
        """Whether a cut that has failed may be among these, which have loaded."""
        return ids is None or not all(map(self.failing.isdisjoint, map(prefixes, ids)))

    def read_journals(self) -> None:
        """Learn which cuts have failed on the other ranks, and in earlier runs."""
        folder = self._reporter.folder()
        if folder is not None:
            self._note(folder.new_load_errors())

    def report(self, notes: Notes, info: BatchInfo, wording: dict[Action, str]) -> list[Incident]:
        """Raises the dataset's own error in the modes that change nothing."""
        reporter, policy = self._reporter, self._policy
        if notes.still_failing:
            lost_earlier = _finding(notes.still_failing, "logged")
            self._record(info, replace(lost_earlier, wording={"logged": "It was lost earlier."}))
        if self.failing and notes.loaded and info.source is not None:
            self._clear_loaded(notes, info)
        if not notes.failures:
            return []
        noise = (f.name for f in notes.failures if f.is_noise and policy.intervenes(f.code))
        self.noise_files.update(each.file for each in noise if each and each.file)
        findings = []
        for code in dict.fromkeys(failure.code for failure in notes.failures):
            failures = [failure for failure in notes.failures if failure.code == code]
            lost = any(failure.lost for failure in failures)
            remedy: Action = "skipped" if notes.nothing_left else "dropped" if lost else "repaired"
            finding = _finding(failures, remedy)
            if notes.error is None:
                wording = {**wording, "logged": "The dataset went on without that."}
            findings.append(replace(finding, wording={**finding.wording, **wording}))
        decided = policy.decide(findings)
        if notes.error is not None and not all(policy.intervenes(each.code) for each in findings):
            self._record(info, *as_logged(decided))
            reraise(notes.error)
        incidents = self._record(info, *decided)
        reporter.raise_any(incidents)
        return incidents

    def clear(self, names: Sequence[str], found: str, info: BatchInfo) -> None:
        if names:
            wording: dict[Action, str] = {"logged": "Took that out of the quarantine."}
            details = {"cleared": sorted(names)}
            finding = Finding("load-error", found, "logged", wording=wording, fix="")
            self._record(info, replace(finding, details=details))

    def _clear_loaded(self, notes: Notes, info: BatchInfo) -> None:
        loaded: set[str] = set()
        with self._reporter.log.survives("look a cut up in its manifest"):
            likely = [
                each
                for each in notes.loaded
                if self.may_clear([each.id]) or (each.traces and is_random(each.traces.id))
            ]
            for each in info.source.look_up(likely) if info.source else ():
                loaded.update(each.all_ids)
        is_held = self.sightings.is_held
        names = sorted(name for name in self.failing & loaded if not is_held((name, "load-error")))
        every = self._quarantine.all_ids_of(names) & self.failing
        # In another fold or a changed manifest, the name may be another utterance's.
        found = f"{some(names)} failed to load earlier, and what has that name loads now."
        self.clear(list(every), found, info)

    def _record(self, info: BatchInfo, *findings: Finding) -> list[Incident]:
        heard = [finding for finding in findings if not self._policy.ignores(finding.code)]
        incidents = self._reporter.record([info], heard)
        self._note([(round(time.time(), 3), incident) for incident in incidents])
        return incidents

    def _note(self, incidents: Sequence[tuple[float, Incident]]) -> None:
        for when, incident in incidents:
            self._quarantine.add(when, incident)


def _finding(failures: Sequence[Failure], remedy: Action) -> Finding:
    named = [(failure.name, failure.proven) for failure in failures if failure.name is not None]
    outage = any(not proven and not name.positional for name, proven in named)
    is_noise = all(failure.is_noise for failure in failures)
    details: dict[str, Any] = (
        {"candidates": [name.id for name, proven in named if not proven]} if outage else {}
    )
    for name, _ in named:
        if name.file is not None:
            details.setdefault("files", {}).setdefault(name.file, []).append(name.id)
    return Finding(
        failures[0].code,
        some(_phrases(failures), 3, "; ") + ".",
        remedy,
        wording={
            "dropped": "Loaded the rest.",
            "repaired": f"Loaded the batch again{' without that noise' * is_noise}.",
            "logged": "Let the error through.",
        },
        fix=_OUTAGE if outage else None,
        named=tuple(name for name, proven in named if proven or name.positional or name.is_index),
        culprits=tuple(name for name, proven in named if proven),
        lost=sum(failure.lost for failure in failures),
        details=details,
    )


def _phrases(failures: Sequence[Failure]) -> list[str]:
    """One archive holds many cuts, and is named once for all of them."""
    missing: dict[str, dict[str, None]] = {}
    others = []
    for name, found, _, _, _, is_noise in failures:
        if name is not None and name.file is not None and is_missing(name.file):
            missing.setdefault(name.file, {})[f"{NOISE} " * is_noise + name.id] = None
        else:
            others.append(found)
    gone = (
        f"{some([*ids])} failed to load, since {file} is missing" for file, ids in missing.items()
    )
    return [*gone, *others]
