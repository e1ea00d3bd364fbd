"""One pass through a guarded loader: names, counts and checks each batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from .. import compat
from ..failures import is_device_error
from ..incidents.device_errors import note_device_error
from ..incidents.findings import Action, Finding, Utterance
from ..incidents.record import GuardError
from ..incidents.text import describe_error
from ..progress import LOADING
from ..tracker import BatchInfo, Source
from ..tree import is_cut
from .feed import Feed
from .fetch import Fetched, Notes
from .guard import FILLED, NOTHING, Checked, Options, with_utterances
from .items.matching import named_rows, without_layout
from .repair import Plan
from .replacement import BatchQueue, Loaded
from .view import BatchView

_NO_NOTES = Notes()


class Epoch(Iterator[Any]):
    """A generator would end the epoch in silence for a user who catches an error."""

    def __init__(self, feed: Feed, batches: Iterator[Any], source: Source) -> None:
        self.batches = batches
        self._feed, self._parts, self._source = feed, feed.parts, source
        self._reporter = feed.parts.reporter
        self._policy, self._tracker = self._reporter.policy, self._reporter.tracker
        self._queue = BatchQueue(
            self._reporter,
            feed.parts.batches,
            feed.expected,
            feed.last_good,
            feed.keeps_count(),
            bool(feed.exclusion.ids),
        )
        self._handed_out = 0
        # How many batches in a row failed to load at all, and the ids quarantined for them.
        self._failed = 0
        self._blamed: list[str] = []

    def __next__(self) -> Any:
        queue, before_loading = self._queue, self._feed.options.before_loading
        if not self._policy.active and not queue.ready:
            return self._unguarded()
        position = self._tracker.position
        while not queue.ready:
            if before_loading is not None:
                before_loading(self._handed_out + queue.waiting)
            loaded = self.load()
            if loaded is not None:
                queue.add(loaded)
            elif not queue.give_up_waiting():
                self._tracker.end_pass(self._source, position if before_loading else None)
                raise StopIteration
        if before_loading is not None:
            before_loading(self._handed_out)
        self._handed_out += 1
        return self.hand_out(queue.ready.popleft())

    def hand_out(self, loaded: Loaded) -> Any:
        info, (batch, utterances), *_ = loaded
        with self._reporter.log.survives("note which batch is in flight"):
            self._tracker.hand_out(info, batch, utterances)
        self._reporter.note_in_flight(info, utterances)
        return batch

    def load(self) -> Loaded | None:
        """The next batch of the user's loader, counted and checked. `None` ends the epoch."""
        try:
            fetched = self._fetch()
            return None if fetched is None else self._admit(*fetched)
        except Exception as error:
            note_device_error(self._reporter, error, "when the next batch was loaded")
            raise

    def _unguarded(self) -> Any:
        while True:
            item = next(self.batches)
            self._feed.rewiring.requests.note_answer()
            if not isinstance(item, Fetched):
                return item
            if item.notes.failures:
                compat.reraise(item.notes.error)
            if not item.notes.nothing_left:
                return item.batch

    def _fetch(self) -> Fetched | None:
        requests = self._feed.rewiring.requests
        outer = self._reporter.enter_phase(LOADING, requests.awaited)
        try:
            item = next(self.batches)
        except StopIteration:
            return None
        except Exception as error:
            if not is_device_error(error):
                self._stop(error)
            raise
        finally:
            requests.note_answer()
            self._reporter.progress.leave(outer)
        return item if isinstance(item, Fetched) else Fetched(item, _NO_NOTES)

    def _read(self, batch: Any, notes: Notes) -> tuple[Any, BatchView | None, Notes]:
        """The batch without what the user has excluded, and with its rows named."""
        view = self._parts.batches.read(batch, self._feed.expected, notes.provenance)
        if view is not None and not view.malformed:
            with self._reporter.log.survives("name the utterances of a batch"):
                view = self._with_names(view, notes)
                if self._feed.exclusion.ids:
                    return self._without_excluded(batch, view, notes)
        return batch, view, notes

    def _admit(self, batch: Any, notes: Notes) -> Loaded:
        feed, batches, tracker = self._feed, self._parts.batches, self._tracker
        if notes.trouble is not None:
            self._reporter.log.trouble("name the utterances of a batch", notes.trouble)
        readable = not notes.nothing_left and batches.may_read(batch)
        batch, view, notes = self._read(batch, notes) if readable else (batch, None, notes)
        if notes.nothing_left and not notes.failures:
            info = tracker.load(None, self._source, self._parts.model_in_training())
            return Loaded(info, Checked(NOTHING, ()), notes.excluded)
        held = view.utterances if view else _without_layout(notes)
        failed = sum(failure.lost for failure in notes.failures)
        size, rows = failed + _size(view, notes), failed + _rows(view) if view else notes.count
        info = tracker.load(size, self._source, self._parts.model_in_training())
        options = self._queue.options(info.training)

        checked, held = Checked(batch, ()), tracker.identify(info, held)
        if not self._survives_loading(notes, info, options):
            checked, batch = Checked(NOTHING, ()), NOTHING
        elif view is not None:
            checked = batches.check(
                batch, with_utterances(view, held), info, feed.expected, options
            )
        elif readable:
            options = options._replace(with_nan=partial(feed.items_with_nan, notes.items))
            checked = Checked(batches.check(batch, None, info, feed.expected, options).batch, held)
        wanted = rows and rows + notes.excluded
        if (failed or notes.excluded) and options.gathers and checked.batch is not NOTHING:
            checked = self._queue.with_rows(checked, rows and rows - failed, wanted)
        self._reporter.enforce_budget(info)
        return Loaded(info, checked, wanted, batch)

    def _with_names(self, view: BatchView, notes: Notes) -> BatchView:
        """A batch's own ids come first, and then the names of the items that went into it."""
        first = view.utterances[0] if view.utterances else None
        if first is None or (first.id and not first.listed_as):
            return view
        if notes.items and view.one_to_one:
            return with_utterances(
                view, named_rows(view, notes.items, list(notes.by_values), self._feed.row_order)
            )
        suffix = self._feed.names.suffix if first.listed_as else ""
        if not suffix:
            return view
        return with_utterances(view, [u._replace(id=u.id + suffix) for u in view.utterances])

    def _without_excluded(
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
        batch, utterances = batches.rebuilt(batch, view, Plan(keep), feed.expected)
        smaller = batches.read(batch, feed.expected)
        return batch, smaller and with_utterances(smaller, utterances), notes

    def _survives_loading(self, notes: Notes, info: BatchInfo, options: Options) -> bool:
        """Reports the items that failed to load, and returns whether any of the batch is left."""
        wording: dict[Action, str] = {
            "skipped": f"Skipped the batch. {options.replacement}".strip()
        }
        if options.gathers:
            wording["dropped"] = f"Loaded the rest. {FILLED}"
        load_errors = self._parts.load_errors
        incidents = load_errors.report(notes, info, wording)
        if not notes.nothing_left:
            self._failed, self._blamed = 0, []
            return all(incident.action != "skipped" for incident in incidents)
        self._failed += 1
        errors = (incident for incident in incidents if incident.code == "load-error")
        self._blamed += [name for each in errors for name in each.details.get("quarantine", ())]
        if self._failed >= self._policy.limits.max_lost_batches:
            # A cut that loaded from a cache or an open file may have hidden the outage so far.
            found = f"{self._failed} batches in a row failed to load, which is an outage."
            load_errors.clear(self._blamed, found, info)
            self._failed, self._blamed = 0, []
            if not info.training:
                # Evaluation has no budget, but this may be training that has never had a step.
                self._reporter.report(
                    [info], self._policy.decide([Finding("budget", found, "raised")])
                )
        return False

    def _stop(self, error: Exception) -> None:
        """For an error that no item is to blame for. Going on would cut the epoch short."""
        finding = Finding(
            "load-error",
            f"the loader cannot go on: {describe_error(error, 2000)}.",
            "raised",
            wording={"logged": "Let the error through."},
            fix="Look for a worker that died or ran out of memory, or an error in the sampler or "
            "an iterable dataset. Then resume from a checkpoint.",
        )
        info = self._tracker.upcoming(self._feed.expects_training())
        for incident in self._reporter.record([info], self._policy.decide([finding])):
            if incident.action == "raised":
                raise GuardError(incident.message, incident) from error


def _without_layout(notes: Notes) -> tuple[Utterance, ...]:
    if not notes.items or notes.nothing_left:
        return ()
    return tuple(without_layout(notes.items, list(notes.by_values), is_cut(notes.items[0].index)))


def _size(view: BatchView | None, notes: Notes) -> int:
    """How many utterances have loaded."""
    if notes.nothing_left:
        return 0
    return view.size() if view else len(notes.items) or 1


def _rows(view: BatchView) -> int:
    """The fields of a malformed batch disagree, and then its inputs decide."""
    return view.row_count if view.malformed and view.inputs.dim() > 1 else len(view.utterances)
