"""Saves the values of a tensor or an array, or the state of a random generator."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from torch import Tensor

from .. import tree
from ..compat.tensors import same_values
from .kinds import badness
from .saved import Later, Saved


class SavedValues(Saved):
    def __init__(self, holder: Tensor, is_light: bool) -> None:
        self.holder, self.size = holder, holder.numel()
        self.tensor = self._before = holder.detach().to(
            holder.device if is_light else "cpu", copy=True
        )

    def changes(self) -> Collection[Any]:
        # A write through `.data` shows only in the values.
        now, before = self.holder.detach().to(self._before.device), self._before
        return () if now.shape != before.shape or same_values(now, before) else (None,)

    def restore(self) -> None:
        if self.holder.shape == self._before.shape and self.changes():
            # Through `.data`, since a graph that is still to run backward may hold the tensor.
            self.holder.data.copy_(self._before)

    def is_spoilt(self) -> bool:
        return badness([self.holder]) > badness([self._before])


class SavedArray(Saved):
    def __init__(self, holder: Any) -> None:
        self.holder, self.size, self._before = holder, holder.size, holder.copy()

    def changes(self) -> Collection[Any]:
        return () if np.array_equal(self.holder, self._before, equal_nan=True) else (None,)

    def restore(self) -> None:
        if self.holder.shape == self._before.shape and self.changes():
            self.holder[...] = self._before

    def is_spoilt(self) -> bool:
        return badness([self.holder]) > badness([self._before])


class SavedStream(Saved):
    def __init__(self, holder: Any, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self.holder, self._get, self._put, self._before = holder, get, put, get()

    def changes(self) -> Collection[Any]:
        now, before = (
            [each.tolist() if hasattr(each, "tolist") else each for each in tree.leaves(state)]
            for state in (self._get(), self._before)
        )
        return () if now == before else (None,)

    def restore(self) -> None:
        self._put(self._before)

    def take_back(self, rows: Collection[int]) -> list[Later]:
        """The same draw would bring the same NaN."""
        return []
