"""Tells the datasets of one run apart, since each has an item 17 of its own."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from ...incidents.findings import EVALUATION_SET
from .names import length_of

# So many entries of each list are looked at, down to the paths in the rows of a wrapped dataset.
_SAMPLED, _DEEPEST = 16, 5


class _Known(NamedTuple):
    suffix: str
    training: bool
    # Its size, and a hash of its `_marks`.
    looks: tuple[int | None, int]
    dataset_id: int
    # It keeps the dataset alive, so `dataset_id` is valid for as long as this is.
    user: weakref.ref[Any]
    # The dataset outlives its loaders, and a cache that it fills changes its looks.
    itself: weakref.ref[Any] | None
    # How many had been named before it.
    number: int


class Datasets:
    def __init__(self) -> None:
        self._known: list[_Known] = []
        self.named = 0

    def suffix_for(self, dataset: Any, training: bool, user: object, made_after: int) -> str:
        """It is the same in the next run, and for a dataset that is made anew in each epoch.

        `made_after` is how many had been `named` when its loader was guarded.
        """
        peers = [each for each in self._known if each.training == training]
        for each in peers:
            if each.user() is not None and each.dataset_id == id(dataset):
                return each.suffix
        marks = tuple(_marks(dataset))
        looks = length_of(dataset), hash(marks)
        unused = [each for each in peers if each.user() is None]
        same = (each for each in unused if each.itself and each.itself() is dataset)
        # Lightning still holds the last epoch's loader when it starts the one that replaces it.
        earlier = [each for each in peers if marks and each.number < made_after]
        gone = next(chain(same, (each for each in unused + earlier if each.looks == looks)), None)
        if gone is not None:
            self._known.remove(gone)
            suffix = gone.suffix
        elif peers:
            suffix = f" of {'training' if training else 'evaluation'} set {len(peers) + 1}"
        else:
            suffix = "" if training else EVALUATION_SET
        itself = weakref.ref(dataset) if hasattr(type(dataset), "__weakref__") else None
        holders = id(dataset), weakref.ref(user), itself
        self._known.append(_Known(suffix, training, looks, *holders, self.named))
        self.named += 1
        return suffix


def _marks(value: Any, depth: int = _DEEPEST, is_listed: bool = False) -> Iterator[object]:
    """The paths and indexes by which two folds of one size differ. No item is loaded for this.

    A number counts only in a list, since one by itself may be the epoch.
    """
    if isinstance(value, (str, os.PathLike)) or (is_listed and type(value) is int):
        yield value
    parts: Any = ()
    # Reading a tensor on a device would wait for it.
    is_on_host = isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.is_cpu)
    is_array = is_on_host and value.ndim == 1
    if is_list := is_array or type(value) in (list, tuple, range):
        # Folds that take every third item may agree at every stride, and not at their start.
        picked = value[:_SAMPLED], value[_SAMPLED :: len(value) // _SAMPLED + 1]
        parts = [each for part in picked for each in (part.tolist() if is_array else part)]
    elif type(value) is dict:
        parts = list(islice(value.values(), _SAMPLED))
    elif depth == _DEEPEST or isinstance(value, Dataset):
        parts = list(getattr(value, "__dict__", {}).values())
    for each in parts if depth else ():
        yield from _marks(each, depth - 1, is_list)
