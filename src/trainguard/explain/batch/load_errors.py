"""Reports the items that failed to load, and takes a cut out of the quarantine once it loads."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from ... import compat
from ...batch.cuts.names import earlier_ids
from ...incidents.findings import Action, Finding
from ...incidents.quarantine import Quarantine
from ...incidents.record import Incident
from ...incidents.reporter import Reporter
from ...incidents.text import some
from ...policy import as_logged
from ...watch.loader.notes import Notes
from ...watch.tracker import BatchInfo
from .salvage import Failure

_OUTAGE = "Nothing else loads either, so check the storage and the dataset's code."


class LoadErrors:
    """There is one for each guard, since a cut that one loader lost may load in another."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._policy = reporter, reporter.policy
        self._quarantine = Quarantine()
        self.failing = self._quarantine.failing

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
        findings = []
        for code in dict.fromkeys(failure.code for failure in notes.failures):
            failures = [failure for failure in notes.failures if failure.code == code]
            lost = any(failure.lost for failure in failures)
            remedy: Action = "skipped" if notes.nothing_left else "dropped" if lost else "repaired"
            finding = _finding(failures, remedy)
            findings.append(replace(finding, wording={**finding.wording, **wording}))
        decided = policy.decide(findings)
        if not all(policy.intervenes(finding.code) for finding in findings):
            self._record(info, *as_logged(decided))
            compat.reraise(notes.error)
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
            for each in info.source.look_up(notes.loaded) if info.source else ():
                loaded.update((each.id, *each.aliases))
        names = self.failing & loaded
        if names:
            # A cut that is repeated or perturbed is in the quarantine under each of its ids.
            every = [name for name in self.failing if names.intersection(earlier_ids(name))]
            self.clear(every, f"{some(sorted(names))} failed to load earlier, and loads now.", info)

    def _record(self, info: BatchInfo, *findings: Finding) -> list[Incident]:
        heard = [finding for finding in findings if not self._policy.ignores(finding.code)]
        incidents = self._reporter.record([info], heard)
        self._note([(time.time(), incident) for incident in incidents])
        return incidents

    def _note(self, incidents: Sequence[tuple[float, Incident]]) -> None:
        for when, incident in incidents:
            self._quarantine.add(when, incident)


def _finding(failures: Sequence[Failure], remedy: Action) -> Finding:
    named = [(failure.name, failure.proven) for failure in failures if failure.name is not None]
    outage = any(not proven and not name.positional for name, proven in named)
    return Finding(
        failures[0].code,
        some((failure.found for failure in failures), 3, "; ") + ".",
        remedy,
        wording={
            "dropped": "Loaded the rest.",
            "repaired": "Loaded the batch again.",
            "logged": "Let the error through.",
        },
        fix=_OUTAGE if outage else None,
        named=tuple(name for name, proven in named if proven or name.positional or name.is_index),
        culprits=tuple(name for name, proven in named if proven),
        lost=sum(failure.lost for failure in failures),
        details={"candidates": [name.id for name, proven in named if not proven]} if outage else {},
    )
