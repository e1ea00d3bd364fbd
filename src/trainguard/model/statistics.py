"""Saves and restores BatchNorm statistics, in a fixed number of ops however many there are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from .. import compat
from ..device import Flag, to_device_of

_NAMES = ("running_mean", "running_var", "num_batches_tracked")


@dataclass
class _Group:
    """The buffers of one device and float type, all seen as float32 so that one `cat` takes them.

    The views go through `.data`, so that writing to them does not upset a pending backward pass.
    Types narrower than float32 are seen as bytes.
    """

    dtype: torch.dtype
    views: list[Tensor] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    # The module of each float buffer. These come first, and the counters after them.
    owners: list[str] = field(default_factory=list)

    @cached_property
    def staging(self) -> tuple[Tensor, Sequence[Tensor]]:
        """Room for all the buffers, and its part for each."""
        with torch.inference_mode(False):
            flat = self.views[0].new_empty(sum(self.sizes))
            return flat, flat.split(self.sizes)

    def add(self, buffer: Tensor, owner: str | None) -> None:
        seen_as = torch.float32 if torch.finfo(self.dtype).bits >= 32 else torch.uint8
        self.views.append(buffer.data.view(-1).view(seen_as))
        self.sizes.append(len(self.views[-1]))
        if owner is not None:
            self.owners.append(owner)

    def floats(self, flat: Tensor) -> Tensor:
        # Seen as float32, a counter is finite for two billion steps, and so can stay in.
        if self.dtype == torch.float32:
            return flat
        return flat[: sum(self.sizes[: len(self.owners)])].view(self.dtype)


class Snapshot:
    def __init__(self, groups: list[_Group]) -> None:
        self._groups = groups
        self._flats = [torch.cat(group.views) for group in groups]

    def __bool__(self) -> bool:
        return bool(self._groups)

    def again(self) -> Snapshot:
        """The same buffers as they are now."""
        return Snapshot(self._groups)

    def totals(self) -> list[Tensor]:
        """For each group, one number that is finite only if all its statistics are."""
        return [
            group.floats(flat).sum(0, keepdim=True, dtype=torch.float32)
            for group, flat in zip(self._groups, self._flats)
        ]

    def non_finite_modules(self) -> list[str]:
        names = []
        for group, flat in zip(self._groups, self._flats):
            for owner, part in zip(group.owners, flat.cpu().split(group.sizes)):
                if not part.view(group.dtype).isfinite().all():
                    names.append(owner)
        return list(dict.fromkeys(names))

    def restore(self, unless: Flag = False, present: Snapshot | None = None) -> None:
        """`present` saves reading the buffers again."""
        if unless is True:
            return
        now = self._flats if unless is False else (present or self.again())._flats
        for group, old, new in zip(self._groups, self._flats, now):
            flat, parts = group.staging
            if isinstance(unless, Tensor):
                torch.where(to_device_of(unless, old), new, old, out=flat)
            else:
                flat.copy_(old)
            compat.copy_each(group.views, parts)


class Statistics:
    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        self._slots = [
            (name, buffers, key)
            for name, module in modules
            if "running_var" in (buffers := compat.buffers_of(module))
            for key in _NAMES
            if key in buffers
        ]
        self._addresses: list[object] = []
        self._groups: list[_Group] = []

    def snapshot(self) -> Snapshot:
        buffers = [buffers[key] for _, buffers, key in self._slots]
        # `model.to` and the like put the buffers somewhere else.
        addresses: list[object] = [b.data_ptr() if type(b) is Tensor else None for b in buffers]
        if addresses != self._addresses:
            self._addresses, self._groups = addresses, self._group(buffers)
        return Snapshot(self._groups)

    def write_count(self) -> int:
        """Changes when BatchNorm runs in training."""
        return sum(
            compat.write_count(counter)
            for _, buffers, key in self._slots
            if key == "num_batches_tracked" and (counter := buffers[key]) is not None
        )

    def _group(self, buffers: list[Tensor | None]) -> list[_Group]:
        present = [(slot[0], b) for slot, b in zip(self._slots, buffers) if type(b) is Tensor]
        groups: dict[tuple[torch.device, torch.dtype], _Group] = {}
        for owner, buffer in present:
            if buffer.is_floating_point():
                group = groups.setdefault((buffer.device, buffer.dtype), _Group(buffer.dtype))
                group.add(buffer, owner)
        for _, buffer in present:
            home = next((g for (device, _), g in groups.items() if device == buffer.device), None)
            if home is not None and not buffer.is_floating_point():
                home.add(buffer, None)
        return list(groups.values())
