"""Saves and restores BatchNorm statistics, in a fixed number of ops however many there are."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from operator import attrgetter, getitem, is_
from typing import Any

import torch
from torch import Tensor, nn

from ... import compat
from ...device import Flag, all_of, number, to_device_of

# Each protected buffer, and its value in a new module.
_INITIAL = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}
_views_of, _is_float = attrgetter("views"), attrgetter("is_float")
_largest = partial(torch.linalg.vector_norm, ord=math.inf, keepdim=True)


class _Group:
    """The buffers of one device and dtype, which one `cat` joins."""

    def __init__(self, members: list[tuple[str, str, Tensor]]) -> None:
        self.places = [(module, name) for module, name, _ in members]
        # Writing through `.data` does not upset a backward pass that still needs the buffer.
        self.views = [buffer.data.view(-1) for _, _, buffer in members]
        self.sizes = [len(view) for view in self.views]
        self.is_float = self.views[0].is_floating_point()

    @cached_property
    def staging(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Room for all the buffers, and its part for each."""
        with torch.inference_mode(False):
            flat = self.views[0].new_empty(sum(self.sizes))
            return flat, tuple(flat.split(self.sizes))

    def initial(self) -> Tensor:
        names = (name for _, name in self.places)
        return torch.cat([torch.full_like(v, _INITIAL[n]) for v, n in zip(self.views, names)])


Snapshot = Mapping[_Group, Tensor]


class BatchNormStatistics:
    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        owners = [(n, m) for n, m in modules if "running_var" in compat.buffers_of(m)]
        self._slots = [
            (name, buffers, key)
            for name, module in owners
            for key in _INITIAL
            if key in (buffers := compat.buffers_of(module))
        ]
        self._shows_writes = all(compat.counts_batches(module) for _, module in owners)
        self._tables = [table for _, table, _ in self._slots]
        self._keys = [key for _, _, key in self._slots]
        # What the slots held, the plain tensors among that, and those that count their writes.
        self._found: list[Any] = [self] * len(self._slots)
        self._buffers: list[Tensor] = []
        self._counted: list[Tensor] = []
        self._addresses: list[object] = []
        self._groups: list[_Group] = []
        # The statistics as the guard last saw them, and their write count at that time.
        self._seen: dict[_Group, Tensor] = {}
        self._seen_writes: int | None = None
        # A finite state to go back to, if a forward pass that no guard saw spoils them.
        self._fallback: Snapshot = {}

    def covers_same_as(self, other: BatchNormStatistics) -> bool:
        own, theirs = ([(n, id(b), k) for n, b, k in each._slots] for each in (self, other))
        return own == theirs

    def before_forward(self) -> Snapshot:
        """The state to restore if the coming forward pass is bad. It is always finite."""
        if not self._slots:
            return {}
        # `model.to` and the like put the buffers somewhere else.
        buffers = list(map(getitem, self._tables, self._keys))
        is_same = all(map(is_, buffers, self._found))
        if not is_same or list(map(Tensor.data_ptr, self._buffers)) != self._addresses:
            self._regroup(buffers)
        snapshot = dict(zip(self._groups, map(torch.cat, map(_views_of, self._groups))))
        if snapshot and not (self._shows_writes and self._seen_writes == self.write_count()):
            # The user may have run the model before calling the loss function.
            finite = statistics_are_finite(largest_values(snapshot))
            snapshot = {g: _either(finite, flat, self._earlier(g)) for g, flat in snapshot.items()}
        self._fallback, self._seen, self._seen_writes = snapshot, {}, None
        return snapshot

    def after_forward(self) -> dict[_Group, Tensor]:
        """The floating-point statistics as they are now."""
        if not self._slots:
            return {}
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
            flat, parts = group.staging
            if isinstance(when, Tensor):
                now = self._seen[group] if group in self._seen else torch.cat(group.views)
                torch.where(to_device_of(when, old), old, now, out=flat)
            else:
                flat.copy_(old)
            compat.copy_each(group.views, parts)
            self._seen[group] = flat

    def restore_if_run_again(self, snapshot: Snapshot, when: Flag) -> Callable[[], None]:
        """What to call after a backward pass, in which checkpointing may run the model again."""
        writes = self.write_count()
        return lambda: self.restore(snapshot, self.write_count() != writes and when)

    def write_count(self) -> int:
        """It changes when BatchNorm runs in training, or a checkpoint is loaded."""
        return sum(map(compat.plain_write_count, self._counted))

    def _earlier(self, group: _Group) -> Tensor:
        for old, flat in self._fallback.items():
            # A large model may have been built without memory, and so without values.
            if (old.places, old.sizes) == (group.places, group.sizes) and not flat.is_meta:
                return flat.to(group.views[0])
        return group.initial()

    def _regroup(self, found: list[Any]) -> None:
        self._found, self._buffers = found, [each for each in found if type(each) is Tensor]
        self._counted = [each for each in self._buffers if not each.is_inference()]
        addresses: list[object] = list(map(Tensor.data_ptr, self._buffers))
        if addresses == self._addresses:
            return
        members: dict[object, list[tuple[str, str, Tensor]]] = {}
        for module, own, name in self._slots:
            if type(buffer := own[name]) is Tensor:
                members.setdefault((buffer.device, buffer.dtype), []).append((module, name, buffer))
        # A view that is made in inference mode could not be written to in training.
        with torch.inference_mode(False):
            self._groups = [_Group(each) for each in members.values()]
        self._addresses, self._seen_writes = addresses, None


def largest_values(snapshot: Snapshot) -> list[Tensor]:
    """For each group, one number that is finite only if all its statistics are."""
    return list(map(_largest, map(snapshot.__getitem__, filter(_is_float, snapshot))))


def statistics_are_finite(largest: Sequence[Any]) -> Flag:
    """It takes `largest_values` as tensors, or as the host's copy of them."""
    return all_of([number(value) < math.inf for value in largest]) if largest else True


def _either(condition: Flag, if_true: Tensor, if_false: Tensor) -> Tensor:
    if isinstance(condition, Tensor):
        return torch.where(to_device_of(condition, if_true), if_true, if_false)
    return if_true if condition else if_false
