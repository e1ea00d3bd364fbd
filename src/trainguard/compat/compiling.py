"""Keeps torch.compile and TorchScript out of the guard, and tells when they are at work."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .modules import unwrap
from .versions import VERSION, never, private_torch

Function = TypeVar("Function", bound=Callable[..., Any])


is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", never)


def _dynamo_is_imported() -> bool:
    return "torch._dynamo" in sys.modules


# Truthy while code that runs eagerly may have its callees compiled.
may_compile: Callable[[], object] = getattr(
    getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None),
    "get_eval_frame_callback",
    _dynamo_is_imported,
)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


# There is one for all functions, since torch ties what it disables into a reference cycle.
_call_disabled = private_torch._disable_dynamo(_call) if hasattr(torch, "_disable_dynamo") else None


def is_compiling_one_graph() -> bool:
    """The compiler runs this while it traces, and takes the answer for a constant."""
    of_thread = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    tracer = getattr(of_thread, "current_tx", None)
    is_one = bool(getattr(tracer, "one_graph", False))
    if is_one:
        warnings.warn(
            "trainguard: fullgraph=True around guard.loss leaves no room for its checks, so only "
            "the loader and the optimizer are guarded. Write guard.loss(torch.compile(...)).",
            stacklevel=1,
        )
    return is_one


vars(is_compiling_one_graph)["_dynamo_marked_constant"] = True


def uncompiled_call(function: Function) -> Function:
    """For a caller that has asked `is_compiling` and `may_compile` itself, and got a yes."""
    return function if _call_disabled is None else functools.partial(_call_disabled, function)  # type: ignore[return-value]


def eager(function: Function) -> Function:
    """Keep torch.compile out of `function`, without importing it for those who never use it."""
    if _call_disabled is None:
        return function

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or may_compile():
            return _call_disabled(function, *args, **kwargs)
        return function(*args, **kwargs)

    return run  # type: ignore[return-value]


def compilation_paused() -> contextlib.AbstractContextManager[Any]:
    if _dynamo_is_imported() and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def may_run_compiled() -> bool:
    """Whether torch.compile has been at work anywhere in this process, and is not paused."""
    frames = getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0)
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return bool(frames) and getattr(stance, "stance", None) != "force_eager"


@contextlib.contextmanager
def graphs_paused(models: Iterable[nn.Module]) -> Iterator[None]:
    """`make_graphed_callables` replaces a module's `forward`, and keeps the old in a closure."""
    with contextlib.ExitStack() as stack:
        for attributes in (vars(module) for model in models for module in model.modules()):
            graphed = attributes.get("forward")
            if inspect.isfunction(graphed) and graphed.__module__ == "torch.cuda.graphs":
                stack.callback(attributes.update, forward=graphed)
                attributes["forward"] = inspect.getclosurevars(graphed).nonlocals["orig_fwd"]
        yield


def uncompiled(value: Any) -> Any:
    """Before torch 2.6 compilation cannot be paused, so a compiled model is taken apart."""
    is_compiled = isinstance(value, nn.Module) and any(
        hasattr(m, "_orig_mod") for m in (value, *value.children())
    )
    return unwrap(value) if is_compiled and VERSION < (2, 6) else value


def is_traced(tensor: Tensor) -> bool:
    """Whether a compiler or exporter, not training, is passing this tensor around."""
    return (
        type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")
        or private_torch.jit.is_tracing()
    )


def script_as(function: Callable[..., Any], op: str) -> None:
    private_torch.jit._builtins._register_builtin(function, op)


def functional_kernels() -> Any:
    """Where `torch.nn.functional` finds its losses."""
    return private_torch._C._nn
