"""The private state of a DataLoader, of its iterators and of its workers."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from .versions import private_torch


def is_plain_loader(loader: object) -> bool:
    """Whether a copy of it, with another dataset, would iterate the same way."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and type(loader)._get_iterator is DataLoader._get_iterator
        and not isinstance(
            loader.dataset, (torch.utils.data.IterDataPipe, torch.utils.data.MapDataPipe)
        )
    )


def is_loader_iterator(value: object) -> bool:
    return isinstance(value, torch.utils.data.dataloader._BaseDataLoaderIter)


def is_resumable_loader(loader: object) -> bool:
    """torchdata's and SpeechBrain's iterate as torch's does, and keep their iterator."""
    iterates = getattr(getattr(type(loader), "__iter__", None), "__qualname__", "")
    return iterates in ("StatefulDataLoader.__iter__", "SaveableDataLoader.__iter__")


def has_waiting_iterator(loader: object) -> bool:
    """torchdata starts an iterator to tell its state, and uses that one for the next pass."""
    return bool(vars(loader).get("_initial_iter_for_state_dict"))


def iterator_of(loader: object) -> Any:
    """The one that has its persistent workers, if they have started."""
    return vars(loader).get("_iterator")


def set_iterator(loader: object, iterator: object) -> None:
    vars(loader)["_iterator"] = iterator


def altered_loader(loader: DataLoader[Any], previous: Any, **changes: Any) -> DataLoader[Any]:
    """A copy with other attributes, which keeps the persistent workers of the `previous` copy."""
    altered = copy.copy(loader)
    vars(altered).update(changes, _iterator=getattr(previous, "_iterator", None))
    return altered


def show_worker_dataset(dataset: object) -> None:
    """In a worker: sets what `get_worker_info()` gives as its dataset."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def portable_error(error: Exception, keep_frames: bool) -> Any:
    """From an `except` block: the error in a form that can leave a worker.

    A real traceback keeps every calling frame alive, the training loop's too, so it is made text.
    """
    info = get_worker_info()
    if info is None and keep_frames:
        return error
    where = "in the dataset" if info is None else f"in DataLoader worker process {info.id}"
    return private_torch._utils.ExceptionWrapper(where=where)


def reraise(error: Any) -> None:
    if isinstance(error, BaseException):
        raise error
    error.reraise()


def follow_sampler(iterator: Any, note: Callable[[int, Any], Any]) -> Callable[[], int]:
    """`note` is told the number and the index of each batch that a loader's iterator draws.

    The result gives the number of the batch that the iterator has answered for last.
    """
    drawn = itertools.count(getattr(iterator, "_send_idx", 0))
    # `iter` would send a lhotse sampler back to its start, so `map` is not given the sampler.
    sampler = iterator._sampler_iter
    iterator._sampler_iter = map(note, drawn, map(next, itertools.repeat(sampler)))
    alive = weakref.proxy(iterator)
    return lambda: alive._rcvd_idx - 1 if hasattr(alive, "_rcvd_idx") else -1


def parts_of_iterator(iterator: Any) -> tuple[Any, Any, bool] | None:
    """The dataset, the collate function and whether that batches, if the dataset has indexes."""
    kinds = ("_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter")
    if not is_loader_iterator(iterator) or type(iterator).__name__ not in kinds:
        return None
    if isinstance(iterator._dataset, torch.utils.data.IterableDataset):
        return None
    return iterator._dataset, iterator._collate_fn, iterator._auto_collation
