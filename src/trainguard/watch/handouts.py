"""Recognises, in the arguments of a call, the batches that the loaders have handed out.

This is the tracker's index. It refers to tensors weakly, so it keeps no batch alive.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import filterfalse
from operator import attrgetter, is_
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .. import tree
from ..compat.tensors import write_counts
from .marks import Mark, marks_of

Info = TypeVar("Info")
# How far a loop may read ahead and still have its moved or repacked batches recognised.
_MOST_IN_FLIGHT = 64
shape_of, _source_of = attrgetter("shape"), attrgetter("source")
_referent = weakref.ref.__call__


class Handout(Generic[Info]):
    # The loss functions that have been called on it, and whether any such call was certain.
    used_by: tuple[int, ...] = ()
    confirmed = False
    # Only a batch in an unknown layout has them.
    marks: Sequence[Mark] = ()

    def __init__(self, info: Info, source: object, paths: Any, tensors: Sequence[Tensor]) -> None:
        self.info, self.source = info, source
        self.tensors: list[weakref.ref[Tensor]] = []
        # The path of its first tensor within the batch.
        self.first_path: tree.Path = paths[0] if paths else ()
        self.shapes: list[torch.Size] = list(map(shape_of, tensors))
        # How often its tensors had been written to when the loader checked it.
        self.writes = write_counts(tensors)

    def path_within(self, at: tree.Path, own: tree.Path | None = None) -> tree.Path | None:
        """Where it is among the arguments, if its first tensor is `at` there, and in its place.

        `own` is the path within the batch of another tensor to go by.
        """
        own = self.first_path if own is None else own
        outer = at[: len(at) - len(own)]
        return outer if len(outer) >= 2 and at[len(outer) :] == own else None

    def is_alive(self) -> bool:
        return any(reference() is not None for reference in self.tensors)

    def was_altered(self) -> bool:
        """Whether it was changed in place. All its tensors must be alive."""
        tensors: list[Any] = [each() for each in self.tensors]
        return write_counts(tensors) != self.writes

    def is_within(self, given: dict[int, tree.Path]) -> bool:
        """Whether all its tensors are among those whose `id` is a key of `given`."""
        return bool(self.tensors) and given.keys() >= {id(each()) for each in self.tensors}


class Handouts(Generic[Info]):
    def __init__(self) -> None:
        # Oldest first. A batch stays until it has been used and its loader has moved on.
        # A prefetcher may fetch on its own thread, so this tuple is replaced and never changed.
        self.in_flight: tuple[Handout[Info], ...] = ()
        self._lock = threading.Lock()
        # For each live tensor: its latest batch, and whether no other batch had it too.
        self._by_tensor: dict[int, tuple[Handout[Info], bool]] = {}
        self.batch_types: set[type] = set()
        self._ended: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, info: Info, source: object, batch: Any, is_unknown: bool) -> None:
        found = tree.find_tensors(batch)
        paths, tensors = zip(*found) if found else ((), ())
        handout, index = Handout(info, source, paths, tensors), self._by_tensor
        if is_unknown:
            handout.marks = marks_of(found)
        for tensor in tensors:
            key = id(tensor)
            # A tensor leaves the index when it is freed, and that takes no Python call.
            handout.tensors.append(weakref.ref(tensor, partial(index.pop, key)))
            index[key] = handout, key not in index or index[key] == (handout, True)
        with self._lock:
            kept = filterfalse(self._done_with(source).__contains__, self.in_flight)
            self.in_flight = (*kept, handout)[-_MOST_IN_FLIGHT:]
        self.batch_types.add(type(batch))

    def _done_with(self, source: object) -> list[Handout[Info]]:
        """The loop has asked this loader for more, so it is done with the batches it has used."""
        used = []
        for each in self.in_flight:
            used += [each] if each.source is source and each.used_by else []
        # The latest guess may have been one batch early, so that batch stays a candidate.
        return used if not used or used[-1].confirmed else used[:-1]

    def exactly(self, tensors: Sequence[Tensor], function: int) -> Handout[Info] | None:
        """The oldest batch that is new to this function, and has these tensors and no others."""
        for each in self.in_flight if tensors else ():
            is_open = len(each.tensors) == len(tensors) and function not in each.used_by
            if is_open and all(map(is_, map(_referent, each.tensors), tensors)):
                return each
        return None

    def within_reach(self) -> list[Handout[Info]]:
        """Those in flight, but for the one that a loader which reads ahead is still holding."""
        in_flight = self.in_flight
        latest: dict[Any, Handout[Info]] = dict(zip(map(_source_of, in_flight), in_flight))
        for source, each in latest.items():
            if source.is_read_ahead and source not in self._ended and not each.used_by:
                in_flight = tuple(filterfalse([each].__contains__, in_flight))
        return list(in_flight)

    def start_epoch(self, source: object, is_done: Callable[[Info], bool]) -> None:
        """A loop that left an epoch early, of this loader or another, has left its batches too."""
        self._drop([each for each in self.in_flight if each.used_by and is_done(each.info)])
        if source not in self._ended:
            self._drop([each for each in self.in_flight if each.source is source])
        self._ended.discard(source)

    def end_epoch(self, source: object) -> None:
        """A prefetcher may still hold the last batches, so the unused ones stay in flight."""
        self._ended.add(source)
        self._drop(self._done_with(source))

    def is_over(self, source: Any) -> bool:
        """Whether a loader that reads ahead has ended, and its last batch has been used."""
        if source is None or not source.is_read_ahead or source not in self._ended:
            return False
        return all(each.used_by for each in self.in_flight if each.source is source)

    def use(self, info: Info, function: int, certain: bool) -> None:
        in_flight = self.in_flight
        for place, handout in enumerate(in_flight):
            if handout.info is info:
                handout.used_by += () if function in handout.used_by else (function,)
                # Loops take a loader's batches in order, so earlier ones were used or passed over.
                if certain and place and not handout.confirmed:
                    self._drop([e for e in in_flight[:place] if e.source is handout.source])
                handout.confirmed |= certain
                return

    def rebind(self, handout: Handout[Info], info: Info) -> None:
        handout.info = info

    def whole(self, given: dict[int, tree.Path], function: int) -> list[Handout[Info]]:
        """The batches all of whose tensors were passed. `given` is keyed by their `id`."""
        found = []
        for latest in {entry[0]: 0 for entry in map(self._by_tensor.get, given) if entry}:
            if latest.is_within(given):
                # A loader may yield the same tensors again, and a loop takes them in order.
                first = latest.tensors[0]()
                same = (h for h in self.in_flight if h.tensors and h.tensors[0]() is first)
                unused = (h for h in same if function not in h.used_by and h.is_within(given))
                found.append(next(unused, latest))
        return found

    def still_held(self) -> list[Handout[Info]]:
        """Those in flight, and then those whose tensors the loop has kept, as `cycle` does."""
        kept = (handout for handout, _ in list(self._by_tensor.values()))
        return list(dict.fromkeys((*self.in_flight, *kept)))

    def owners(self, tensors: Iterable[Tensor]) -> list[Handout[Info]]:
        """The batches that any of these tensors belongs to, and belongs to alone."""
        known = (self._by_tensor.get(id(tensor)) for tensor in tensors)
        return list(dict.fromkeys(entry[0] for entry in known if entry is not None and entry[1]))

    def _drop(self, handouts: Sequence[Handout[Info]]) -> None:
        if handouts:
            with self._lock:
                self.in_flight = tuple(filterfalse(handouts.__contains__, self.in_flight))
