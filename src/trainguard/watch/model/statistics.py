"""Saves and restores running statistics, in a fixed number of ops however many there are.

They are BatchNorm's, and any other buffer that a forward pass is seen to change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from operator import attrgetter, getitem, is_
from typing import Any

import torch
from torch import Tensor, nn

from ...compat.modules import buffers_of, counts_batches
from ...compat.tensors import copy_each, plain_write_count
from ...device import Flag, all_of, number, to_device_of
from .candidates import Candidates, Slot, Undo, is_plain

# Each buffer of BatchNorm, and its value in a new module.
_INITIAL = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}
_views_of, _is_float = attrgetter("views"), attrgetter("is_float")
_get = partial.__call__
# No buffer is this, so a slot that is noted with it gets another look before the next pass.
_UNSEEN = object()
_largest = partial(torch.amax, dim=0, keepdim=True)


class _Group:
    """The buffers of one device and dtype, which one `cat` joins."""

    def __init__(self, slots: list[Slot]) -> None:
        self.places = [(module, key) for module, _, key in slots]
        self.views = [_flat_view(table[key]) for _, table, key in slots]
        # BatchNorm writes in place, and only other buffers are ever replaced by a pass.
        self._others = [
            (at, slot, self.views[at].data_ptr())
            for at, slot in enumerate(slots)
            if slot.key not in _INITIAL
        ]
        self.sizes = [len(view) for view in self.views]
        self.is_float = self.views[0].is_floating_point()

    def follow_replacements(self, to_write: bool = False) -> None:
        """A module may assign a new tensor to its buffer in each pass."""
        for at, (_, table, key), first_address in self._others:
            old, now = self.views[at], table.get(key)
            form = (now.numel(), now.dtype, now.device) if is_plain(now) else None
            if form == (len(old), old.dtype, old.device):
                if to_write and not (now.is_contiguous() and now.data_ptr() == first_address):
                    # The new tensor may be a view of an activation, or of the batch.
                    now = table[key] = now.clone(memory_format=torch.contiguous_format)
                if not now.is_contiguous() or now.data_ptr() != old.data_ptr():
                    self.views[at] = _flat_view(now)

    @cached_property
    def staging(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Room for all the buffers, and its part for each."""
        with torch.inference_mode(False):
            flat = self.views[0].new_empty(sum(self.sizes))
            return flat, tuple(flat.split(self.sizes))


Snapshot = Mapping[_Group, Tensor]


class _BeforePass(dict[_Group, Tensor]):
    # A first pass may fill a buffer once and set a flag, and then the flag must go back too.
    undo: Undo | None = None


class Statistics:
    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        named = [(name, module, buffers_of(module)) for name, module in modules]
        owners = [each for each in named if "running_var" in each[2]]
        self._slots = [Slot(n, own, key) for n, _, own in owners for key in _INITIAL if key in own]
        self._shows_writes = all(counts_batches(module) for _, module, _ in owners)
        self._getters = list(map(_getter, self._slots))
        others = [
            Slot(name, own, key)
            for name, _, own in named
            for key in (own if isinstance(own, dict) else ())
            if key not in _INITIAL or "running_var" not in own
        ]
        self._candidates = Candidates(others, (module for _, module, _ in named))
        # Whether a forward pass has been seen to change any buffer but BatchNorm's.
        self.has_others = False
        self._covered = [(n, id(own), key) for n, own, key in (*self._slots, *others)]
        # What the slots held, the plain tensors among that, and those that count their writes.
        self._found: list[Any] = [_UNSEEN] * len(self._slots)
        self._buffers: list[Tensor] = []
        self._counted: list[Tensor] = []
        self._addresses: list[object] = []
        self._groups: list[_Group] = []
        # The statistics as the guard last saw them, and their write count at that time.
        self._seen: dict[_Group, Tensor] = {}
        self._seen_writes: int | None = None
        # A finite state to go back to, if a forward pass that no guard saw spoils them.
        self._fallback = _BeforePass()

    def covers_same_as(self, other: Statistics) -> bool:
        return self._covered == other._covered

    def before_forward(self, caller: object = None) -> Snapshot:
        """The state to restore if the coming forward pass is bad. It is always finite.

        `caller` is the key of the loss function that makes it.
        """
        if self._candidates.slots:
            for slot, finite_value in self._candidates.before_forward(caller):
                self._adopt(slot, finite_value)
                self._shows_writes = False
        if not self._slots:
            self._fallback = _BeforePass()
            return self._fallback
        # `model.to` and the like put the buffers somewhere else.
        buffers = list(map(_get, self._getters))
        is_same = all(map(is_, buffers, self._found))
        if not is_same or list(map(Tensor.data_ptr, self._buffers)) != self._addresses:
            self._regroup(buffers)
        for group in self._groups if self.has_others else ():
            group.follow_replacements()
        snapshot = _BeforePass(zip(self._groups, map(torch.cat, map(_views_of, self._groups))))
        if snapshot and not (self._shows_writes and self._seen_writes == self.write_count()):
            # The user may have run the model before calling the loss function.
            finite = statistics_are_finite(largest_values(snapshot))
            pairs = snapshot.items()
            snapshot = _BeforePass(
                {g: _either(finite, flat, self._earlier(g)) for g, flat in pairs}
            )
        self._fallback, self._seen, self._seen_writes = snapshot, {}, None
        return snapshot

    def note_finite_state(self) -> None:
        """Leaves a state to go back to, where no forward pass follows."""
        with torch.no_grad():
            self.before_forward()

    def after_forward(self) -> dict[_Group, Tensor]:
        """The floating-point statistics as they are now."""
        if self._candidates.slots:
            changed, undo = self._candidates.after_forward()
            self._fallback.undo = undo or self._fallback.undo
            for slot, before in changed:
                self._adopt(slot, before)
        if not self._slots:
            return {}
        for group in self._groups if self.has_others else ():
            group.follow_replacements()
        floats = list(filter(_is_float, self._groups))
        self._seen = dict(zip(floats, map(torch.cat, map(_views_of, floats))))
        self._seen_writes = self.write_count()
        return dict(self._seen)

    def restore(self, snapshot: Snapshot, when: Flag = True) -> None:
        if when is False:
            return
        if not self._shows_writes or self._seen_writes != self.write_count():
            self._seen = {}
        for group, old in snapshot.items():
            if self.has_others:
                group.follow_replacements(to_write=True)
            flat, parts = group.staging
            if isinstance(when, Tensor):
                now = self._seen[group] if group in self._seen else torch.cat(group.views)
                torch.where(to_device_of(when, old), old, now, out=flat)
            else:
                flat.copy_(old)
            copy_each(group.views, parts)
            self._seen[group] = flat
        undo = getattr(snapshot, "undo", None)
        if undo is not None and when:
            undo.apply()
            self._seen = {}

    def restore_if_run_again(self, snapshot: Snapshot, when: Flag) -> Callable[[], None]:
        """What to call after a backward pass, in which checkpointing may run the model again."""
        writes = self.write_count()
        return lambda: self.restore(snapshot, self.write_count() != writes and when)

    def ids(self) -> set[int]:
        return set(map(id, self._buffers))

    def write_count(self) -> int:
        """It changes when BatchNorm runs in training, or a checkpoint is loaded."""
        return sum(map(plain_write_count, self._counted))

    def _adopt(self, slot: Slot, before: Tensor) -> None:
        """The snapshot of the pass that has just run gets it too, since that pass may be bad."""
        group, self.has_others = _Group([slot]), True
        self._slots.append(slot)
        self._getters.append(_getter(slot))
        self._groups.append(group)
        self._found.append(_UNSEEN)
        self._fallback[group] = before.reshape(-1)

    def _earlier(self, group: _Group) -> Tensor:
        # A large model may have been built without memory, and so without values.
        known = [pair for pair in self._fallback.items() if not pair[1].is_meta]
        for old, flat in known:
            if (old.places, old.sizes) == (group.places, group.sizes):
                return flat.to(group.views[0])
        # The buffers were grouped in another way then, as before one more was seen to change.
        parts = {
            (place, len(part)): part
            for old, flat in known
            for place, part in zip(old.places, flat.split(old.sizes))
        }
        return torch.cat(list(map(partial(_part_for, parts), group.places, group.views)))

    def _regroup(self, found: list[Any]) -> None:
        self._found, self._buffers = found, list(filter(is_plain, found))
        if any(isinstance(each, nn.UninitializedBuffer) for each in found):
            # A lazy module's buffer becomes a tensor in place, so it is looked at until it has.
            self._found = [_UNSEEN] * len(found)
        self._counted = [each for each in self._buffers if not each.is_inference()]
        addresses: list[object] = list(map(Tensor.data_ptr, self._buffers))
        if addresses == self._addresses:
            return
        members: dict[object, list[Slot]] = {}
        for slot, buffer in zip(self._slots, found):
            if is_plain(buffer):
                members.setdefault((buffer.device, buffer.dtype), []).append(slot)
        self._groups = list(map(_Group, members.values()))
        self._addresses, self._seen_writes = addresses, None


def _part_for(earlier: Mapping[Any, Tensor], place: tuple[str, str], view: Tensor) -> Tensor:
    part = earlier.get((place, len(view)))
    return torch.full_like(view, _INITIAL.get(place[1], 0)) if part is None else part.to(view)


def _getter(slot: Slot) -> partial[Any]:
    # TorchScript's tables are no dicts, and cannot lose a buffer.
    return partial(dict.get if isinstance(slot.table, dict) else getitem, slot.table, slot.key)


def _flat_view(buffer: Tensor) -> Tensor:
    """Writing through `.data` does not upset a backward pass that still needs the buffer."""
    # A view that is made in inference mode could not be written to in training.
    with torch.inference_mode(False):
        return buffer.data.reshape(-1)


def largest_values(snapshot: Snapshot) -> list[Tensor]:
    """For each group, its largest value, which is NaN if any is.

    A mask may hold -inf on purpose. Where a mean is -inf, its variance is NaN.
    """
    return list(map(_largest, map(snapshot.__getitem__, filter(_is_float, snapshot))))


def statistics_are_finite(largest: Sequence[Any]) -> Flag:
    """It takes `largest_values` as tensors, or as the host's copy of them."""
    return all_of([number(value) < math.inf for value in largest]) if largest else True


def _either(condition: Flag, if_true: Tensor, if_false: Tensor) -> Tensor:
    if isinstance(condition, Tensor):
        return torch.where(to_device_of(condition, if_true), if_true, if_false)
    return if_true if condition else if_false
