"""Puts a `Fetcher` between a DataLoader and its dataset, so that its workers survive a bad item."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from ... import tree
from ...batch.cuts.manifests import Manifests, parts_of
from ...batch.cuts.names import name_of
from ...batch.cuts.sampled import Pairs, cuts_in, is_zipped
from ...compat.loaders import (
    altered_loader,
    is_plain_loader,
    is_resumable_loader,
    iterator_of,
    parts_of_iterator,
    reraise,
    set_iterator,
    show_worker_dataset,
)
from ...incidents.findings import item_named
from ...tree import is_cut
from .exclusion import Excluded, Exclusion, Request
from .fetch import Fetcher
from .nemo import NemoCuts
from .nemo_items import collates_one_bucket
from .notes import Fetched, Notes, Sealed
from .options import FetchOptions
from .samplers import batch_sampler_of
from .sealing import collate_and_screen
from .started import StartedIterator

_SEVERAL = list, tuple, np.ndarray


@dataclass
class _Workers:
    requests: _Requests
    excluded: Excluded
    # The copy of the user's loader that has them.
    loader: Any = None


class _Lent(Iterator[Any]):
    """Serves the user's own loader from the copy's persistent workers, and checks nothing.

    Workers of its own would draw other seeds than the one set has unguarded.
    """

    def __init__(self, workers: _Workers) -> None:
        self._workers = workers

    def _reset(self, loader: object) -> None:
        """torch's loader calls this to begin a pass."""
        self._batches = iter(self._workers.loader)

    def __next__(self) -> Any:
        return next_unchecked(self._batches, self._workers.requests)

    def __len__(self) -> int:
        return len(self._workers.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(iterator_of(self._workers.loader), name)


def next_unchecked(batches: Iterator[Any], requests: _Requests) -> Any:
    """What the user's loader would have given, or raised."""
    while True:
        item = next(batches)
        requests.note_answer()
        if not isinstance(item, Fetched):
            return item
        batch, notes = item
        if isinstance(notes, Notes) and notes.failures and notes.error is not None:
            reraise(notes.error)
        if isinstance(notes, Sealed) or not notes.nothing_left:
            return batch


# A loop may wrap its loader anew in each epoch, and persistent workers last as long as that does.
_persistent: weakref.WeakKeyDictionary[Any, _Workers] = weakref.WeakKeyDictionary()


class Rewiring:
    """There is one for each guarded loader."""

    def __init__(self, loader: Any, exclusion: Exclusion) -> None:
        self._loader, self._exclusion = loader, exclusion
        self._started: StartedIterator | None = None
        # Such a loader keeps its position on itself, where checkpoints look for it.
        self.is_in_place = is_resumable_loader(loader)
        self.is_possible = self.is_in_place or is_plain_loader(loader)
        is_copied = self.is_possible and not self.is_in_place
        self._keeps_workers = is_copied and getattr(loader, "persistent_workers", False)
        workers = _persistent.get(loader) if self._keeps_workers else None
        # Workers know from their start what to exclude.
        if workers is None or workers.excluded != exclusion.excluded:
            workers = _Workers(_Requests(exclusion), exclusion.excluded)
        if self._keeps_workers:
            _persistent[loader] = workers
        self._workers, self.requests = workers, workers.requests

    @property
    def samples_cuts(self) -> bool:
        loader = self._loader
        if not self.is_possible or loader.batch_sampler is not None:
            return False
        kinds = type(loader.sampler).__mro__
        return _is_sampled_stream(loader.dataset) or any(
            k.__module__.startswith("lhotse.") for k in kinds
        )

    def finds_workers_running(self) -> bool:
        """Whether the user's own loader has persistent workers, which must then serve."""
        has_none_yet = self._keeps_workers and self._workers.loader is None
        return has_none_yet and type(iterator_of(self._loader)) not in (type(None), _Lent)

    def forget_workers(self) -> None:
        """A loader's workers end when its `_iterator` is set to `None`, as after a `fit`."""
        self._workers.loader = None

    def fetcher(self, options: FetchOptions) -> Fetcher | None:
        """It loads in this process. An iterable dataset cannot be asked for an item."""
        loader = self._loader
        if not self.is_possible:
            parts = parts_of_iterator(loader)
            return Fetcher(*parts, options) if parts else None
        dataset = loader.dataset.dataset if _is_sampled_stream(loader.dataset) else loader.dataset
        if isinstance(dataset, IterableDataset):
            return None
        return Fetcher(dataset, loader.collate_fn, batch_sampler_of(loader) is not None, options)

    @contextmanager
    def applied(self, options: FetchOptions) -> Iterator[Any]:
        """Gives a loader whose iterators yield `Fetched`, where that can be had."""
        if self._started is None and parts_of_iterator(self._loader):
            fetcher: Any = self.fetcher(options)
            self._started = StartedIterator(self._loader, fetcher, self._exclusion)
        if self._started is not None:
            yield self._started
            return
        changes = (
            self._changes(options) if self.is_possible and not self.finds_workers_running() else {}
        )
        if changes and not self.is_in_place:
            workers = self._workers
            if not workers.excluded and iterator_of(self._loader) is None:
                self.forget_workers()
            workers.loader = altered_loader(self._loader, workers.loader, **changes)
            if self._keeps_workers:
                # These workers leave out what is excluded, which the user's own loader must not.
                set_iterator(self._loader, None if workers.excluded else _Lent(workers))
            yield workers.loader
            return
        attributes = vars(self._loader) if changes else {}
        originals = {name: attributes[name] for name in changes}
        try:
            attributes.update(changes)
            yield self._loader
        finally:
            attributes.update(originals)

    def _changes(self, options: FetchOptions) -> dict[str, Any]:
        loader = self._loader
        dataset, batches = loader.dataset, batch_sampler_of(loader)
        batched = batches is not None
        wrapped = {"collate_fn": _unchanged, "worker_init_fn": _WorkerInit(loader.worker_init_fn)}
        if not isinstance(dataset, IterableDataset):
            ahead = loader.num_workers * (loader.prefetch_factor or 0)
            self.requests.follow(batches if batched else loader.sampler, ahead)
            fetcher = _with_state_of(dataset, self.fetcher(options))
            return {"dataset": fetcher, "sampler": self.requests, "batch_sampler": None, **wrapped}
        if batched and collates_one_bucket(loader):
            fetcher = Fetcher(None, partial(_in_a_list, loader.collate_fn), batched, options)
            return {"collate_fn": partial(_on_the_only, fetcher.__getitem__)}
        if batched:
            return {"collate_fn": Fetcher(None, loader.collate_fn, batched, options).__getitem__}
        if _is_sampled_stream(dataset):
            stream = _SampledStream(dataset, loader.collate_fn, options)
            return {"dataset": _with_state_of(dataset, stream), **wrapped}
        # A copy of the loader would not share its persistent workers, and has nothing else to gain.
        if loader.num_workers and not (loader.persistent_workers or self.is_in_place):
            return {"collate_fn": partial(collate_and_screen, loader.collate_fn, options)}
        return {}


class _SampledStream(IterableDataset[Fetched]):
    """Stands in for lhotse's `IterableDatasetWrapper`, whose own state still advances."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], options: FetchOptions) -> None:
        self.dataset = dataset
        self._fetcher = Fetcher(dataset.dataset, collate, False, options)
        self._exclusion = Exclusion(options.exclude, Manifests(dataset))
        self._nemo, self._pairs = NemoCuts.of(dataset), _pairs_other_ids(dataset.sampler)

    def __iter__(self) -> Iterator[Fetched]:
        self._batches = iter(self.dataset)
        return self

    def __next__(self) -> Fetched:
        wrapper, inner = self.dataset, self.dataset.dataset
        wrapper.dataset = _AsItIs()
        try:
            cuts = self._nemo.draw(self._batches) if self._nemo else next(self._batches)
        finally:
            wrapper.dataset = inner
        request = self._exclusion.request(_marked(cuts) if self._pairs else cuts)
        return self._fetcher[self._nemo.with_skipped(request) if self._nemo else request]


class _AsItIs:
    def __getitem__(self, cuts: Any) -> Any:
        return cuts


class _Requests:
    """Stands in for a sampler, and remembers what it has asked for that has not come back."""

    def __init__(self, exclusion: Exclusion) -> None:
        self._exclusion = exclusion
        self._sampler: Any = ()
        self._open: deque[Any] = deque()
        self._ahead, self._pairs = 0, False
        self._nemo: NemoCuts | None = None

    def follow(self, sampler: Any, ahead: int) -> None:
        """The loader's workers are at most `ahead` batches ahead of the loop."""
        if sampler is not self._sampler:
            self._nemo, self._pairs = NemoCuts.of(sampler), _pairs_other_ids(sampler)
        self._sampler, self._ahead = sampler, ahead
        _with_state_of(sampler, self)

    def __iter__(self) -> Iterator[Any]:
        self._open.clear()
        indexes = iter(self._sampler)
        # `map` calls `iter` on what it is given, and a lhotse sampler would start again.
        drawn = map(self._nemo.draw if self._nemo else next, repeat(indexes))
        return _with_state_of(indexes, _Mapped(self._note, drawn))  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self._sampler)

    def note_answer(self) -> None:
        if self._open:
            self._open.popleft()
        while len(self._open) > self._ahead:
            self._open.popleft()

    def awaited(self) -> list[str]:
        """The items of the batch that is next. Another thread may call this."""
        # A loader that resumes draws batches that it never loads, so only the latest count.
        index = next(iter(list(self._open.copy())[-max(self._ahead, 1) :]), ())
        items = cuts_in(index) or (index if isinstance(index, _SEVERAL) else [index])
        return [(name_of if is_cut(each) else item_named)(each).id for each in items]

    def _note(self, index: Any) -> Any:
        index = _marked(index) if self._pairs else index
        request = self._exclusion.request(index) if self._exclusion.excluded.ids else index
        self._open.append(request.index if isinstance(request, Request) else index)
        return self._nemo.with_skipped(request) if self._nemo else request


class _Mapped(map):  # type: ignore[type-arg]
    """A plain `map` cannot be given attributes."""


class _WorkerInit:
    """Shows a worker the user's own dataset in `get_worker_info()`."""

    def __init__(self, users: Callable[[int], None] | None) -> None:
        self._users = users

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()
        show_worker_dataset(info.dataset.dataset)
        if self._users is not None:
            self._users(worker)


def _with_state_of(original: Any, stand_in: Any) -> Any:
    """torchdata saves whatever has these methods, so its state is the same with and without."""
    for name in ("state_dict", "load_state_dict", "update_state_dict"):
        if hasattr(original, name):
            setattr(stand_in, name, getattr(original, name))
    return stand_in


def _pairs_other_ids(sampler: Any) -> bool:
    parts = parts_of(sampler) if tree.is_lhotse(sampler) else ()
    return any(getattr(each, "__dict__", {}).get("consistent_ids") is False for each in parts)


def _marked(index: Any) -> Any:
    return Pairs(index) if is_zipped(index) and len(set(map(len, index))) == 1 else index


def _is_sampled_stream(dataset: Any) -> bool:
    return tree.is_lhotse(dataset) and type(dataset).__name__ == "IterableDatasetWrapper"


def _in_a_list(function: Callable[[Any], Any], items: Any) -> Any:
    return function([items])


def _on_the_only(function: Callable[[Any], Any], batches: Any) -> Any:
    return function(*batches)


def _unchanged(fetched: Fetched) -> Fetched:
    return fetched
