"""Recognises, in the arguments of a call, the batches that the loaders have handed out.

This is the tracker's index. It refers to tensors weakly, so it keeps no batch alive.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from . import compat, tree

Info = TypeVar("Info")
# How far a loop may read ahead and still have its moved or repacked batches recognised.
_MOST_IN_FLIGHT = 64


@dataclass(eq=False)
class Handout(Generic[Info]):
    info: Info
    source: object
    tensors: list[weakref.ref[Tensor]]
    # The path of its first tensor within the batch.
    first_path: tree.Path
    shapes: list[torch.Size]
    # How often its tensors had been written to when the loader checked it.
    writes: int
    # The loss functions that have been called on it, and whether any such call was certain.
    used_by: set[int] = field(default_factory=set)
    confirmed: bool = False

    def is_alive(self) -> bool:
        return any(reference() is not None for reference in self.tensors)

    def was_altered(self) -> bool:
        """Whether it was changed in place. All its tensors must be alive."""
        tensors: list[Any] = [each() for each in self.tensors]
        return sum(compat.write_counts(tensors)) != self.writes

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

    def add(self, info: Info, source: object, batch: Any) -> None:
        self._moved_on(source)
        found = tree.find_tensors(batch)
        index, tensors, own = self._by_tensor, [tensor for _, tensor in found], weakref.ref(self)
        handout = Handout(
            info,
            source,
            [weakref.ref(t, partial(_forget, own, id(t))) for t in tensors],
            found[0][0] if found else (),
            [tensor.shape for tensor in tensors],
            sum(compat.write_counts(tensors)),
        )
        for key in set(map(id, tensors)):
            index[key] = handout, key not in index
        with self._lock:
            self.in_flight = (*self.in_flight, handout)[-_MOST_IN_FLIGHT:]
        self.batch_types.add(type(batch))

    def _moved_on(self, source: object) -> None:
        """The loop has asked this loader for more, so it is done with the batches it has used."""
        used = [each for each in self.in_flight if each.source is source and each.used_by]
        # The latest guess may have been one batch early, so that batch stays a candidate.
        self._drop(used if not used or used[-1].confirmed else used[:-1])

    def start_epoch(self, source: object) -> None:
        """A loop that left the last epoch early has left its batches too."""
        if source not in self._ended:
            self._drop([each for each in self.in_flight if each.source is source])
        self._ended.discard(source)

    def end_epoch(self, source: object) -> None:
        """A prefetcher may still hold the last batches, so the unused ones stay in flight."""
        self._ended.add(source)
        self._moved_on(source)

    def use(self, info: Info, function: int, certain: bool) -> None:
        in_flight = self.in_flight
        handout = next((each for each in in_flight if each.info is info), None)
        if handout is None:
            return
        handout.used_by.add(function)
        if certain and not handout.confirmed:
            handout.confirmed = True
            # Loops take a loader's batches in order, so the earlier ones were used or passed over.
            earlier = takewhile(lambda each: each is not handout, in_flight)
            self._drop([each for each in earlier if each.source is handout.source])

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

    def owners(self, tensors: Iterable[Tensor]) -> list[Handout[Info]]:
        """The batches that any of these tensors belongs to, and belongs to alone."""
        known = (self._by_tensor.get(id(tensor)) for tensor in tensors)
        return list(dict.fromkeys(entry[0] for entry in known if entry is not None and entry[1]))

    def _drop(self, handouts: Sequence[Handout[Info]]) -> None:
        if handouts:
            with self._lock:
                self.in_flight = tuple(each for each in self.in_flight if each not in handouts)


def _forget(owner: weakref.ref[Handouts[Any]], key: int, tensor: object) -> None:
    handouts = owner()
    if handouts is not None:
        handouts._by_tensor.pop(key, None)
