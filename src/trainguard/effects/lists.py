"""Saves the entries of a list, a deque or a set."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from operator import is_
from typing import Any

from .kinds import badness, is_array, is_heavy, may_be_repeated
from .saved import Later, Saved

# Of a longer list, a clean step keeps only the end.
_LONGEST_LIST = 1000


class SavedEntries(Saved):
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
