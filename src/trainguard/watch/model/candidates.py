"""Finds the buffers that a forward pass changes, such as a codebook's."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.tensors import plain_write_count, write_count
from ...device import read_lists
from ...effects.kinds import LARGEST

# A cache may be written in each pass, so each buffer's values are compared only so often.
_MOST_COMPARISONS = 3
_TYPES: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A queue's pointer, or a flag, must go back together with the values.
_TYPES += (torch.bool, torch.uint8, torch.int32, torch.int64)


class Slot(NamedTuple):
    """Where a buffer is kept. `module` is the name of its module."""

    module: str
    table: Any
    key: str


def is_plain(buffer: Any) -> bool:
    return type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.requires_grad


class Undo(NamedTuple):
    """What one pass has changed, with the values from before it."""

    buffers: list[tuple[Slot, Tensor]]
    attributes: list[tuple[dict[str, Any], str, Any]]

    def apply(self) -> None:
        for (_, table, key), before in self.buffers:
            if not is_plain(now := table.get(key)) or _form(now) != _form(before):
                table[key] = before.clone()
            elif not torch.equal(now, before):
                now.data = before.clone()
        for attributes, name, value in self.attributes:
            attributes[name] = value


class Candidates:
    """A write through `.data` shows only in the values, so the first pass compares all of those.

    After that, a buffer is compared again only if a pass has been seen to write or replace it.
    """

    def __init__(self, slots: Iterable[Slot], modules: Iterable[torch.nn.Module]) -> None:
        every = [s for s in slots if _may_come(s.table[s.key]) or _may_count(s.table[s.key])]
        # A model whose other buffers are all indexes or flags has nothing that could turn NaN.
        has_floats = any(_may_come(b := s.table[s.key]) or b.is_floating_point() for s in every)
        self.slots = every if has_floats else []
        self._tables = [slot.table for slot in self.slots]
        self._keys = [slot.key for slot in self.slots]
        # These three go by the index of the slot.
        self._comparisons = [0] * len(self.slots)
        self._due = set(range(len(self.slots)))
        self._copies: dict[int, Tensor] = {}
        # The copies of those that the first pass has left alone, until the next round begins.
        self._unchanged: dict[int, Tensor] = {}
        self._before: tuple[list[Any], list[int]] = [], []
        self._after: tuple[list[Any], list[int]] = [], []
        # A round lasts until a function is called again, since a GAN has two for each batch.
        self._callers: set[object] = set()
        # Those that were changed outside any pass, in the last round and in this one.
        self._between: tuple[set[int], set[int]] = set(), set()
        self._modules = list(map(weakref.ref, modules)) if self.slots else []
        self._flags: list[tuple[dict[str, Any], str, Any]] = []

    def before_forward(self, caller: object) -> list[tuple[Slot, Tensor]]:
        """Those that the loop itself updates between its calls, each with its finite value."""
        (earlier, writes), (buffers, now) = self._after, self._look()
        self._before, self._after = (buffers, now), ([], [])
        if earlier and not (all(map(is_, earlier, buffers)) and writes == now):
            self._between[1].update(_touched(earlier, writes, buffers, now))
        adopted = self._after_round(buffers) if caller in self._callers else []
        self._callers.add(caller)
        if self._due and torch.is_grad_enabled():
            due = (at for at in self._due if _may_count(buffers[at]) and not buffers[at].is_meta)
            self._copies, self._due = {at: buffers[at].clone() for at in due}, set()
            self._flags = [
                (vars(module), name, value)
                for module in (each() for each in self._modules)
                if module is not None
                for name, value in vars(module).items()
                if isinstance(value, int) and name != "training"
            ]
        return adopted

    def _after_round(self, buffers: list[Any]) -> list[tuple[Slot, Tensor]]:
        (earlier, touched), adopted = self._between, []
        self._between, self._callers = (touched, set()), set()
        # Loading a checkpoint writes to every buffer, but not in two rounds in a row.
        for at in touched & earlier:
            is_open = self._comparisons[at] < _MOST_COMPARISONS and _may_count(buffers[at])
            if is_open and buffers[at].isfinite().all():
                self._comparisons[at] = _MOST_COMPARISONS
                adopted.append((self.slots[at], buffers[at].clone()))
        if self._unchanged:
            # The loop may run the model outside the loss function, and write through `.data`.
            self._copies, self._unchanged = self._unchanged, {}
            adopted += self._compare(buffers, in_pass=False)[0]
        return adopted

    def after_forward(self) -> tuple[list[tuple[Slot, Tensor]], Undo | None]:
        """Those that have now been seen to change, each with its finite value before the pass."""
        (earlier, writes), (buffers, now), self._before = self._before, self._look(), ([], [])
        found = self._compare(buffers, in_pass=True) if self._copies else ([], None)
        if earlier and not (all(map(is_, earlier, buffers)) and writes == now):
            every = _touched(earlier, writes, buffers, now)
            for at in every:
                if earlier[at] is None and is_plain(buffers[at]) and buffers[at].isnan().any():
                    # The first pass has filled it from a bad batch, so the next one fills it again.
                    self._tables[at][self._keys[at]] = buffers[at] = None
            self._due.update(at for at in every if self._comparisons[at] < _MOST_COMPARISONS)
        self._after = buffers, now
        return found

    def _look(self) -> tuple[list[Any], list[int]]:
        buffers: list[Any] = list(map(dict.get, self._tables, self._keys))
        try:
            return buffers, list(map(plain_write_count, buffers))
        except (AttributeError, RuntimeError):
            return buffers, [0 if _may_come(each) else write_count(each) for each in buffers]

    def _compare(
        self, buffers: list[Any], in_pass: bool
    ) -> tuple[list[tuple[Slot, Tensor]], Undo | None]:
        copies, flags, self._copies, self._flags = self._copies, self._flags, {}, []
        facts = {
            at: _facts(old, buffers[at]) for at, old in copies.items() if is_plain(buffers[at])
        }
        adopted, changed = [], []
        for at, (differs, is_steady, spoilt) in zip(facts, read_lists(list(facts.values()))):
            slot, before = self.slots[at], copies[at]
            if self._comparisons[at] >= _MOST_COMPARISONS and not in_pass:
                continue
            if in_pass and not (differs or self._comparisons[at]) and before.is_floating_point():
                self._unchanged[at] = before
            self._comparisons[at] += in_pass
            changed += [(slot, before)] if differs else []
            if differs and is_steady:
                self._comparisons[at] = _MOST_COMPARISONS
                adopted.append((slot, before))
            elif differs:
                # A quantiser's observer begins empty or at infinity, and settles in its first pass.
                self._due.update([at] if self._comparisons[at] < _MOST_COMPARISONS else [])
                if spoilt:
                    slot.table[slot.key] = before.clone()
        set_by_pass = [
            (own, name, value) for own, name, value in flags if own.get(name) is not value
        ]
        return adopted, Undo(changed, set_by_pass) if changed else None


def _touched(earlier: list[Any], writes: list[int], buffers: list[Any], now: list[int]) -> set[int]:
    pairs = enumerate(zip(earlier, writes, buffers, now))
    return {at for at, (old, before, new, after) in pairs if old is not new or before != after}


def _facts(old: Tensor, new: Tensor) -> Tensor:
    """Whether it has changed, whether it is one to protect, and whether it has just turned NaN."""
    spoilt = new.isnan().any() & ~old.isnan().any().to(new.device)
    if _form(new) != _form(old):
        return torch.stack([spoilt | True, spoilt & False, spoilt])
    # Infinity without NaN is put there on purpose, as in a mask.
    is_steady = old.isfinite().all() & (spoilt | new.isfinite().all())
    return torch.stack([(new != old).any(), is_steady, spoilt])


def _may_come(buffer: Any) -> bool:
    return buffer is None or isinstance(buffer, torch.nn.UninitializedBuffer)


def _may_count(buffer: Any) -> bool:
    return is_plain(buffer) and buffer.dtype in _TYPES and buffer.numel() <= LARGEST


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
