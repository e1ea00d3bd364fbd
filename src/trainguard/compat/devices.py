"""Accelerators and process groups, as each version of torch shows them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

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


@contextmanager
def random_state_lent(device: torch.device, state: torch.Tensor) -> Iterator[None]:
    module = getattr(torch, device.type)
    get: Callable[[], Any] = functools.partial(module.get_rng_state, device)
    put: Callable[[Any], object] = functools.partial(module.set_rng_state, device=device)
    lent: Any = state
    if device.type == "cuda" and VERSION >= (2, 4):
        # `set_rng_state` makes cuDNN seed the dropout of its RNNs anew, and this swap does not.
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        generator = torch.cuda.default_generators[index]
        get, put = generator.graphsafe_get_state, generator.graphsafe_set_state
        lent = torch.Generator(generator.device).set_state(state)
    own = get()
    try:
        put(lent)
        yield
    finally:
        put(own)


@contextmanager
def rnn_dropout_untouched(models: Iterable[nn.Module]) -> Iterator[None]:
    """cuDNN draws an RNN's dropout from a stream that cannot be saved, so torch's own RNN runs."""
    rnns = (m for model in models for m in model.modules() if isinstance(m, nn.RNNBase))
    draws = torch.backends.cudnn.enabled and any(rnn.dropout and rnn.training for rnn in rnns)
    try:
        if draws:
            torch.backends.cudnn.enabled = False
        yield
    finally:
        if draws:
            torch.backends.cudnn.enabled = True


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
