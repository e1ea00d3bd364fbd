"""Measures and clears all gradients of an optimizer, in a fixed number of ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...compat.tensors import (
    can_zero_at_once,
    norms_for,
    size_of,
    sparse_values,
    sum_segments,
    zero_at_once,
)
from ...device import has_streams, to_device_of
from ...failures import is_fatal
from ...parallel import fsdp

# Most parameters are biases and scales. Those up to this size are measured in one temporary copy.
_LONGEST_JOINED = 8192
_gradient_of, _dtype_of = attrgetter("grad"), attrgetter("dtype")
_type_of = attrgetter("dtype", "is_sparse")


class _Stale(Exception):
    pass


def _picker(indexes: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """As `itemgetter`, which gives no sequence for fewer than two indexes."""
    if len(indexes) > 1:
        return itemgetter(*indexes)
    return itemgetter(slice(indexes[0], indexes[0] + 1) if indexes else slice(0))


class _Group:
    """The gradients of one device and dtype, as indexes into all gradients."""

    def __init__(self, members: list[int], gradients: list[Any]) -> None:
        self.device, self.dtype = gradients[members[0]].device, gradients[members[0]].dtype
        joined = [
            index
            for index in (members if self.dtype == torch.float32 else ())
            if gradients[index].dim() == 1 and gradients[index].numel() <= _LONGEST_JOINED
        ]
        others = sorted(set(members).difference(joined))
        self.order, self._norms = others + joined, norms_for(self.dtype)
        self.joined, self.others, self.all = map(_picker, (joined, others, self.order))
        # How many values each joined gradient has, on the host, and for all of them on the device.
        self._sizes: tuple[list[int], Tensor] | None = None
        # These zeros are shaped like the gradients, and are all views of one block of memory.
        self._zeros: list[Tensor] = []
        self._zeros_made_for: object = None

    def squares(self, gradients: list[Any], each: bool) -> Tensor:
        """Any way to split the gradients gives the same sum. So a plan that has gone stale either
        still serves, or raises."""
        joined, others = self.joined(gradients), self.others(gradients)
        parts = joined
        if others:
            # float16 would overflow in this norm, and a sparse gradient could not be zeroed.
            if set(map(_type_of, others)) != {(self.dtype, False)}:
                raise _Stale
            parts = (torch.stack(self._norms(others)).float(), *joined)
        flat = torch.cat(parts) if joined else parts[0]  # type: ignore[arg-type]
        form = flat.dtype, flat.device, flat.layout, flat.dim()
        if form != (torch.float32, self.device, torch.strided, 1):
            raise _Stale
        squares = (flat.detach() if flat.requires_grad else flat).square_()
        if not each or not joined:
            return squares.sum(0, keepdim=True) if joined else squares
        sizes = list(map(Tensor.numel, joined))
        if self._sizes is None or self._sizes[0] != sizes:
            every = torch.tensor([1] * len(others) + sizes)
            self._sizes = sizes, every.to(self.device, non_blocking=True)
        return sum_segments(squares, self._sizes[1])

    def zero(self, gradients: list[Any], unless: Tensor, may_fuse: bool) -> None:
        own = list(self.all(gradients))
        # The fused kernel writes raw memory, so it must never meet a tensor it was not made for.
        strides = all(map(Tensor.is_contiguous, own)) or list(map(Tensor.stride, own))
        made_for = strides, list(map(size_of, own))
        if made_for != self._zeros_made_for:
            self._zeros, self._zeros_made_for = _zeros_like(own) if may_fuse else [], made_for
        keep = to_device_of(unless, own[0])
        if self._zeros:
            try:
                return zero_at_once(own, self._zeros, keep)
            except RuntimeError as error:
                # CUDA's kernel also refuses a new shape of the same size, before it writes.
                if is_fatal(error):
                    raise
                self._zeros_made_for = None
        bad = ~keep
        for gradient in own:
            gradient.masked_fill_(bad, 0)


class _Plan:
    """Which gradient goes where. Working it out costs more than the norms, so it is kept."""

    def __init__(self, gradients: list[Any], special: list[int]) -> None:
        # `special` are the indexes of the sparse and the sharded gradients.
        self.count, self.special = len(gradients), special
        members: dict[Any, list[int]] = {}
        for index, gradient in enumerate(gradients):
            key = None if gradient is None else (gradient.device, gradient.dtype)
            members.setdefault(key, []).append(index)
        self.absent = _picker(members.pop(None, []))
        self.groups = [_Group(each, gradients) for each in members.values()]
        self.order = [index for group in self.groups for index in group.order]

    def squares(self, gradients: list[Any], each: bool) -> Tensor | None:
        absent = self.absent(gradients)
        if len(gradients) != self.count or (absent and set(map(type, absent)) != {type(None)}):
            raise _Stale
        if len(self.groups) == 1:
            return self.groups[0].squares(gradients, each)
        parts = [group.squares(gradients, each) for group in self.groups]
        return torch.cat([to_device_of(part, parts[0]) for part in parts]) if parts else None


class Gradients:
    """There is one for each optimizer. It keeps no parameter and no gradient."""

    def __init__(self) -> None:
        self._plan = _Plan([], [])
        # The process groups over which gradients are sharded, each with the device that it serves.
        self._shard_groups: dict[Any, Any] = {}
        self._is_fsdp1: bool | None = None
        self.has_float16 = False

    @staticmethod
    def parameters_of(optimizer: Any) -> list[Tensor]:
        parameters: list[Tensor] = []
        for group in optimizer.param_groups:
            parameters += group["params"]
        return parameters

    @property
    def order(self) -> Sequence[int]:
        """For each of the last `squares(each=True)`, its index in `parameters_of`."""
        return range(self._plan.count) if self._is_fsdp1 else self._plan.order

    def squares(self, optimizer: Any, each: bool) -> tuple[Tensor | None, list[Any]]:
        """Squared float32 norms, the same on every rank, and the gradients to give to `zero`.

        Unless `each`, the squares may come summed.
        """
        if self._is_fsdp1 is None:
            self._shard_groups = fsdp.flattened_groups(self.parameters_of(optimizer))
            self._is_fsdp1 = bool(self._shard_groups)
        each |= self._is_fsdp1
        try:
            gradients = self._gradients(optimizer)
            squares = self._plan.squares(gradients, each)
        except (_Stale, TypeError, AttributeError, LookupError, RuntimeError) as error:
            if is_fatal(error):
                raise
            gradients = self._plan_anew(optimizer)
            squares = self._plan.squares(gradients, each)
        if self._is_fsdp1:
            squares = self._for_every_parameter(squares, self.parameters_of(optimizer)[0])
        if squares is None:
            return None, gradients
        # This is the guard's only collective. Every rank steps a sharded model, so none waits.
        for ranks, device in self._shard_groups.items():
            # With CPU offload the gradients are on the host, and NCCL takes nothing from there.
            shared = squares if squares.device.type == device.type else squares.to(device)
            dist.all_reduce(shared, group=ranks)
            squares = to_device_of(shared, squares)
        return squares, gradients

    def zero(self, gradients: list[Any], unless: Tensor) -> None:
        for group in self._plan.groups:
            group.zero(gradients, unless, may_fuse=not self._plan.special)

    def _gradients(self, optimizer: Any) -> list[Any]:
        gradients: list[Any] = []
        for group in optimizer.param_groups:
            gradients += map(_gradient_of, group["params"])
        for index in self._plan.special:
            gradients[index] = self._dense_and_local(gradients[index])
        return gradients

    def _plan_anew(self, optimizer: Any) -> list[Any]:
        found = enumerate(map(_gradient_of, self.parameters_of(optimizer)))
        self._plan.special = [at for at, g in found if g is not None and _is_special(g)]
        gradients = self._gradients(optimizer)
        self._plan = _Plan(gradients, self._plan.special)
        # Each rank of a sharded model would see other moments, and they must all decide alike.
        is_whole = not (self._shard_groups or self._plan.special)
        self.has_float16 = is_whole and any(g.dtype == torch.float16 for g in self._plan.groups)
        return gradients

    def _for_every_parameter(self, local: Tensor | None, like: Tensor) -> Tensor:
        """Under FSDP1 each rank has gradients for other parameters, and some rank may have none."""
        squares = like.new_zeros(self._plan.count, dtype=torch.float32)
        if local is not None:
            own = to_device_of(torch.tensor(self._plan.order), squares)
            squares.index_copy_(0, own, to_device_of(local, squares))
        return squares

    def _dense_and_local(self, gradient: Any) -> Any:
        if gradient.is_sparse:
            return sparse_values(gradient)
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
    dense = dense and len(set(map(_dtype_of, gradients))) == 1
    first = gradients[0]
    # Apple's devices, which have no streams, have the kernel without `found_inf`.
    if not (dense and (first.is_cpu or has_streams(first.device)) and can_zero_at_once(first)):
        return []
    block = gradients[0].new_zeros(max(sizes))
    return [block.as_strided(gradient.shape, gradient.stride()) for gradient in gradients]
