"""One pass through a guarded loader: counts and screens each batch, and hands it out."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice, repeat
from typing import Any

from ... import tree
from ...batch.utterances import NO_UTTERANCES
from ...explain.batch.collating import Collator
from ...explain.batch.mishaps import Mishaps
from ...explain.batch.origin import LoadedItems
from ...explain.batch.passes import sum_up_pass
from ...failures import is_device_error, is_from_signal
from ...incidents.device_errors import note_device_error
from ...layouts.view import BatchView
from ...progress import LOADING
from .. import training
from ..batch_info import Source
from ..loss import running
from .checked import NOTHING, Checked, Loaded
from .feed import Feed
from .notes import NO_NOTES, Fetched, Notes, Sealed
from .queue import BatchQueue
from .rewiring import next_unchecked


class Epoch(Iterator[Any]):
    """A generator would end the epoch in silence for a user who catches an error."""

    def __init__(self, feed: Feed, batches: Iterator[Any], source: Source) -> None:
        self.batches = batches
        self._feed, self._parts, self._source = feed, feed.parts, source
        self._reporter, self._models = feed.parts.reporter, feed.parts.models
        self._policy, self._tracker = self._reporter.policy, self._reporter.tracker
        self._queue = BatchQueue(feed, source)
        self._mishaps = Mishaps(feed)
        self._handed_out = self._loaded = 0
        self.has_ended = False
        unused = feed.options.unused_batches
        self._unused = islice(_unchecked(batches, feed), unused) if unused else None
        self._reporter.start_training()

    def __next__(self) -> Any:
        queue, before_loading = self._queue, self._feed.options.before_loading
        if running.threads:
            running.stop_if_in_trial()
        if not self._policy.active and not queue.ready:
            return next_unchecked(self.batches, self._feed.rewiring.requests)
        if self._unused is not None:
            if (batch := next(self._unused, NOTHING)) is not NOTHING:
                return batch
            self._unused = None
        position, has_left_out = self._tracker.position, False
        while not queue.ready:
            if before_loading is not None:
                before_loading(self._handed_out + queue.waiting)
            loaded = self.load()
            self._loaded += loaded is not None
            if loaded is not None and loaded.options.replacement:
                queue.add(loaded)
            elif loaded is not None:
                has_left_out = loaded.checked.batch is NOTHING
                queue.ready += () if has_left_out else (loaded,)
            elif not queue.give_up_waiting():
                if has_left_out and self._feed.options.on_last_left_out:
                    self._feed.options.on_last_left_out()
                self._tracker.end_pass(self._source, position if before_loading else None)
                if not self.has_ended:
                    self.has_ended = True
                    failures = self._mishaps.failed, self._mishaps.last_failure
                    sum_up_pass(self._feed, self._loaded, self._handed_out, *failures)
                raise StopIteration
        if before_loading is not None:
            before_loading(self._handed_out)
        self._handed_out += 1
        loaded = queue.ready.popleft()
        if queue.on_gaps is not None:
            queue.on_gaps(loaded.checked.gaps, loaded.rows)
        return self.hand_out(loaded)

    def __getattr__(self, name: str) -> Any:
        """Loops call `_shutdown_workers` on a loader's iterator, or ask it for its state."""
        return getattr(vars(self).get("batches"), name)

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def hand_out(self, loaded: Loaded) -> Any:
        info, (batch, utterances, _) = loaded.info, loaded.checked
        try:
            self._tracker.hand_out(info, batch, utterances)
        except Exception as error:
            self._reporter.log.trouble("note which batch is in flight", error)
        if self._policy.settings.run_dir is not None:
            self._reporter.note_in_flight(info, utterances)
        return batch

    def load(self) -> Loaded | None:
        """The next batch of the user's loader, counted and checked. `None` ends the epoch."""
        requests = self._feed.rewiring.requests
        thread = self._reporter.progress.thread
        outer, thread.activity = thread.activity, (LOADING, requests.awaited)
        try:
            try:
                item = next(self.batches)
            except StopIteration:
                return None
            except Exception as error:
                if not (is_device_error(error) or is_from_signal(error)):
                    self._mishaps.stop(error)
                raise
            finally:
                requests.note_answer()
                thread.activity = outer
            batch, notes = item if isinstance(item, Fetched) else (item, NO_NOTES)
            if not isinstance(notes, Sealed):
                return self._admit(batch, notes)
            # A cut that has failed to load is looked for among those that load.
            load_errors = self._parts.load_errors
            is_awaited = load_errors.failing and load_errors.may_clear(notes.loaded)
            if is_awaited or self._mishaps.failed or notes.layout != self._policy.settings.layout:
                return self._admit(batch, notes.notes.open())
            return self._admit_sealed(batch, notes)
        except Exception as error:
            note_device_error(self._reporter, error, "when the next batch was loaded")
            raise

    def _admit_sealed(self, batch: Any, sealed: Sealed) -> Loaded:
        view, plan = sealed.screening.view, self._feed.plan
        if view is not None:
            view.inputs = tree.get(batch, view.fields.inputs)
        elif not sealed.screening.regular:
            return self._admit(batch, sealed.notes.open())
        size = sealed.size if view else plan.fields.size(batch, sealed.size)
        info = self._tracker.open(size, *training.of_fetch(self._source, self._models()))
        options = self._queue.options(info.training)
        held = self._tracker.identify(info, sealed.utterances)
        if view is not None:
            view.utterances = held
            options = options._replace(origin=partial(LoadedItems, self._feed, sealed.notes))
            if plan.has_own_fields or plan.fields.to_come:
                self._tracker.note_collator(info, Collator(self._feed, sealed.notes))
        else:
            self._tracker.note_items(info, self._feed.items_of(sealed.notes))
        checked = self._parts.batches.check(
            batch, view, info, plan, options, sealed.screening, held
        )
        rows = len(held.columns.lengths) if view else sealed.count
        return self._queue.loaded(info, checked, batch, options, rows, NO_NOTES)

    def _admit(self, batch: Any, notes: Notes) -> Loaded:
        """For a batch that no worker has screened, or that did not load whole."""
        feed, batches = self._feed, self._parts.batches
        # What is left of a lost batch, for a rank that will have no other to run.
        spare = batch if feed.options.is_collective else NOTHING
        if notes.trouble is not None:
            self._reporter.log.trouble("name the utterances of a batch", notes.trouble)
        readable = not notes.nothing_left and batches.may_read(batch)
        view = batches.read(batch, feed.plan, notes.provenance) if readable else None
        if view is not None and not view.malformed:
            try:
                view.utterances = notes.named(view, feed.row_order, feed.names.suffix)
                if feed.options.exclude.ids:
                    batch, view, notes = self._mishaps.without_excluded(batch, view, notes)
            except Exception as error:
                self._reporter.log.trouble("name the utterances of a batch", error)
        elif readable and feed.options.exclude.quarantined:
            self._mishaps.release_items(batch, notes)
        if notes.held:
            self._parts.load_errors.sightings.note_held(notes.held, self._source)
        if notes.nothing_left and not notes.failures:
            info = self._tracker.open(None, *training.of_fetch(self._source, self._models()))
            options = self._queue.options(info.training)
            return self._queue.loaded(info, Checked(NOTHING), spare, options, 0, notes)
        failed = sum(failure.lost for failure in notes.failures) if notes.failures else 0
        size = view.size() if view else 0 if notes.nothing_left else notes.size(failed)
        size = size if view or failed else feed.plan.fields.size(batch, size)
        info = self._tracker.open(failed + size, *training.of_fetch(self._source, self._models()))
        options = self._queue.options(info.training)._replace(
            origin=partial(LoadedItems, feed, notes)
        )
        held = view.utterances if view else NO_UTTERANCES
        if view is None:
            with self._reporter.log.survives("name the utterances of a batch"):
                held = notes.without_layout(batch, feed.row_order)
        held = self._tracker.identify(info, held)
        rows = _rows(view) if view else notes.count and notes.count - failed

        checked = Checked(batch)
        is_quiet = notes.is_uneventful and not (
            self._parts.load_errors.failing or self._mishaps.failed
        )
        if not is_quiet and not self._mishaps.survives_loading(notes, info, options):
            checked, batch = Checked(NOTHING), NOTHING
        elif view is not None:
            view.utterances = held
            if feed.plan.has_own_fields or feed.plan.fields.to_come:
                self._tracker.note_collator(info, Collator(feed, notes))
            checked = batches.check(batch, view, info, feed.plan, options)
        elif readable:
            self._tracker.note_items(info, feed.items_of(notes))
            checked = batches.check(batch, None, info, feed.plan, options, held=held)
        return self._queue.loaded(info, checked, batch, options, rows, notes)


def _unchecked(batches: Iterator[Any], feed: Feed) -> Iterator[Any]:
    """For those that a resuming trainer only passes over. The next stands in for a lost one."""
    owed = 0
    for item in map(next, repeat(batches)):
        feed.rewiring.requests.note_answer()
        batch, notes = item if isinstance(item, Fetched) else (item, NO_NOTES)
        owed += 1
        if isinstance(notes, Sealed) or not notes.nothing_left:
            yield from repeat(batch, owed)
            owed = 0


def _rows(view: BatchView) -> int:
    """The fields of a malformed batch disagree, and then its inputs decide."""
    is_unsure = view.malformed and view.inputs.dim() > 1
    return view.row_count if is_unsure else len(view.utterances.columns.lengths)
