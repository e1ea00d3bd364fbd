"""The state of one object, saved so that a change can be seen and taken back."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from operator import is_
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from .. import tree
from ..compat.tensors import same_values
from ..failures import unless_fatal
from .holders import entries_of, table_of
from .kinds import (
    DATA,
    LARGEST,
    are_comparable,
    badness,
    has_rows,
    is_array,
    is_cache,
    is_dense,
    is_heavy,
    is_meter,
    may_be_repeated,
)

# A larger table is a lexicon or a manifest. Of a longer list, a clean step keeps only the end.
_LARGEST_TABLE, _LONGEST_LIST = 10_000, 1000
_ABSENT: Any = object()
Later = Callable[[], None]


class Saved:
    # How many values of tensors and arrays it has copied.
    size = 0
    # The copy, if it is a tensor.
    tensor: Tensor | None = None
    # A table stands for any object with attributes or keys, which holds the other kinds.
    kind: Literal["table", "list", "other"] = "other"

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def changes(self) -> Collection[Any]:
        """The keys that have changed. What has no keys gives `None` for one."""
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def is_spoilt(self) -> bool:
        """Whether it has taken in a value that is not finite. It may wait for a device."""
        return False

    def take_back(self, rows: Collection[int]) -> list[Later]:
        """As `restore`, after a skipped call. The loop may be about to read what that has left,
        so such a part is only returned, and takes itself back later if it is still there.
        `rows` are the sizes by which an array shows that it has an entry for each row.
        """
        self.restore()
        return []

    def has_handed_over(self) -> bool:
        """Whether outputs have been left for another call, or those of another were used up."""
        return False

    def has_grown(self) -> bool:
        """For a list: whether entries have been appended, and none has been replaced."""
        return False

    def has_new_arrays(self) -> bool:
        """For a list: whether more than single numbers have been added to it."""
        return False

    def forget_first_run(self) -> bool:
        """After a second run of a call: from now on it restores the state before the first.

        Returns whether that state can be told from what the second run did.
        """
        return False


def save(holder: Any, room: int | None, flags: Collection[Any] = ()) -> Saved | None:
    """With the `room` for so many values, it waits for no device and keeps no activation, and so
    suits a clean step. `flags` are the keys that the function has been seen to change.
    """
    return unless_fatal(_save, holder, room, flags)


def _save(holder: Any, room: int | None, flags: Collection[Any]) -> Saved | None:
    kind, is_light, most = type(holder), room is not None, LARGEST if room is None else room
    if issubclass(kind, Tensor):
        is_plain = kind in (Tensor, nn.Parameter) and is_dense(holder) and not holder.requires_grad
        return _Values(holder, is_light) if is_plain and holder.numel() <= most else None
    if kind is np.ndarray:
        is_plain = holder.flags.writeable and holder.dtype.kind in "if" and holder.size <= most
        return _Array(holder) if is_plain else None
    if kind in (list, deque, set):
        return _Entries.of(holder, is_light)
    if issubclass(kind, random.Random):
        is_system = issubclass(kind, random.SystemRandom)
        return None if is_system else _Stream(holder, holder.getstate, holder.setstate)
    if issubclass(kind, (torch.Generator, np.random.RandomState)):
        return _Stream(holder, holder.get_state, holder.set_state)
    if issubclass(kind, np.random.Generator):
        place = holder.bit_generator, "state"
        return _Stream(holder, partial(getattr, *place), partial(setattr, *place))
    table = table_of(holder)
    is_wanted = table is not None and len(table) <= _LARGEST_TABLE
    return _Table(holder, table, is_light, flags) if is_wanted else None


def save_weight(parameter: nn.Parameter) -> Saved:
    return _Values(parameter, is_light=False)


def save_hooks(table: dict[int, Any]) -> Saved:
    return _Hooks(table, table, is_light=False, flags=())


class _Table(Saved):
    kind = "table"

    def __init__(self, holder: Any, table: Any, is_light: bool, flags: Collection[Any]) -> None:
        self.holder, self._table, self._flags = holder, table, flags
        self._before = entries_of(table)
        self._unsaved = [key for key, each in self._before.items() if is_light and is_heavy(each)]
        # torchmetrics puts a longer list in the place of each that it collects in.
        self._lengths: dict[Any, tuple[int, int]] = {}
        for key in self._unsaved:
            if type(heavy := self._before.pop(key)) is list:
                self._lengths[key] = id(heavy), len(heavy)

    def _changed(self) -> dict[Any, Any]:
        now, before = entries_of(self._table), self._before
        keys = (now.keys() | before.keys()).difference(self._unsaved)
        pairs = ((key, now.get(key, _ABSENT)) for key in keys)
        return {key: value for key, value in pairs if value is not before.get(key, _ABSENT)}

    def changes(self) -> Collection[Any]:
        return self._changed().keys()

    def restore(self) -> None:
        changed = self._changed()
        self._restore(changed, changed)

    def take_back(self, rows: Collection[int]) -> list[Later]:
        changed = self._changed()
        left = {
            key: value
            for key, value in changed.items()
            if self._before.get(key) is None or has_rows(value, rows)
        }
        self._restore(changed, changed.keys() - left.keys())
        return [partial(self._restore_if_there, left)] if left else []

    def _restore_if_there(self, left: dict[Any, Any]) -> None:
        self._lengths, changed = {}, self._changed()
        self._restore(
            changed, [key for key in changed if key in left and left[key] is changed[key]]
        )

    def _restore(self, changed: dict[Any, Any], keys: Iterable[Any]) -> None:
        table = self._table
        # An object that was made on first use, such as an open file, stays with all beside it.
        if not isinstance(self.holder, nn.Module) and not all(map(self._is_data, changed.items())):
            return
        is_plain = isinstance(table, dict) and type(table).__setitem__ is dict.__setitem__
        put = partial(dict.__setitem__, table) if is_plain else table.__setitem__
        for key in keys:
            if key in self._before:
                put(key, self._before[key])
            else:
                del table[key]
        for key, (identity, length) in self._lengths.items():
            now = entries_of(table).get(key)
            if type(now) is list and id(now) != identity and len(now) > length:
                put(key, now[:length])

    def _is_data(self, entry: tuple[Any, Any]) -> bool:
        key, value = entry
        if type(value) is bool:
            # Any other flag may have been set by a signal handler.
            return key in self._flags
        return value is None or value is _ABSENT or isinstance(value, DATA) or is_meter(value)

    def forget_first_run(self) -> bool:
        """A sum that a second run has doubled began at zero, as one that each call resets does."""
        for key, now in self._changed().items():
            first: Any = self._before.get(key)
            if are_comparable(first, now) and torch.allclose(2 * first.detach(), now.detach()):
                self._before[key] = torch.zeros_like(first)
        return False

    def has_handed_over(self) -> bool:
        pairs = ((self._before.get(key, _ABSENT), now) for key, now in self._changed().items())
        return any(a is None and is_cache(b) for pair in pairs for a, b in (pair, pair[::-1]))

    def is_spoilt(self) -> bool:
        changed = self._changed()
        return badness(changed.values()) > badness(map(self._before.get, changed))


class _Hooks(_Table):
    def _is_data(self, entry: tuple[Any, Any]) -> bool:
        return True


class _Entries(Saved):
    kind = "list"

    def __init__(self, holder: Any, start: int) -> None:
        self.holder, self._start = holder, start
        self._before = holder[start:] if start else list(holder)

    @classmethod
    def of(cls, holder: Any, is_light: bool) -> Saved | None:
        is_long = is_light and len(holder) > _LONGEST_LIST
        if is_long and type(holder) is not list:
            return None
        saved = cls(holder, len(holder) - 1 if is_long else 0)
        if is_light and is_heavy(saved._before):
            return _Length(holder) if type(holder) is list else None
        return saved

    def _now(self) -> list[Any]:
        return self.holder[self._start :] if self._start else list(self.holder)

    def changes(self) -> Collection[Any]:
        return () if list(map(id, self._now())) == list(map(id, self._before)) else (None,)

    def restore(self) -> None:
        holder = self.holder
        if self._start:
            # Of a long list only what has been appended can be taken back.
            if len(holder) > self._start and holder[self._start] is self._before[0]:
                del holder[self._start + 1 :]
        elif self.changes():
            holder.clear()
            (holder.update if type(holder) is set else holder.extend)(self._before)

    def take_back(self, rows: Collection[int]) -> list[Later]:
        """A list that was empty may be one which the loop empties after each call."""
        return super().take_back(rows) if self._before else [partial(self._remove, self._now())]

    def has_grown(self) -> bool:
        before, now = self._before, self._now()
        return type(self.holder) is list and len(now) > len(before) and all(map(is_, before, now))

    def _remove(self, entries: list[Any]) -> None:
        if list(map(id, self._now())) == list(map(id, entries)):
            self.restore()

    def forget_first_run(self) -> bool:
        before, now = self._before, self._now()
        added = now[len(before) :]
        if not self.has_grown() or len(added) > len(before):
            return False
        if not all(map(may_be_repeated, before[-len(added) :], added)):
            return False
        del before[-len(added) :]
        return True

    def is_spoilt(self) -> bool:
        return badness(self._new_arrays()) > 0

    def has_new_arrays(self) -> bool:
        return bool(self._new_arrays())

    def _new_arrays(self) -> list[Any]:
        known = set(map(id, self._before))
        return [each for each in self._now() if id(each) not in known and is_array(each)]


class _Length(Saved):
    """For a list whose entries are too heavy to hold. What is appended can be taken back."""

    kind = "list"

    def __init__(self, holder: list[Any]) -> None:
        self.holder, self._before = holder, len(holder)

    def changes(self) -> Collection[Any]:
        return (None,) if len(self.holder) > self._before else ()

    def restore(self) -> None:
        del self.holder[self._before :]

    def has_grown(self) -> bool:
        return bool(self.changes())

    def has_new_arrays(self) -> bool:
        return any(map(is_array, self.holder[self._before :]))


class _Values(Saved):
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


class _Array(Saved):
    def __init__(self, holder: Any) -> None:
        self.holder, self.size, self._before = holder, holder.size, holder.copy()

    def changes(self) -> Collection[Any]:
        return () if np.array_equal(self.holder, self._before, equal_nan=True) else (None,)

    def restore(self) -> None:
        if self.holder.shape == self._before.shape and self.changes():
            self.holder[...] = self._before

    def is_spoilt(self) -> bool:
        return badness([self.holder]) > badness([self._before])


class _Stream(Saved):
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
