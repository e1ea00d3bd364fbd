"""Runs where the dataset runs, in a worker or not: loads a batch, and notes where it came from."""

from __future__ import annotations

import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch.utils.data import Dataset, IterableDataset

from .. import compat, tree
from ..incidents.findings import Utterance
from ..incidents.text import describe_error
from .cuts.names import (
    Provenance,
    is_cut,
    match_texts,
    name_of,
    name_of_track,
    trace_supervisions,
)
from .cuts.noise import mixers_of
from .layouts.lhotse import is_lhotse_batch
from .layouts.rows import whole_numbers
from .salvage import Failure, LoadError, Salvager, load_error


@dataclass(frozen=True)
class Notes:
    provenance: Provenance | None = None
    # How many items the sampler asked for, if the batch is made of items.
    items: int | None = None
    # The cuts that loaded, mixed-in noise included.
    loaded: tuple[Utterance, ...] = ()
    failures: tuple[Failure, ...] = ()
    # The first error, for the modes that raise it.
    error: Any = None
    nothing_left: bool = False
    # Cuts that failed in an earlier batch, and only now are known not to have met an outage.
    still_failing: tuple[Failure, ...] = ()
    # An error in the guard's own code, which must not be blamed on the data.
    trouble: str | None = None


class Fetched(NamedTuple):
    """This is a named tuple so that the loader pins the memory of `batch`."""

    batch: Any
    notes: Notes


class FetchOptions(NamedTuple):
    max_abs: float
    # The dataset's error will be raised again, so it must keep its own traceback.
    raises: bool


class Fetcher(Dataset[Fetched]):
    """Stands in for a dataset and its collate function. An index is a whole batch."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], batched: bool, options: FetchOptions
    ) -> None:
        self.dataset = dataset
        self._collate, self._batched, self._options = collate, batched, options
        self._salvager = Salvager(names_items=dataset is not None)
        # Many recipes carry their own copy of lhotse's class, so it is recognised by its name.
        self._asks_for_cuts = any(
            kind.__name__ == "K2SpeechRecognitionDataset" for kind in type(dataset).__mro__
        )

    def __getitem__(self, index: Any) -> Fetched:
        divisible = self._batched or _is_cut_set(index) or isinstance(index, list)
        try:
            batch, notes = self._load(index)
        except Exception as error:
            items = list(index) if divisible else [index]
            first = load_error(error, items)
            portable = compat.portable_error(error, self._options.raises)
        else:
            count = len(index) if divisible and hasattr(index, "__len__") else None
            return Fetched(batch, replace(notes, items=count, still_failing=self._retry(index)))
        load = partial(self._load_items, type(index) if _is_cut_set(index) else None, divisible)
        result, failures = self._salvager.salvage(items, load, first, self._mixers(index))
        batch, notes = (None, Notes(nothing_left=True)) if isinstance(result, LoadError) else result
        count = len(items) if divisible else None
        return Fetched(batch, replace(notes, items=count, failures=tuple(failures), error=portable))

    def _retry(self, index: Any) -> tuple[Failure, ...]:
        cut = next(iter(index), None) if _is_cut_set(index) else None
        if cut is None:
            return ()
        return tuple(self._salvager.loaded(cut, partial(self._load_items, type(index), True)))

    def _mixers(self, index: Any) -> list[Any]:
        return self._all_mixers if _is_cut_set(index) else []

    @cached_property
    def _all_mixers(self) -> list[Any]:
        return mixers_of(self.dataset)

    def _load_items(self, cut_set: Any, divisible: bool, items: Sequence[Any]) -> Fetched:
        if cut_set is not None:
            return self._load(cut_set.from_cuts(items))
        return self._load(list(items) if divisible else items[0])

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

    def _load_cuts(self, sampled: Any) -> Fetched:
        batch, cuts = self._with_cuts(sampled)
        try:
            notes = self._describe(batch, cuts, sampled)
        except Exception as error:
            notes = Notes(trouble=describe_error(error))
        return Fetched(self._collate(batch), notes)

    def _with_cuts(self, sampled: Any) -> tuple[Any, Any]:
        """The batch as the dataset makes it, and the cut of each supervision if it can be had."""
        dataset = self.dataset
        if not self._asks_for_cuts or getattr(dataset, "return_cuts", None) is not False:
            batch = dataset[sampled]
            return batch, _supervisions(batch).get("cut")
        try:
            dataset.return_cuts = True
            batch = dataset[sampled]
        except Exception as error:
            # A subclass may fail on the extra field, and that is no fault of the data.
            if not _is_raised_after_lhotse(error):
                raise
        else:
            return batch, _supervisions(batch).pop("cut", None)
        finally:
            dataset.return_cuts = False
        batch = dataset[sampled]
        self._asks_for_cuts = False
        return batch, None

    def _describe(self, batch: Any, cuts: Any, sampled: Any) -> Notes:
        if not is_lhotse_batch(batch):
            return Notes(loaded=tuple(map(name_of, sampled)))
        texts = batch["supervisions"]["text"]
        rows = whole_numbers(batch["supervisions"].get("sequence_idx"))
        if rows and isinstance(cuts, (list, tuple)) and all(map(is_cut, cuts)):
            provenance = trace_supervisions(cuts, rows, sampled)
        else:
            provenance = match_texts(texts, sampled, bool(self._mixers(sampled)))
        noise = [name_of_track(t) for mix in provenance.mixes.values() for t in mix.noise]
        # Cuts are slow to pickle, so a worker sends them only if they will be looked into.
        if provenance.mixes and batch["inputs"].abs().max() <= self._options.max_abs:
            provenance = provenance._replace(mixes={})
        named = all(name.id for name in provenance.names)
        speech = provenance.names if named else map(name_of, sampled)
        return Notes(provenance, loaded=(*speech, *noise))


class SampledStream(IterableDataset[Fetched]):
    """Stands in for lhotse's `IterableDatasetWrapper`, whose own state still advances."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], options: FetchOptions) -> None:
        self.dataset = dataset
        self._collate, self._options = collate, options

    def __iter__(self) -> Iterator[Fetched]:
        return self._fetch(iter(self.dataset))

    def _fetch(self, batches: Iterator[Any]) -> Iterator[Fetched]:
        wrapper = self.dataset
        inner = wrapper.dataset
        fetcher = Fetcher(inner, self._collate, False, self._options)
        while True:
            wrapper.dataset = fetcher
            try:
                fetched = next(batches, None)
            finally:
                wrapper.dataset = inner
            if fetched is None:
                return
            yield fetched


class Requests:
    """Stands in for a sampler, and remembers what it has asked for that has not come back."""

    def __init__(self) -> None:
        self.sampler: Any = ()
        self._open: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        self._open.clear()
        return map(self._note, self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)

    def note_answer(self) -> None:
        if self._open:
            self._open.popleft()

    def awaited(self) -> list[str]:
        """The items of the batch that is next. Another thread may call this."""
        index = next(iter(self._open.copy()), ())
        items = index if _is_cut_set(index) or isinstance(index, (list, tuple)) else [index]
        return [name_of(each).id if is_cut(each) else f"item {each!s:.200}" for each in items]

    def _note(self, index: Any) -> Any:
        self._open.append(index)
        return index


class WorkerInit:
    """Shows a worker the user's own dataset in `get_worker_info()`."""

    def __init__(self, users: Callable[[int], None] | None) -> None:
        self._users = users

    def __call__(self, worker: int) -> None:
        compat.unwrap_worker_dataset()
        if self._users is not None:
            self._users(worker)


def with_fetcher(loader: Any, previous: Any, options: FetchOptions, requests: Requests) -> Any:
    """A copy of the loader whose workers survive a broken item, where that can be had."""
    if not compat.is_plain_loader(loader):
        return loader
    dataset, collate = loader.dataset, loader.collate_fn
    batched = loader.batch_sampler is not None
    wrapped = {"collate_fn": _unchanged, "worker_init_fn": WorkerInit(loader.worker_init_fn)}
    if not isinstance(dataset, IterableDataset):
        requests.sampler = loader.batch_sampler if batched else loader.sampler
        return compat.altered_loader(
            loader,
            previous,
            dataset=Fetcher(dataset, collate, batched, options),
            sampler=requests,
            batch_sampler=None,
            **wrapped,
        )
    if batched:
        fetcher = Fetcher(None, collate, batched, options)
        return compat.altered_loader(loader, previous, collate_fn=fetcher.__getitem__)
    if tree.is_lhotse(dataset) and type(dataset).__name__ == "IterableDatasetWrapper":
        stream = SampledStream(dataset, collate, options)
        return compat.altered_loader(loader, previous, dataset=stream, **wrapped)
    return loader


def _unchanged(fetched: Fetched) -> Fetched:
    return fetched


def _is_cut_set(index: Any) -> bool:
    return tree.is_lhotse(index) and hasattr(index, "from_cuts")


def _supervisions(batch: Any) -> dict[str, Any]:
    supervisions = batch.get("supervisions") if isinstance(batch, dict) else None
    return supervisions if isinstance(supervisions, dict) else {}


def _is_raised_after_lhotse(error: Exception) -> bool:
    """Whether no frame of the traceback is lhotse's, so that its loading had succeeded."""
    frames = traceback.walk_tb(error.__traceback__)
    return not any(str(f.f_globals.get("__name__")).startswith("lhotse.") for f, _ in frames)
