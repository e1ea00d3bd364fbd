"""The stand-in for a DataLoader."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from .. import compat, tree
from ..incidents.record import Finding, GuardError, Ruling
from ..incidents.text import describe_error, some
from ..incidents.ticket import Ticket
from .fetch import Fetched, Fetcher, Notes, SampledStream, WorkerInit, unchanged
from .guard import NOTHING, BatchGuard
from .history import History


class GuardedLoader:
    """Yields checked batches. Every attribute is that of the user's loader."""

    _feed: _Feed

    def __init__(self, loader: Any, batches: BatchGuard, training: Callable[[], bool]) -> None:
        if isinstance(loader, GuardedLoader) and loader._feed.batches is batches:
            loader = loader._feed.loader
        vars(self)["_feed"] = _Feed(loader, batches, training)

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


def keep_count(loader: Any) -> Any:
    """For trainers that plan by `len(loader)`: a lost training batch still takes its turn."""
    if isinstance(loader, GuardedLoader):
        # lhotse's loaders have no length, and so nobody can plan by it.
        with suppress(TypeError, NotImplementedError):
            loader._feed.keeps_count = len(loader) > 0
    return loader


class _Epoch(Iterator[Any]):
    """Not a generator, which would end the epoch in silence for a user who catches an error."""

    def __init__(self, advance: Callable[[], Any]) -> None:
        self._advance = advance

    def __next__(self) -> Any:
        return self._advance()


class _Feed:
    def __init__(self, loader: Any, batches: BatchGuard, training: Callable[[], bool]) -> None:
        self.loader: Any = loader
        self.keeps_count = False
        self.batches = batches
        self._reporter = batches.reporter
        self._training = training
        self._history = History()
        self._inner: Any = None
        self._spare: tuple[Any, Ticket] | None = None

    def start(self) -> Iterator[Any]:
        if not self._reporter.active:
            return iter(self.loader)  # type: ignore[no-any-return]
        self.batches.handover.forget_waiting()
        self._inner = _with_fetcher(self.loader, self._inner)
        return _Epoch(partial(self._advance, iter(self._inner), [], deque()))

    def _advance(
        self, source: Iterator[Any], owed: list[Ticket], ready: deque[tuple[Any, Ticket]]
    ) -> Any:
        # Every rank must run as many steps as its peers, and cannot ask them: a collective would
        # hang where only some ranks iterate. So a lost batch is replaced, never left out.
        many_ranks = compat.world_size() > 1
        replaces = self._reporter.settings.repairs and (many_ranks or self.keeps_count)
        while not ready:
            checked = self._next(source)
            if checked is None:
                if owed and many_ranks:
                    self._give_up(owed[-1])
                raise StopIteration
            batch, ticket = checked
            if replaces and ticket.account.training:
                if batch is NOTHING:
                    owed.append(ticket)
                else:
                    self._spare = self._copy(batch, many_ranks), ticket
                    self.batches.spare = self._spare[0]
                while owed and self._spare is not None:
                    repeat = self._spare[1].again(owed.pop(0).account)
                    repeat.void = not many_ranks
                    ready.append((self._copy(self._spare[0], many_ranks), repeat))
            if batch is not NOTHING:
                ready.append(checked)
        batch, ticket = ready.popleft()
        self.batches.handover.give(batch, ticket)
        self._reporter.begin(ticket)
        return batch

    def _copy(self, batch: Any, trains_again: bool) -> Any:
        with self._reporter.log.survives("keep a copy of a batch"):
            # A forward pass may change its batch in place.
            return tree.clone(batch) if trains_again else tree.copy(batch)
        return batch

    def _give_up(self, ticket: Ticket) -> None:
        found = "this rank has no good batch to train on, and the others would wait for it."
        fix = "Fix the data that the earlier incidents name."
        self._reporter.report(
            ticket, [Ruling(Finding("budget", found, "raised", fix=fix), "raised")]
        )

    def _next(self, source: Iterator[Any]) -> tuple[Any, Ticket] | None:
        batches, reporter = self.batches, self._reporter
        try:
            item = next(source)
        except StopIteration:
            return None
        except Exception as error:
            self._stop(error)
            raise
        batch, notes = item if isinstance(item, Fetched) else (item, Notes())
        readable = not notes.nothing_left and batches.may_read(batch)
        view = batches.read(batch, self._history, notes.provenance) if readable else None
        size = sum(failure.lost for failure in notes.failures)
        if not notes.nothing_left:
            size += 1 if view is None else view.size()
        ticket = reporter.open(size, self._training())
        ticket.from_loader = True
        if notes.failures and not self._report_failures(notes, ticket):
            batch = NOTHING
        elif readable:
            batch = batches.inspect(batch, view, ticket, self._history)
        reporter.enforce_budget(ticket)
        return batch, ticket

    def _report_failures(self, notes: Notes, ticket: Ticket) -> bool:
        """Returns whether anything of the batch is left."""
        settings = self._reporter.settings
        findings = []
        for code in dict.fromkeys(failure.code for failure in notes.failures):
            failures = [failure for failure in notes.failures if failure.code == code]
            origins = tuple(failure.origin for failure in failures if failure.origin)
            lost = sum(failure.lost for failure in failures)
            findings.append(
                Finding(
                    code,
                    some((failure.found for failure in failures), 3, "; ") + ".",
                    "skipped" if notes.nothing_left else "dropped" if lost else "repaired",
                    ""
                    if notes.nothing_left
                    else "Loaded the rest."
                    if lost
                    else "Loaded it again.",
                    origins=origins,
                    culprits=origins,
                    lost=lost,
                )
            )
        rulings = settings.rule(findings)
        if not all(settings.intervenes(finding.code) for finding in findings):
            self._reporter.record(ticket, [Ruling(finding, "logged") for finding, _ in rulings])
            compat.reraise(notes.error)
        self._reporter.report(ticket, rulings)
        return all(action != "skipped" for _, action in rulings)

    def _stop(self, error: Exception) -> None:
        """An error that no item is to blame for. Going on would silently cut the epoch short."""
        finding = Finding(
            "load-error",
            f"the loader cannot go on: {describe_error(error, 2000)}.",
            "raised",
            fix="Look for a worker that died or ran out of memory, or an error in the sampler or "
            "an iterable dataset. Then resume from a checkpoint.",
        )
        ticket = Ticket(self._reporter.upcoming(self._training()), "")
        for incident in self._reporter.record(ticket, self._reporter.settings.rule([finding])):
            if incident.action == "raised":
                raise GuardError(incident.message, incident) from error


def _with_fetcher(loader: Any, previous: Any) -> Any:
    """A copy of the loader whose workers survive a broken item, where that can be had."""
    if not compat.is_plain_loader(loader):
        return loader
    dataset, collate = loader.dataset, loader.collate_fn
    batched = loader.batch_sampler is not None
    wrapped = {"collate_fn": unchanged, "worker_init_fn": WorkerInit(loader.worker_init_fn)}
    if not isinstance(dataset, IterableDataset):
        return compat.altered_loader(
            loader,
            previous,
            dataset=Fetcher(dataset, collate, batched),
            sampler=loader.batch_sampler if batched else loader.sampler,
            batch_sampler=None,
            **wrapped,
        )
    if batched:
        return compat.altered_loader(
            loader, previous, collate_fn=Fetcher(None, collate, batched).__getitem__
        )
    if tree.is_lhotse(dataset) and type(dataset).__name__ == "IterableDatasetWrapper":
        stream = SampledStream(dataset, collate)
        return compat.altered_loader(loader, previous, dataset=stream, **wrapped)
    return loader
