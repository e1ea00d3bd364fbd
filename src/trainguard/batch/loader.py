"""The stand-in for a DataLoader."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .. import compat
from ..failures import is_device_error
from ..incidents.device_errors import note_device_error
from ..incidents.findings import Action, Finding
from ..incidents.record import GuardError
from ..incidents.reporter import Reporter
from ..incidents.text import describe_error
from ..progress import LOADING
from ..tracker import BatchInfo, Source
from .cuts.manifests import Manifests
from .expected import ExpectedShape
from .fetch import Fetched, FetchOptions, Notes, Requests, with_fetcher
from .guard import FILLED, NOTHING, BatchGuard, Checked, Options, with_utterances
from .load_errors import LoadErrors
from .replacement import BatchQueue, LastGoodBatch, Loaded


class LoaderParts(NamedTuple):
    """What all the loaders of one guard share."""

    reporter: Reporter
    batches: BatchGuard
    load_errors: LoadErrors
    model_in_training: Callable[[], bool]


class GuardedLoader:
    """Yields checked batches. Every attribute is that of the user's loader."""

    _feed: _Feed

    def __init__(self, loader: Any, parts: LoaderParts, training: bool | None) -> None:
        vars(self)["_feed"] = _Feed(loader, parts, training)

    def __iter__(self) -> Iterator[Any]:
        return self._feed.start()

    def __len__(self) -> int:
        return len(self._feed.loader)

    def __getattr__(self, name: str) -> Any:
        if name == "_feed":
            raise AttributeError(name)
        return getattr(self._feed.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._feed.loader, name, value)


class GuardedIterator(GuardedLoader):
    """For a loader that is its own iterator, such as a generator or `iter(loader)`."""

    def __iter__(self) -> Iterator[Any]:
        # Some loaders, such as DALI's, start their next epoch here.
        vars(self)["_epoch"] = self._feed.start(continues=vars(self).get("_epoch"))
        return self

    def __next__(self) -> Any:
        if "_epoch" not in vars(self):
            iter(self)
        return next(vars(self)["_epoch"])


def guard_loader(loader: Any, parts: LoaderParts, training: bool | None) -> GuardedLoader:
    if isinstance(loader, GuardedLoader) and loader._feed.parts is parts:
        loader = loader._feed.loader
    kind = GuardedIterator if isinstance(loader, Iterator) else GuardedLoader
    return kind(loader, parts, training)


def keep_count(loader: Any) -> Any:
    """For trainers that plan by `len(loader)`: a lost training batch still takes its turn."""
    if isinstance(loader, GuardedLoader):
        loader._feed.keep_count()
    return loader


class _Feed:
    """What one guarded loader keeps from epoch to epoch."""

    def __init__(self, loader: Any, parts: LoaderParts, training: bool | None) -> None:
        self.loader: Any = loader
        self.parts = parts
        self.source = Source(training, Manifests(loader).look_up)
        self.expected = ExpectedShape()
        self.last_good = LastGoodBatch(parts.reporter.log)
        self.keeps_count = False
        self.requests = Requests()
        self._inner: Any = None

    def keep_count(self) -> None:
        # lhotse's loaders have no length, and so nobody can plan by it.
        with suppress(TypeError, NotImplementedError):
            self.keeps_count = len(self.loader) > 0

    def start(self, continues: Iterator[Any] | None = None) -> Iterator[Any]:
        reporter = self.parts.reporter
        if not reporter.policy.active:
            return iter(self.loader)  # type: ignore[no-any-return]
        raises = not reporter.policy.intervenes("load-error")
        options = FetchOptions(reporter.policy.limits.max_abs, raises)
        self._inner = with_fetcher(self.loader, self._inner, options, self.requests)
        batches = iter(self._inner)
        if isinstance(continues, _Epoch) and continues.batches is batches:
            return continues
        self.parts.load_errors.read_journals()
        reporter.tracker.start_pass(self.source)
        return _Epoch(self, batches)


class _Epoch(Iterator[Any]):
    """A generator would end the epoch in silence for a user who catches an error."""

    def __init__(self, feed: _Feed, batches: Iterator[Any]) -> None:
        self.batches = batches
        self._feed, self._parts = feed, feed.parts
        self._reporter = feed.parts.reporter
        self._policy, self._tracker = self._reporter.policy, self._reporter.tracker
        self._queue = BatchQueue(
            self._reporter, feed.parts.batches, feed.expected, feed.last_good, feed.keeps_count
        )
        # How many batches in a row failed to load at all, and the ids quarantined for them.
        self._failed = 0
        self._blamed: list[str] = []

    def __next__(self) -> Any:
        queue = self._queue
        if not self._policy.active and not queue.ready:
            return self._unguarded()
        while not queue.ready:
            try:
                loaded = self._load()
            except Exception as error:
                note_device_error(self._reporter, error, "when the next batch was loaded")
                raise
            if loaded is not None:
                queue.add(loaded)
            elif not queue.give_up_waiting():
                self._tracker.handouts.end_epoch(self._feed.source)
                raise StopIteration
        info, (batch, utterances), *_ = queue.ready.popleft()
        with self._reporter.log.survives("note which batch is in flight"):
            self._tracker.hand_out(info, batch, utterances)
        self._reporter.note_in_flight(info.step, utterances)
        return batch

    def _unguarded(self) -> Any:
        item = next(self.batches)
        self._feed.requests.note_answer()
        if isinstance(item, Fetched) and item.notes.failures:
            compat.reraise(item.notes.error)
        return item.batch if isinstance(item, Fetched) else item

    def _load(self) -> Loaded | None:
        """The next batch of the user's loader, counted and checked. `None` ends the epoch."""
        feed, batches, tracker = self._feed, self._parts.batches, self._tracker
        outer = self._reporter.enter_phase(LOADING, feed.requests.awaited)
        try:
            item = next(self.batches)
        except StopIteration:
            return None
        except Exception as error:
            if not is_device_error(error):
                self._stop(error)
            raise
        finally:
            feed.requests.note_answer()
            self._reporter.progress.leave(outer)
        batch, notes = item if isinstance(item, Fetched) else (item, Notes())
        if notes.trouble is not None:
            self._reporter.log.trouble("name the cuts of a batch", notes.trouble)
        readable = not notes.nothing_left and batches.may_read(batch)
        view = batches.read(batch, feed.expected, notes.provenance) if readable else None
        failed = sum(failure.lost for failure in notes.failures)
        size = failed + (0 if notes.nothing_left else 1 if view is None else view.size())
        info = tracker.load(size, feed.source, self._parts.model_in_training())
        options = self._queue.options(info.training)
        rows = notes.items if view is None else failed + len(view.utterances)
        if view is not None and view.malformed:
            rows = failed + (view.row_count if view.inputs.dim() > 1 else len(view.utterances))

        checked = Checked(batch, ())
        if not self._survives_loading(notes, info, options):
            checked, batch = Checked(NOTHING, ()), NOTHING
        elif readable:
            view = view and with_utterances(view, tracker.identify(info, view.utterances))
            checked = batches.check(batch, view, info, feed.expected, options)
        if failed and options.gathers and checked.batch is not NOTHING:
            checked = self._queue.with_rows(checked, rows and rows - failed, rows)
        self._reporter.enforce_budget(info)
        return Loaded(info, checked, rows, batch)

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
        training = self._tracker.expects_training(
            self._feed.source, self._parts.model_in_training()
        )
        info = self._tracker.upcoming(training)
        for incident in self._reporter.record([info], self._policy.decide([finding])):
            if incident.action == "raised":
                raise GuardError(incident.message, incident) from error
