"""What went wrong on a batch's way from the dataset, in one pass through a loader."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ...failures import add_note
from ...incidents.evidence import Evidence
from ...incidents.findings import Action, Finding
from ...incidents.text import describe_error, printable
from ...layouts import read_view
from ...layouts.view import BatchView
from ...watch.batch_info import BatchInfo
from ...watch.loader.checked import Options
from ...watch.loader.exclusion import Doubts, held_by
from ...watch.loader.feed import Feed
from ...watch.loader.notes import Held, Notes
from ...watch.loader.screen import has_nan
from .checker import FILLED
from .collating import Collator
from .missing import stream_behind
from .recheck import Recheck
from .repair import Repair
from .streams import end_of_stream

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
        self.last_failure = ""

    def without_excluded(
        self, batch: Any, view: BatchView, notes: Notes
    ) -> tuple[Any, BatchView | None, Notes]:
        """For ids that only the batch shows, and for faults that only the batch shows."""
        feed, batches, excluded = self._feed, self._parts.batches, self._feed.options.exclude
        rows = [row for row, each in enumerate(view.utterances) if excluded.may_name(each)]
        if not rows:
            return batch, view, notes
        recheck = Recheck(batch, view, self._policy, self._reporter.setup.digests(), notes.items)
        out: dict[int, Held] = {}
        for row, found in zip(rows, feed.source.look_up([view.utterances[row] for row in rows])):
            names = (view.utterances[row].id, *found.all_ids)
            held = self._held(excluded.doubts(names), partial(recheck.holds, row))
            if held or not excluded.ordered.isdisjoint(names):
                out[row] = held
        if not out:
            return batch, view, notes
        keep = [row for row in range(len(view.utterances)) if row not in out]
        notes = replace(notes.without(out), nothing_left=not keep)
        if not keep:
            return None, None, notes
        collator = Collator(feed, notes)
        batch, utterances, _ = batches.checker.rebuilt(
            batch, view, Repair(keep), feed.plan, collator
        )
        smaller = read_view(batch, self._policy.settings.layout)
        return batch, smaller and smaller.with_utterances(utterances), notes

    def release_items(self, batch: Any, notes: Notes) -> None:
        """For an unknown layout, whose worker has left out the items that are still at fault."""
        names = (name for item in notes.items for name in item.name.all_ids)
        doubts = self._feed.options.exclude.doubts(names)
        if doubts and not has_nan(batch):
            self._held(doubts, lambda evidence: False)

    def _held(self, doubts: Doubts, holds: Callable[[Evidence], bool]) -> Held:
        held = held_by(doubts, holds)
        # A load error is cleared by `LoadErrors`, with or without `exclude`.
        cases = ((name, each.code) for name, each in doubts if each.code != "load-error")
        sound = (each for each in cases if each not in held)
        self._parts.load_errors.sightings.note_sound(sound, self._feed.source)
        return held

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
        self.last_failure = notes.failures[-1].found if notes.failures else self.last_failure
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
        noted = end_of_stream(error)
        file, fix = noted or (stream_behind(error), _FIX)
        reading = printable(f" It was reading {file}.") if file else ""
        finding = Finding(
            "load-error",
            f"the loader cannot go on: {describe_error(error, 2000)}.{reading}",
            "raised",
            wording={"logged": "Let the error through."},
            fix=fix,
        )
        info = self._tracker.upcoming(self._feed.expects_training())
        # The error itself goes on, since loops catch it by its type.
        for incident in self._reporter.record([info], self._policy.decide([finding])):
            if incident.action == "raised" and not (noted and hasattr(error, "__notes__")):
                add_note(error, f"trainguard:{reading} {fix}")
