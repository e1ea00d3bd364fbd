"""The stand-in for a DataLoader."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from .. import compat, tree
from ..incidents.record import Finding, GuardError, Ruling
from ..incidents.text import describe_error, some
from ..incidents.ticket import Ticket
from .checkpoint import NOTHING, BatchCheckpoint
from .fetch import Fetched, Fetcher, Notes, SampledStream, WorkerInit, unchanged
from .history import History


class GuardedLoader:
    """Yields checked batches. Every attribute is that of the user's loader."""

    _feed: _Feed

    def __init__(self, loader: Any, batches: BatchCheckpoint, training: Callable[[], bool]) -> None:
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
        loader._feed.keeps_count = True
    return loader


class _Feed:
    def __init__(self, loader: Any, batches: BatchCheckpoint, training: Callable[[], bool]) -> None:
        self.loader: Any = loader
        self.keeps_count = False
        self._batches = batches
        self._reporter = batches.reporter
        self._training = training
        self._history = History()
        self._inner: Any = None
        self._spare: tuple[Any, Ticket] | None = None

    def start(self) -> Iterator[Any]:
        if not self._reporter.active:
            return iter(self.loader)  # type: ignore[no-any-return]
        self._batches.handover.forget_waiting()
        self._inner = _with_fetcher(self.loader, self._inner)
        # Not inside the generator: `iter` starts the workers and draws their seed.
        return self._hand_out(iter(self._inner))

    def _hand_out(self, source: Iterator[Any]) -> Iterator[Any]:
        # Every rank must run as many steps as its peers, and cannot ask them: a collective would
        # hang where only some ranks iterate. So a lost batch is replaced, never left out.
        owed: list[Ticket] = []
        while (checked := self._next(source)) is not None:
            batch, ticket = checked
            many_ranks = compat.world_size() > 1
            if ticket.account.training and (many_ranks or self.keeps_count):
                if batch is NOTHING:
                    owed.append(ticket)
                else:
                    # A forward pass may change its batch in place.
                    self._spare = (tree.clone if many_ranks else tree.copy)(batch), ticket
                    self._batches.spare = self._spare[0]
                while owed and self._spare is not None:
                    spare, original = self._spare
                    repeat = original.again(owed.pop(0).account)
                    repeat.void = not many_ranks
                    yield self._give(tree.clone(spare), repeat)
            if batch is not NOTHING:
                yield self._give(batch, ticket)
            del batch, checked
        if owed and compat.world_size() > 1:
            found = "this rank has no good batch to train on, and the others would wait for it."
            fix = "Fix the data that the earlier incidents name."
            self._reporter.report(
                owed[-1], [Ruling(Finding("budget", found, "raised", fix=fix), "raised")]
            )

    def _give(self, batch: Any, ticket: Ticket) -> Any:
        self._batches.handover.give(batch, ticket)
        self._reporter.begin(ticket)
        return batch

    def _next(self, source: Iterator[Any]) -> tuple[Any, Ticket] | None:
        batches, reporter = self._batches, self._reporter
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
