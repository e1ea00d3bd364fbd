"""The stand-in for a DataLoader."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .. import compat, tree
from ..incidents.findings import Action, Finding
from ..incidents.record import GuardError
from ..incidents.reporter import Reporter
from ..incidents.text import describe_error
from ..tracker import BatchInfo, Source
from .cuts.manifests import Manifests
from .expected import ExpectedShape
from .fetch import Fetched, FetchOptions, Notes, with_fetcher
from .guard import FILLED, NOTHING, BatchGuard, Checked, Options, with_utterances
from .load_errors import LoadErrors
from .repair import Plan
from .replacement import LastGoodBatch
from .select import select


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


class _Loaded(NamedTuple):
    info: BatchInfo
    checked: Checked
    # How many rows the user's loader meant it to have, if that is known.
    rows: int | None = None
    # What the user's loader gave, if the checks left nothing of it.
    original: Any = NOTHING


class _Feed:
    """What one guarded loader keeps from epoch to epoch."""

    def __init__(self, loader: Any, parts: LoaderParts, training: bool | None) -> None:
        self.loader: Any = loader
        self.parts = parts
        self.source = Source(training, Manifests(loader).look_up)
        self.expected = ExpectedShape()
        self.last_good = LastGoodBatch(parts.reporter.log)
        self.keeps_count = False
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
        self._inner = with_fetcher(self.loader, self._inner, options)
        batches = iter(self._inner)
        if isinstance(continues, _Epoch) and continues.batches is batches:
            return continues
        self.parts.load_errors.read_journals()
        reporter.tracker.handouts.start_epoch(self.source)
        return _Epoch(self, batches)


class _Epoch(Iterator[Any]):
    """A generator would end the epoch in silence for a user who catches an error."""

    def __init__(self, feed: _Feed, batches: Iterator[Any]) -> None:
        self.batches = batches
        self._feed, self._parts = feed, feed.parts
        self._reporter = feed.parts.reporter
        self._policy, self._tracker = self._reporter.policy, self._reporter.tracker
        self._ready: deque[_Loaded] = deque()
        # The lost batches that wait for a good one to take their place.
        self._owed: list[_Loaded] = []
        self._good_rows: int | None = None
        # How many batches in a row failed to load at all, and the ids quarantined for them.
        self._failed = 0
        self._blamed: list[str] = []

    def __next__(self) -> Any:
        if not self._policy.active and not self._ready:
            return self._unguarded()
        while not self._ready:
            loaded = self._load()
            if loaded is not None:
                self._queue(loaded)
            elif self._owed and compat.world_size() > 1:
                self._without_good_batch()
            else:
                self._tracker.handouts.end_epoch(self._feed.source)
                raise StopIteration
        info, (batch, utterances), *_ = self._ready.popleft()
        self._tracker.hand_out(info, batch, utterances)
        self._reporter.note_in_flight(info.step, utterances)
        return batch

    def _unguarded(self) -> Any:
        item = next(self.batches)
        if isinstance(item, Fetched) and item.notes.failures:
            compat.reraise(item.notes.error)
        return item.batch if isinstance(item, Fetched) else item

    def _options(self, training: bool) -> Options:
        # Every rank must run as many batches as its peers, and cannot ask them, since a collective
        # would hang where only some ranks iterate. So there a lost batch is replaced.
        if compat.world_size() > 1:
            replacement = "A good batch is repeated in its place, so that no rank waits."
            return Options(gathers=not training, replacement=replacement)
        if training and self._feed.keeps_count:
            return Options(replacement="A good batch takes its turn, and trains nothing.")
        return Options()

    def _queue(self, loaded: _Loaded) -> None:
        """A lost batch is left out, or replaced by a repeat of a good one or by a dummy."""
        lost, last_good = loaded.checked.batch is NOTHING, self._feed.last_good
        options = self._options(loaded.info.training)
        if options.replacement and self._policy.repairs:
            dummy = compat.world_size() == 1
            if lost:
                self._owed.append(loaded)
            elif dummy:
                last_good.keep(
                    loaded.checked._replace(batch=tree.copy(loaded.checked.batch)), False
                )
            else:
                last_good.keep(loaded.checked, copy=True)
                self._good_rows = loaded.rows
            while self._owed and last_good:
                owed, checked = self._owed.pop(0), last_good.take()
                if options.gathers:
                    checked = self._with_rows(checked, self._good_rows, owed.rows)
                self._ready.append(_Loaded(self._tracker.replace(owed.info, dummy), checked))
            if options.gathers and len(self._owed) > self._policy.limits.max_lost_batches:
                self._without_good_batch()
        if not lost:
            self._ready.append(loaded)

    def _without_good_batch(self) -> None:
        owed, self._owed = self._owed, []
        runs = all(not each.info.training and each.original is not NOTHING for each in owed)
        finding = Finding(
            "budget",
            "this rank has no good batch to repeat, and the others would wait for it.",
            "raised",
            action="logged" if runs else "raised",
            wording={"logged": "Ran the skipped batches after all, as they are."},
            fix="Fix the data that the earlier incidents name.",
        )
        self._reporter.report([owed[-1].info], [finding])
        self._ready.extend(_Loaded(each.info, Checked(each.original, ())) for each in owed)

    def _with_rows(self, checked: Checked, has: int | None, wanted: int | None) -> Checked:
        """The batch cut to `wanted` rows, or filled up to them with copies of its last."""
        has = len(checked.utterances) or has
        if not has or not wanted or has == wanted:
            return checked
        picks = [min(row, has - 1) for row in range(wanted)]
        batches, expected = self._parts.batches, self._feed.expected
        with self._reporter.log.survives("fill a batch up"):
            view = batches.read(checked.batch, expected) if checked.utterances else None
            if view is None:
                return Checked(select(checked.batch, picks, has), ())
            view = with_utterances(view, checked.utterances)
            return batches.rebuilt(checked.batch, view, Plan(picks), expected)
        return checked

    def _load(self) -> _Loaded | None:
        """The next batch of the user's loader, counted and checked. `None` ends the epoch."""
        feed, batches, tracker = self._feed, self._parts.batches, self._tracker
        try:
            item = next(self.batches)
        except StopIteration:
            return None
        except Exception as error:
            self._stop(error)
            raise
        batch, notes = item if isinstance(item, Fetched) else (item, Notes())
        if notes.trouble is not None:
            self._reporter.log.trouble("name the cuts of a batch", notes.trouble)
        readable = not notes.nothing_left and batches.may_read(batch)
        view = batches.read(batch, feed.expected, notes.provenance) if readable else None
        failed = sum(failure.lost for failure in notes.failures)
        size = failed + (0 if notes.nothing_left else 1 if view is None else view.size())
        info = tracker.load(size, feed.source, self._parts.model_in_training())
        options = self._options(info.training)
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
            checked = self._with_rows(checked, rows and rows - failed, rows)
        self._reporter.enforce_budget(info)
        return _Loaded(info, checked, rows, batch)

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
