"""Accelerators and process groups, as each version of torch shows them."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
import torch.distributed as dist

from .versions import VERSION, never, private_torch

_DISTRIBUTED = dist.is_available()


@functools.cache
def _accelerator_type() -> str:
    """A build of torch serves one kind, and before 2.6 it does not say which."""
    device = private_torch.accelerator.current_accelerator() if VERSION >= (2, 6) else None
    return "cuda" if device is None else str(device.type)


def accelerator_in_use() -> list[torch.device]:
    """The current accelerator, unless asking it anything would start it."""
    kind = _accelerator_type()
    started = getattr(getattr(torch, kind, None), "is_initialized", never)()
    return [torch.device(kind)] if started else []


def in_process_group() -> bool:
    return _DISTRIBUTED and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if _DISTRIBUTED and dist.is_initialized() else 1


def process_rank(default: int) -> int:
    if in_process_group():
        return dist.get_rank()
    announced = os.environ.get("RANK", "")
    return int(announced) if announced.isdecimal() else default


def namespace_refused(namespace: str, error: type[BaseException]) -> Any:
    """A context in which each op of a library raises. Only on torch 2 do collectives pass here."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Refusal(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if namespace in op.namespace:
                raise error
            return op(*args, **(kwargs or {}))

    return Refusal()  # type: ignore[no-untyped-call]


def autocast_state() -> list[tuple[str, torch.dtype]]:
    if VERSION >= (2, 4):
        kinds = list(filter(torch.is_autocast_enabled, ("cpu", _accelerator_type())))
        return list(zip(kinds, map(torch.get_autocast_dtype, kinds)))
    state = [("cpu", torch.get_autocast_cpu_dtype())] if torch.is_autocast_cpu_enabled() else []
    return state + (
        [("cuda", torch.get_autocast_gpu_dtype())] if torch.is_autocast_enabled() else []
    )
