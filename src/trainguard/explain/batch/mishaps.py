"""What went wrong on a batch's way from the dataset, in one pass through a loader."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...failures import add_note
from ...incidents.findings import Action, Finding
from ...incidents.text import describe_error
from ...layouts.view import BatchView
from ...watch.loader.checked import Options
from ...watch.loader.feed import Feed
from ...watch.loader.notes import Notes
from ...watch.tracker import BatchInfo
from .checker import FILLED
from .repair import Repair

_FIX = (
    "Look for a worker that died or ran out of memory, or an error in the sampler or an iterable "
    "dataset. Then resume from a checkpoint."
)


class Mishaps:
    def __init__(self, feed: Feed) -> None:
        self._feed, self._parts, self._reporter = feed, feed.parts, feed.parts.reporter
        self._policy, self._tracker = self._reporter.policy, self._reporter.tracker
        # How many batches in a row failed to load at all, and the ids quarantined for them.
        self.failed = 0
        self._blamed: list[str] = []

    def without_excluded(
        self, batch: Any, view: BatchView, notes: Notes
    ) -> tuple[Any, BatchView | None, Notes]:
        """For ids that only the batch shows, as when it comes from a generator."""
        feed, batches = self._feed, self._parts.batches
        keep = [at for at, each in enumerate(view.utterances) if not feed.exclusion.holds(each)]
        dropped = len(view.utterances) - len(keep)
        if not dropped:
            return batch, view, notes
        notes = replace(notes, excluded=notes.excluded + dropped, nothing_left=not keep)
        if not keep:
            return None, None, notes
        batch, utterances = batches.checker.rebuilt(batch, view, Repair(keep), feed.plan)
        smaller = batches.read(batch, feed.plan)
        return batch, smaller and smaller.with_utterances(utterances), notes

    def survives_loading(self, notes: Notes, info: BatchInfo, options: Options) -> bool:
        """Reports the items that failed to load, and returns whether any of the batch is left."""
        wording: dict[Action, str] = {
            "skipped": f"Skipped the batch. {options.replacement}".strip()
        }
        if options.gathers:
            wording["dropped"] = f"Loaded the rest. {FILLED}"
        load_errors = self._parts.load_errors
        incidents = load_errors.report(notes, info, wording)
        if not notes.nothing_left:
            self.failed, self._blamed = 0, []
            return all(incident.action != "skipped" for incident in incidents)
        self.failed += 1
        errors = (incident for incident in incidents if incident.code == "load-error")
        self._blamed += [name for each in errors for name in each.details.get("quarantine", ())]
        if self.failed >= self._policy.limits.max_lost_batches:
            # A cut that loaded from a cache or an open file may have hidden the outage so far.
            found = f"{self.failed} batches in a row failed to load, which is an outage."
            load_errors.clear(self._blamed, found, info)
            self.failed, self._blamed = 0, []
            if not info.training:
                # Evaluation has no budget, but this may be training that has never had a step.
                self._reporter.report(
                    [info], self._policy.decide([Finding("budget", found, "raised")])
                )
        return False

    def stop(self, error: Exception) -> None:
        """For an error that no item is to blame for. Going on would cut the epoch short."""
        finding = Finding(
            "load-error",
            f"the loader cannot go on: {describe_error(error, 2000)}.",
            "raised",
            wording={"logged": "Let the error through."},
            fix=_FIX,
        )
        info = self._tracker.upcoming(self._feed.expects_training())
        # The error itself goes on, since loops catch it by its type.
        for incident in self._reporter.record([info], self._policy.decide([finding])):
            if incident.action == "raised":
                add_note(error, f"trainguard: {_FIX}")
