"""Lets a function meet a batch that the guard has resized, on a device as it would on the CPU.

A function may count on the rows that are gone. On the CPU it then raises, and the guard can go on.
On a GPU an index past the last row ends the process, and a CUDA graph takes only its own shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compat.compiling import graphs_paused, may_run_compiled
from ..watch.loss import running
from ..watch.loss.call import Call

# These take the tensor, an axis and an index, in this order.
_ALONG_AN_AXIS = {"gather", "scatter", "scatter_add", "scatter_reduce"}
_ALONG_AN_AXIS |= {f"index_{verb}" for verb in ("select", "fill", "copy", "add", "reduce")}


@contextmanager
def any_size(call: Call) -> Iterator[None]:
    with ExitStack() as stack:
        if running.uses_device():
            stack.enter_context(graphs_paused(call.all_modules()))
            # A new mode would make torch.compile compile the model once more.
            if not may_run_compiled():
                stack.enter_context(_IndexesChecked())
        yield


class _IndexesChecked(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("input")
        if isinstance(tensor, Tensor) and not (tensor.is_cpu or tensor.is_meta or tensor.is_nested):
            _check(getattr(function, "__name__", "").strip("_"), tensor, args[1:], kwargs)
        return function(*args, **kwargs)


def _check(name: str, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> None:
    def given(*keys: str) -> list[Any]:
        return [*args[: len(keys)], *map(kwargs.get, keys[len(args) :])]

    if name in ("getitem", "setitem"):
        _index_on_host(tensor.shape, args[0])
    elif name == "index_put":
        _index_on_host(tensor.shape, tuple(given("indices")[0]))
    elif name == "take":
        _index_on_host([tensor.numel()], given("index")[0])
    elif name == "take_along_dim":
        index, axis = given("indices", "dim")
        _index_on_host([tensor.numel() if axis is None else tensor.shape[axis]], index)
    elif name in _ALONG_AN_AXIS and tensor.dim():
        axis, index = given("dim", "index")
        _index_on_host([tensor.shape[axis]], index)


def _index_on_host(shape: Any, index: Any) -> None:
    """Raises torch's own `IndexError`. The stand-in for the tensor takes one byte."""
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(part, list) or getattr(part, "ndim", 0) for part in parts):
        on_host = tuple(map(_on_host, parts)) if parts is index else _on_host(index)
        torch.empty((), dtype=torch.bool, device="cpu").expand(shape)[on_host]


def _on_host(part: Any) -> Any:
    if isinstance(part, list):
        return list(map(_on_host, part))
    return part.cpu() if isinstance(part, Tensor) else part
