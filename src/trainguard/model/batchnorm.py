"""Saves and restores BatchNorm statistics, in a fixed number of ops however many there are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..device import Flag, all_of, number, read, to_device_of
from ..incidents.findings import Finding
from ..incidents.text import some

# Each protected buffer, and its value in a new module.
_INITIAL = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}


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
        self._buffers: list[Tensor] = []
        self._addresses: list[object] = []
        self._groups: list[_Group] = []
        # The statistics as the guard last saw them, and their write count at that time.
        self._seen: dict[_Group, Tensor] = {}
        self._seen_writes: int | None = None
        # A finite state to go back to, if a forward pass that no guard saw spoils them.
        self._fallback: Snapshot = {}
        self.before_forward()

    def before_forward(self) -> Snapshot:
        """The state to restore if the coming forward pass is bad. It is always finite."""
        self._regroup()
        snapshot = {group: torch.cat(group.views) for group in self._groups}
        if snapshot and not self._unchanged():
            # The user may have run the model before calling the loss function.
            finite = statistics_are_finite(largest_values(snapshot))
            snapshot = {g: _either(finite, flat, self._earlier(g)) for g, flat in snapshot.items()}
        self._fallback, self._seen, self._seen_writes = snapshot, {}, None
        return snapshot

    def after_forward(self) -> dict[_Group, Tensor]:
        """The floating-point statistics as they are now."""
        self._seen = {group: torch.cat(group.views) for group in self._groups if group.is_float}
        self._seen_writes = self.write_count()
        return dict(self._seen)

    def restore(self, snapshot: Snapshot, when: Flag = True) -> None:
        if when is False:
            return
        if not self._unchanged():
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

    def write_count(self) -> int:
        """It changes when BatchNorm runs in training, or a checkpoint is loaded."""
        return sum(compat.write_counts(self._buffers))

    def _unchanged(self) -> bool:
        return self._shows_writes and self._seen_writes == self.write_count()

    def _earlier(self, group: _Group) -> Tensor:
        for old, flat in self._fallback.items():
            # A large model may have been built without memory, and so without values.
            if (old.places, old.sizes) == (group.places, group.sizes) and not flat.is_meta:
                return flat.to(group.views[0])
        return group.initial()

    def _regroup(self) -> None:
        buffers = [buffers[key] for _, buffers, key in self._slots]
        # `model.to` and the like put the buffers somewhere else.
        self._buffers = [buffer for buffer in buffers if type(buffer) is Tensor]
        addresses: list[object] = list(map(Tensor.data_ptr, self._buffers))
        if addresses == self._addresses:
            return
        members: dict[object, list[tuple[str, str, Tensor]]] = {}
        for (module, _, name), buffer in zip(self._slots, buffers):
            if type(buffer) is Tensor:
                members.setdefault((buffer.device, buffer.dtype), []).append((module, name, buffer))
        # A view that is made in inference mode could not be written to in training.
        with torch.inference_mode(False):
            self._groups = [_Group(each) for each in members.values()]
        self._addresses, self._seen_writes = addresses, None


def largest_values(snapshot: Snapshot) -> list[Tensor]:
    """For each group, one number that is finite only if all its statistics are."""
    return [
        torch.linalg.vector_norm(flat, math.inf, keepdim=True)
        for group, flat in snapshot.items()
        if group.is_float
    ]


def statistics_are_finite(largest: Sequence[Any]) -> Flag:
    """It takes `largest_values` as tensors, or as the host's copy of them."""
    return all_of([number(value) < math.inf for value in largest]) if largest else True


def bad_statistics(snapshot: Snapshot) -> Finding:
    modules: dict[str, None] = {}
    for group, values in zip(snapshot, read(list(snapshot.values()))):
        parts = torch.from_numpy(values).split(group.sizes)
        bad = (place for place, part in zip(group.places, parts) if not part.isfinite().all())
        modules.update(dict.fromkeys(module for module, _ in bad))
    return Finding(
        "non-finite-buffer",
        f"the running statistics of {some(modules)} are non-finite.",
        "repaired",
        wording={"repaired": "Restored the statistics."},
        module=next(iter(modules), None),
        details={"modules": list(modules)},
    )


def _either(condition: Flag, if_true: Tensor, if_false: Tensor) -> Tensor:
    if isinstance(condition, Tensor):
        return torch.where(to_device_of(condition, if_true), if_true, if_false)
    return if_true if condition else if_false
