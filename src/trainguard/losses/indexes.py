"""Keeps an index that is out of range from a device's kernel, whose assert would end the process.

The index is clamped, and a flag goes to the host with the loss. So it takes no read of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import in_function_transform
from ..patching import Patch
from ..watch.loss.running import current
from .masking import is_kept_out


def patches() -> list[Patch]:
    return [Patch(torch, "embedding", _embedding, op="aten::embedding")]


def _embedding(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if len(args) > 1 and isinstance(args[0], Tensor) and args[0].dim() == 2:
        args = args[0], in_range(args[1], len(args[0])), *args[2:]
    return original(*args, **kwargs)


def in_range(indexes: Any, size: int, ignored: int | None = None) -> Any:
    is_plain = type(indexes) is Tensor and indexes.dtype in (torch.int64, torch.int32)
    if not (is_plain and size and indexes.numel()) or indexes.is_cpu or indexes.is_nested:
        return indexes
    call = current(indexes)
    if call is None or not is_kept_out(call, "bad-token") or in_function_transform():
        return indexes
    safe = indexes.clamp(0, size - 1)
    if ignored is not None:
        safe = torch.where(indexes == ignored, indexes, safe)
    call.bad_indexes.append((safe != indexes).any().reshape(1))
    return safe
