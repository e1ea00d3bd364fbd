"""Runs where the dataset runs, in a worker or not: loads a batch without its broken items."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import Dataset, IterableDataset

from .. import compat, tree
from ..failures import is_fatal
from ..incidents.record import Origin
from ..incidents.text import describe_error, some
from .cuts import Provenance, files_of, match_texts, origin_of, trace_supervisions
from .recognise import is_lhotse_batch


class Failure(NamedTuple):
    # `None` if the items fail together and none can be blamed.
    origin: Origin | None
    found: str
    code: str = "load-error"
    lost: int = 1


@dataclass
class Notes:
    provenance: Provenance | None = None
    # The first error, for the modes that raise it.
    error: Any = None
    failures: list[Failure] = field(default_factory=list)
    nothing_left: bool = False


class Fetched(NamedTuple):
    """A named tuple, so that the loader pins the memory of `batch`."""

    batch: Any
    notes: Notes


class Fetcher(Dataset[Fetched]):
    """Stands in for a dataset and its collate function. An index is a whole batch."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool) -> None:
        self.dataset = dataset
        self._collate = collate
        self._batched = batched

    def __getitem__(self, index: Any) -> Fetched:
        try:
            return self._load(index)
        except Exception as error:
            if is_fatal(error):
                raise
            notes = Notes(error=compat.portable_error(error))
            first = describe_error(error)
        return self._salvage(index, notes, first)

    def _load(self, index: Any) -> Fetched:
        dataset = self.dataset
        if _is_cut_set(index) and not self._batched:
            return self._load_cuts(index)
        if dataset is None:
            items = index
        elif not self._batched:
            items = dataset[index]
        elif getattr(dataset, "__getitems__", None):
            items = dataset.__getitems__(index)
        else:
            items = [dataset[each] for each in index]
        return Fetched(self._collate(items), Notes())

    def _load_cuts(self, cuts: Any) -> Fetched:
        dataset = self.dataset
        # By name, because many recipes carry their own copy of the class.
        borrow = getattr(dataset, "return_cuts", None) is False and any(
            kind.__name__ == "K2SpeechRecognitionDataset" for kind in type(dataset).__mro__
        )
        if borrow:
            dataset.return_cuts = True
        try:
            batch = dataset[cuts]
        finally:
            if borrow:
                dataset.return_cuts = False
        supervisions = batch.get("supervisions") if isinstance(batch, dict) else None
        own = None
        if isinstance(supervisions, dict):
            own = supervisions.pop("cut", None) if borrow else supervisions.get("cut")
        notes = Notes()
        if supervisions is not None and is_lhotse_batch(batch):
            if own is not None and "sequence_idx" in supervisions:
                rows = [int(row) for row in supervisions["sequence_idx"].tolist()]
                notes.provenance = trace_supervisions(own, rows, cuts)
            else:
                notes.provenance = match_texts(supervisions["text"], cuts)
        return Fetched(self._collate(batch), notes)

    def _salvage(self, index: Any, notes: Notes, first: str) -> Fetched:
        divisible = self._batched or _is_cut_set(index) or isinstance(index, list)
        items = list(index) if divisible else [index]

        def attempt(picks: Sequence[int]) -> Fetched | str:
            chosen = [items[pick] for pick in picks]
            try:
                if _is_cut_set(index):
                    return self._load(index.from_cuts(chosen))
                return self._load(chosen if divisible else index)
            except Exception as error:
                if is_fatal(error):
                    raise
                return describe_error(error)

        good = []
        for pick, item in enumerate(items):
            # Twice: the fault may lie with the network, or with a noise file mixed in at random.
            if isinstance(attempt([pick]), str) and isinstance(why := attempt([pick]), str):
                notes.failures.append(self._failure(item, f"failed to load: {why}"))
            else:
                good.append(pick)
        result = attempt(good) if good else first
        if isinstance(result, str) and len(good) > 1:
            majority = _majority(good, lambda pair: not isinstance(attempt(pair), str))
            found = f"loads alone but not with the others: {result}"
            result = attempt(majority) if majority else result
            if not isinstance(result, str):
                odd = [items[pick] for pick in good if pick not in majority]
                notes.failures += [self._failure(item, found) for item in odd]
        if isinstance(result, str):
            if good:
                found = f"load alone but not together, and no majority agrees: {result}"
                notes.failures.append(Failure(None, f"{len(good)} items {found}", lost=len(good)))
            notes.nothing_left = True
            return Fetched(None, notes)
        if not notes.failures:
            notes.failures.append(Failure(None, f"a batch failed to load once: {first}", lost=0))
        notes.provenance = result.notes.provenance
        return Fetched(result.batch, notes)

    def _failure(self, item: Any, found: str) -> Failure:
        if not (tree.is_lhotse(item) and hasattr(item, "supervisions")):
            name = "an item" if self.dataset is None else f"item {item!s:.200}"
            return Failure(Origin(name, positional=True), f"{name} {found}")
        origin = origin_of(item)
        if (
            any(supervision.text is None for supervision in item.supervisions)
            and "NoneType" in found
        ):
            return Failure(origin, f"{origin.id} has None for a transcript", "empty-text")
        return Failure(origin, f"cut {origin.id} ({some(files_of(item), 3)}) {found}")


class SampledStream(IterableDataset[Fetched]):
    """Stands in for lhotse's `IterableDatasetWrapper`, whose own state still advances."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self._collate = collate

    def __iter__(self) -> Iterator[Fetched]:
        return self._fetch(iter(self.dataset))

    def _fetch(self, batches: Iterator[Any]) -> Iterator[Fetched]:
        wrapper = self.dataset
        while True:
            inner = wrapper.dataset
            wrapper.dataset = Fetcher(inner, self._collate, batched=False)
            try:
                fetched = next(batches, None)
            finally:
                wrapper.dataset = inner
            if fetched is None:
                return
            yield fetched


class WorkerInit:
    """Shows a worker the user's own dataset in `get_worker_info()`."""

    def __init__(self, users: Callable[[int], None] | None) -> None:
        self._users = users

    def __call__(self, worker: int) -> None:
        compat.unwrap_worker_dataset()
        if self._users is not None:
            self._users(worker)


def unchanged(fetched: Fetched) -> Fetched:
    return fetched


def _is_cut_set(index: Any) -> bool:
    return tree.is_lhotse(index) and hasattr(index, "from_cuts")


def _majority(picks: list[int], agree: Callable[[list[int]], bool]) -> list[int]:
    """The largest group that loads together; empty on a tie, which blames nobody."""
    groups: list[list[int]] = []
    for pick in picks:
        group = next((group for group in groups if agree([group[0], pick])), None)
        if group is None:
            groups.append([pick])
        else:
            group.append(pick)
    groups.sort(key=len, reverse=True)
    return groups[0] if len(groups) == 1 or len(groups[0]) > len(groups[1]) else []
