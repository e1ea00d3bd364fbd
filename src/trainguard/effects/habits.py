"""Learns what a loss function changes in each call, and saves just that before the next ones.

A call that is run again can then start from where the first run did. A function that changes
nothing pays only for a look now and then.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from .. import tree
from ..reach import of_other_threads
from . import holders
from .holders import Path, is_metric, is_record
from .kinds import LARGEST, badness, shapes_in
from .saved import Later, Saved
from .saving import save

# The calls in which it looks. They follow no period, so a change in every third call shows too.
FIRST_LOOKS, LATER_LOOKS = frozenset([1, 2, 4, 7, 11, 18, 29, 47, 76, 123, 199, 322, 521]), 997
# Each takes a copy at each step, and a teacher has hundreds.
_MOST_TENSORS = 32
_MOST_SPARE, _MOST_LISTS = 2**20, 16


class Before:
    """What one call may change, as it found it."""

    def __init__(self, saved: dict[Path, Saved]) -> None:
        self.saved = saved

    def restore(self) -> None:
        for each in self._own().values():
            each.restore()

    def take_back_nan(self, rows: Collection[int], with_lists: bool) -> list[Later]:
        """For a skipped call, whose NaN would spoil a running sum or a memory bank for good.

        A sum has its count beside it, and features their labels, so what one object holds goes
        back together. Lists of numbers alone are a log, which is to show a NaN. A metric may
        have counted a NaN as a class, and so goes back in any case.
        """
        own = [(_owner(path, each), each) for path, each in self._own().items()]
        metrics = {owner for owner, each in own if is_metric(each.holder)}
        spoilt = metrics | {owner for owner, each in own if each.is_spoilt()}
        memories = {owner for owner, each in own if owner in spoilt and each.has_new_arrays()}
        later: list[Later] = []
        for owner, each in own:
            is_due = owner in (memories if each.kind == "list" else spoilt)
            if owner in metrics:
                each.restore()
            elif is_due or (with_lists and each.has_grown()):
                later += each.take_back(rows)
        return later

    def left_behind(self) -> dict[Any, Tensor]:
        """The tensors that its tables hold now, such as an output that a callback is to read."""
        tables = ((path, each) for path, each in self._own().items() if each.kind == "table")
        entries = ((path, holders.first_entries(holders.table_of(e.holder))) for path, e in tables)
        return {
            (path, key, inner): tensor
            for path, own in entries
            for key, value in own.items()
            if type(value) in (Tensor, dict, tuple)
            for inner, tensor in tree.find_tensors(value)
            if type(tensor) is Tensor
        }

    def put(self, at: Path, value: Tensor) -> None:
        """`at` is a key of `left_behind`."""
        path, key, inner = at
        table: Any = holders.table_of(self.saved[path].holder)
        table[key] = tree.with_value(table[key], inner, value)

    def restore_totals(self, rows: int) -> None:
        """As `restore`, but an output that has an entry for each row, and would lose one, stays."""
        tables: list[Any] = [
            holders.table_of(each.holder) for each in self._own().values() if each.kind == "table"
        ]
        outputs = [
            (table, key, value)
            for table in tables
            for key, value in holders.first_entries(table).items()
            if any(rows in shape[:2] for shape in shapes_in(value))
        ]
        self.restore()
        for table, key, value in outputs:
            if key in table and shapes_in(table[key]) != shapes_in(value):
                table[key] = value

    def as_now(self) -> Before:
        """The same objects, saved as they are now."""
        pairs = ((path, save(each.holder, None)) for path, each in self.saved.items())
        return Before({path: each for path, each in pairs if each})

    def _own(self) -> dict[Path, Saved]:
        # To put these back would undo the work of another thread.
        shared = of_other_threads()
        return {path: each for path, each in self.saved.items() if id(each.holder) not in shared}


def _owner(path: Path, saved: Saved) -> Path:
    return path if saved.kind == "table" else path[:-1]


def _is_list_of_lists(holder: Any) -> bool:
    is_short = type(holder) is list and len(holder) <= _MOST_LISTS
    return is_short and all(type(each) is list for each in holder)


class Habits:
    """It keeps paths and no object, so it holds nothing alive, and follows a meter that is new."""

    def __init__(self) -> None:
        # For each object that has changed, the keys of it that have.
        self.paths: dict[Path, set[Any]] = {}
        # The small tensors that did not change in the last look, as they were then.
        self._spares: dict[Path, Tensor] = {}
        # What a skipped call has left for the loop to read, which goes before the next call.
        self.later: list[Later] = []

    def save(self, roots: Mapping[Any, Any], looks: bool, others: Collection[int]) -> Before:
        """If it `looks`, it saves all within reach. `others` are the ids of the statistics."""
        while self.later:
            self.later.pop()()
        known: dict[Path, Mapping[Any, Any]] = {}
        found = {path: holders.at(roots, path, known) for path in self.paths}
        for path, holder in list(found.items()):
            # Each call changes other meters of a table that has one for each speaker.
            if isinstance(holder, dict) and is_record(next(iter(dict.values(holder)), None)):
                entries = holders.first_entries(holder).items()
                found.update(((*path, key), each) for key, each in entries if is_record(each))
        if looks:
            ids = set(map(id, found.values()))
            found.update(pair for pair in holders.walk(roots) if id(pair[1]) not in ids)
        saved, room = {}, LARGEST
        for path, holder in found.items():
            if id(holder) in others:
                self.paths.pop(path, None)
            elif each := save(holder, room, self.paths.get(path, ())):
                saved[path], room = each, room - each.size
        return Before(saved)

    def learn(self, before: Before, is_complete: bool) -> None:
        """After a call for which it has looked. If that `is_complete`, the unchanged is let go."""
        tensors = 0
        for path, each in before.saved.items():
            keys = each.changes()
            tensors += bool(each.size and (keys or path in self.paths))
            if keys and (tensors <= _MOST_TENSORS or not each.size):
                self.paths.setdefault(path, set()).update(key for key in keys if type(key) is str)
                table = before.saved.get(path[:-1])
                if is_record(each.holder) and table and isinstance(table.holder, dict):
                    self.paths.setdefault(path[:-1], set())
                elif table and _is_list_of_lists(table.holder):
                    # With one list for each loader, the call that adds to another may get no look.
                    for place in range(len(table.holder)):
                        self.paths.setdefault((*path[:-1], place), set())
        spares = ((path, each.tensor) for path, each in before.saved.items())
        floats = [(path, t) for path, t in spares if t is not None and t.is_floating_point()]
        floats = [pair for pair in floats if not self._is_followed(pair[0])]
        floats.sort(key=lambda pair: pair[1].numel())
        sizes = accumulate(tensor.numel() for _, tensor in floats)
        self._spares = dict(pair for pair, size in zip(floats, sizes) if size <= _MOST_SPARE)
        if is_complete:
            before.saved = {
                path: each
                for path, each in before.saved.items()
                if path in self.paths or (path[:-1] in self.paths and is_record(each.holder))
            }

    def use_spares(self, roots: Mapping[Any, Any]) -> None:
        """After a bad loss. A tensor may have taken in its NaN the first time that it changed."""
        known: dict[Path, Mapping[Any, Any]] = {}
        for path, spare in self._spares.items():
            # Any other argument may hold this call's own data, which no earlier value may replace.
            is_state = isinstance(roots.get(path[0]), nn.Module) or path[0] == "function"
            now: Any = holders.at(roots, path, known) if is_state else None
            fits = isinstance(now, Tensor) and not now.requires_grad and now.shape == spare.shape
            if fits and not self._is_followed(path) and badness([now]) > badness([spare]):
                now.data = spare.to(now, copy=True)
                self.paths[path] = set()

    def _is_followed(self, path: Path) -> bool:
        """A tensor that each call replaces is saved with its owner, and a spare would be stale."""
        return path in self.paths or path[-1] in self.paths.get(path[:-1], ())
