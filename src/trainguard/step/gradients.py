"""Measures and clears all gradients of an optimizer, in a fixed number of ops."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import compat
from ..device import has_streams, to_device_of
from ..parallel import fsdp

# Gradients up to this size are measured together, in a temporary copy. Most parameters are small
# biases and scales, for which a separate norm each would cost more than the copy.
_SMALL = 3072
# One `cat` joins only those that agree after their first axis, and each `cat` is an op.
_MOST_PILES = 4
_gradient_of = operator.attrgetter("grad")
# A plan depends on these, and a loop may change any of them for any one gradient between steps.
_TRAITS: tuple[Callable[[Tensor], object], ...] = (
    operator.attrgetter("shape"),
    Tensor.get_device,
    operator.attrgetter("dtype"),
    operator.attrgetter("layout"),
)


class _Group:
    """The gradients of one device and dtype, as indexes into all gradients."""

    def __init__(self, members: list[int], gradients: list[Tensor], special: list[int]) -> None:
        first = gradients[members[0]]
        self.dtype = first.dtype
        by_shape: dict[Any, list[int]] = {}
        for index in members if self.dtype == torch.float32 else ():
            gradient = gradients[index]
            if index not in special and gradient.dim() and gradient.numel() <= _SMALL:
                by_shape.setdefault(gradient.shape[1:], []).append(index)
        commonest = sorted(by_shape.items(), key=lambda item: -len(item[1]))[:_MOST_PILES]
        self.vectors = next((pile for shape, pile in commonest if not shape), [])
        self.piles = [pile for shape, pile in commonest if shape and len(pile) > 1]
        small = [*chain.from_iterable(self.piles), *self.vectors]
        self.large = sorted(set(members).difference(small))
        self.order = self.large + small
        # This is how many values each gradient has in the copy. A large one has only its norm.
        sizes = [1] * len(self.large) + [gradients[index].numel() for index in small]
        self.sizes = torch.tensor(sizes).to(first.device, non_blocking=True) if small else None
        # These zeros are shaped like the gradients, and are all views of one block of memory.
        self.zeros: list[Tensor] = []
        # These are the strides of the gradients for which the zeros were made.
        self.strides: list[Any] = []


class _Plan:
    """Which gradient goes where. Working it out costs more than the norms, so it is kept."""

    def __init__(self, gradients: list[Tensor], special: list[int], traits: list[Any]) -> None:
        members: dict[Any, list[int]] = {}
        for index, gradient in enumerate(gradients):
            members.setdefault((gradient.device, gradient.dtype), []).append(index)
        self.groups = [_Group(each, gradients, special) for each in members.values()]
        self.order = [index for group in self.groups for index in group.order]
        # These are the indexes of the sparse and the sharded gradients.
        self.special = special
        self.traits = traits


class Gradients:
    """One for each optimizer. `collect` it before each use, and `release` it after."""

    def __init__(self) -> None:
        self._plans: dict[Any, _Plan] = {}
        self._plan = _Plan([], [], [])
        # The process groups over which gradients are sharded, each with the device that it serves.
        self._shard_groups: dict[Any, Any] = {}
        self._looked_for_fsdp1 = False
        # Under FSDP1 each rank has gradients for other parameters. These are all the optimizer's.
        self._every: list[Tensor] = []
        self._is_fsdp1 = False
        self._parameters: list[Tensor] = []
        self._gradients: list[Tensor] = []

    def collect(self, optimizer: Any) -> bool:
        """Returns whether there are any."""
        groups = optimizer.param_groups
        parameters = (
            groups[0]["params"] if len(groups) == 1 else [p for g in groups for p in g["params"]]
        )
        parameters = parameters if type(parameters) is list else list(parameters)
        if not self._looked_for_fsdp1:
            self._looked_for_fsdp1, self._shard_groups = True, fsdp.flattened_groups(parameters)
            self._is_fsdp1 = bool(self._shard_groups)
        self._every = parameters if self._is_fsdp1 else []
        gradients = list(map(_gradient_of, parameters))
        if type(None) in set(map(type, gradients)):
            parameters = [p for p, g in zip(parameters, gradients) if g is not None]
            gradients = [g for g in gradients if g is not None]
        if not gradients:
            # A rank that has no shard of any gradient must still join the all-reduce.
            self._plan = _Plan([], [], [])
            return bool(self._every)
        key = tuple(map(id, parameters))
        traits = [list(map(trait, gradients)) for trait in _TRAITS]
        plan = self._plans.get(key)
        plan = plan if plan and plan.traits == traits else None
        special = plan.special if plan else [i for i, g in enumerate(gradients) if _is_special(g)]
        for index in special:
            gradients[index] = self._dense_and_local(gradients[index])
        if plan is None:
            # LayerDrop trains other parameters at every step.
            if len(self._plans) >= 8:
                self._plans.clear()
            plan = self._plans[key] = _Plan(gradients, special, traits)
        self._plan, self._parameters, self._gradients = plan, parameters, gradients
        return True

    def release(self) -> None:
        self._parameters, self._gradients, self._every = [], [], []

    @property
    def parameters(self) -> list[Tensor]:
        return self._every or self._parameters

    @property
    def order(self) -> list[int]:
        """For each of `squares(each=True)`, its index in `parameters`."""
        return list(range(len(self._every))) if self._every else self._plan.order

    def squares(self, each: bool) -> Tensor:
        """Squared float32 norms, the same on every rank. Unless `each`, they may come summed."""
        squares = self._for_every_parameter() if self._every else self._local_squares(each)
        # This is the guard's only collective. Every rank steps a sharded model, so none waits.
        for ranks, device in self._shard_groups.items():
            # With CPU offload the gradients are on the host, and NCCL takes nothing from there.
            shared = squares if squares.device.type == device.type else squares.to(device)
            dist.all_reduce(shared, group=ranks)
            squares = to_device_of(shared, squares)
        return squares

    def _local_squares(self, each: bool) -> Tensor:
        parts = [self._squares_of(group, each) for group in self._plan.groups]
        return (
            parts[0] if len(parts) == 1 else torch.cat([to_device_of(p, parts[0]) for p in parts])
        )

    def _for_every_parameter(self) -> Tensor:
        squares = self._every[0].new_zeros(len(self._every), dtype=torch.float32)
        if self._gradients:
            places = {id(parameter): place for place, parameter in enumerate(self._every)}
            own = torch.tensor([places[id(self._parameters[index])] for index in self._plan.order])
            local = to_device_of(self._local_squares(each=True), squares)
            squares.index_copy_(0, to_device_of(own, squares), local)
        return squares

    def _squares_of(self, group: _Group, each: bool) -> Tensor:
        pick = self._gradients.__getitem__
        parts = [torch.cat(list(map(pick, pile))).flatten() for pile in group.piles]
        parts += map(pick, group.vectors)
        if group.large:
            norms = compat.norms(list(map(pick, group.large)), group.dtype)
            parts.insert(0, torch.stack(norms).float())
        if group.sizes is None:
            return parts[0].square_()
        squares = torch.cat(parts).square_()
        return compat.sum_segments(squares, group.sizes) if each else squares.sum(0, keepdim=True)

    def zero(self, unless: Tensor) -> None:
        for group in self._plan.groups:
            gradients = list(map(self._gradients.__getitem__, group.order))
            keep = to_device_of(unless, gradients[0])
            # The fused kernel writes raw memory, so it must never meet strides it was not made for.
            strides = list(map(Tensor.stride, gradients))
            if strides != group.strides:
                group.strides = strides
                group.zeros = [] if self._plan.special else _zeros_like(gradients)
            if group.zeros:
                compat.zero_at_once(gradients, group.zeros, keep)
            else:
                bad = ~keep
                for gradient in gradients:
                    gradient.masked_fill_(bad, 0)

    def _dense_and_local(self, gradient: Any) -> Any:
        if gradient.is_sparse:
            return compat.sparse_values(gradient)
        if not fsdp.is_dtensor(gradient):
            return gradient
        for axis, placement in enumerate(gradient.placements):
            ranks = gradient.device_mesh.get_group(axis)
            if not placement.is_replicate():
                self._shard_groups[ranks] = torch.device(gradient.device_mesh.device_type)
        return gradient.to_local()


def _is_special(gradient: Tensor) -> bool:
    return gradient.is_sparse or fsdp.is_dtensor(gradient)


def _zeros_like(gradients: list[Tensor]) -> list[Tensor]:
    """Empty if the fused kernel cannot take these, as when a gradient has gaps."""
    sizes = [1 + sum((n - 1) * s for n, s in zip(g.shape, g.stride())) for g in gradients]
    dense = all(size == math.prod(gradient.shape) for size, gradient in zip(sizes, gradients))
    first = gradients[0]
    # Apple's devices, which have no streams, have the kernel without `found_inf`.
    if not (
        dense and (first.is_cpu or has_streams(first.device)) and compat.can_zero_at_once(first)
    ):
        return []
    block = gradients[0].new_zeros(max(sizes))
    return [block.as_strided(gradient.shape, gradient.stride()) for gradient in gradients]
