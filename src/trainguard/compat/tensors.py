"""Counts the writes to tensors, and works on many tensors at once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .versions import VERSION, private_torch


def write_count(tensor: Tensor) -> int:
    """Grows with each in-place change. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


# As `write_count`, for a tensor that is known to be no inference tensor.
plain_write_count: Callable[[Tensor], int] = operator.attrgetter("_version")


# The tensor of which this one is a view, or `None`.
base_of: Callable[[Tensor], Any] = operator.attrgetter("_base")


def write_counts(tensors: Sequence[Tensor]) -> list[int]:
    """As `write_count` for each, with no Python call for each."""
    try:
        return list(map(plain_write_count, tensors))
    except RuntimeError:
        return list(map(write_count, tensors))


def same_values(first: Tensor, second: Tensor) -> bool:
    """As `torch.equal` for one shape, but a NaN equals a NaN."""
    return bool(((first == second) | ((first != first) & (second != second))).all())


def norms_for(dtype: torch.dtype) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """A function that gives the norm of each tensor of this `dtype`, in at least float32."""
    if dtype not in (torch.float16, torch.bfloat16):
        return private_torch._foreach_norm  # type: ignore[no-any-return]
    if VERSION >= (2, 4):
        return functools.partial(private_torch._foreach_norm, ord=2, dtype=torch.float32)
    return lambda tensors: [torch.linalg.vector_norm(t, dtype=torch.float32) for t in tensors]


def sum_segments(values: Tensor, sizes: Tensor) -> Tensor:
    reduce = getattr(torch, "segment_reduce", None) or private_torch._segment_reduce
    # Without `unsafe`, torch reads the sizes back from the device to check them.
    return reduce(values, "sum", lengths=sizes, unsafe=True, initial=0)  # type: ignore[no-any-return]


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if hasattr(torch, "_foreach_copy_"):
        private_torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)


# Before torch 2.1 a tensor does not tell its bytes, and nothing is zeroed at once there.
size_of: Callable[[Tensor], int]
size_of = operator.attrgetter("nbytes") if VERSION >= (2, 1) else Tensor.numel


def can_zero_at_once(tensor: Tensor) -> bool:
    if VERSION < (2, 4) or not tensor.is_floating_point():
        return False
    key = private_torch._C._dispatch_key_for_device(tensor.device.type)
    return bool(
        private_torch._C._dispatch_has_computed_kernel_for_dispatch_key("aten::_fused_sgd_", key)
    )


def zero_at_once(tensors: list[Tensor], zeros: list[Tensor], unless: Tensor) -> None:
    """Overwrite `tensors` with `zeros` of the same strides, unless the device says otherwise.

    No foreach op can clear a NaN on a condition. Fused SGD can: its first step copies the
    gradients into the momentum buffers, and `found_inf` makes it return at once.
    """
    private_torch._fused_sgd_(
        zeros, zeros, tensors,
        weight_decay=0.0, momentum=0.5, lr=0.0, dampening=0.0, nesterov=False, maximize=False,
        is_first_step=True, grad_scale=None, found_inf=unless.float(),
    )  # fmt: skip
