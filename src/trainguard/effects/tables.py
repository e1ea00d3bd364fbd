"""Saves the attributes of an object, or the keys of a dict."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from .holders import entries_of
from .kinds import DATA, are_comparable, badness, has_rows, is_cache, is_heavy, is_meter
from .saved import Later, Saved

_ABSENT: Any = object()


class SavedTable(Saved):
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


class SavedHooks(SavedTable):
    def _is_data(self, entry: tuple[Any, Any]) -> bool:
        return True
