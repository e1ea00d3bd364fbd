"""Wraps the script's conventional functions as they are defined or imported."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .options import LOOP, LOSS, Options, stop

if TYPE_CHECKING:
    from .adoption import Adoption

_SCAN = "scan_pessimistic_batches_for_oom"
# Each of these is given the model and a loader.
_LOOPS = (LOOP, _SCAN, "compute_validation_loss")


class Functions:
    def __init__(self, options: Options, namespace: dict[str, Any]) -> None:
        self._options, self._namespace = options, namespace
        self._losses = options.losses or [LOSS]
        self._wrappers: dict[str, Any] = {}

    def wrap_new(self) -> None:
        for name in (*self._losses, *_LOOPS):
            *path, last = name.split(".")
            if not path:
                self._wrap_global(name, self._namespace)
                continue
            owner = self._namespace.get(path[0])
            owner = functools.reduce(lambda each, key: getattr(each, key, None), path[1:], owner)
            wrapper = self._wrapper(name, getattr(owner, last, None))
            if wrapper is not None:
                is_static = isinstance(inspect.getattr_static(owner, last), staticmethod)
                setattr(owner, last, staticmethod(wrapper) if is_static else wrapper)
        # An imported loop may call a loss function that the script itself never names.
        home = getattr(inspect.unwrap(self._wrappers.get(LOOP, int)), "__globals__", None)
        if home is not None and LOSS in self._losses and LOSS not in self._wrappers:
            self._wrap_global(LOSS, home)

    def _wrap_global(self, name: str, namespace: dict[str, Any]) -> None:
        function = namespace.get(name)
        wrapper = self._wrapper(name, function)
        if wrapper is not None:
            namespace[name] = wrapper
            # The other functions of an imported function's module call it by its name there.
            home, own_name = getattr(function, "__globals__", {}), getattr(function, "__name__", "")
            if home.get(own_name) is function:
                home[own_name] = wrapper

    def _wrapper(self, name: str, function: Any) -> Any:
        """`None` if there is nothing new to wrap."""
        if function is None or function is self._wrappers.get(name):
            return None
        if not (inspect.isfunction(function) or isinstance(function, functools.partial)):
            if name in self._options.losses:
                stop(f"--loss {name} is a {type(function).__name__}. Name a plain function.")
            return None
        wrapper = self._loss(function) if name in self._losses else self._loop(name, function)
        self._wrappers[name] = functools.wraps(function)(wrapper)
        return self._wrappers[name]

    @cached_property
    def _adoption(self) -> Adoption:
        from .adoption import Adoption

        return Adoption(self._wrappers.keys())

    def _loss(self, function: Callable[..., Any]) -> Callable[..., Any]:
        adoption, guarded = self._adoption, None

        def loss(*args: Any, **kwargs: Any) -> Any:
            nonlocal guarded
            if guarded is None:
                guarded = adoption.loss(function, _by_name(function, args, kwargs).arguments)
            return guarded(*args, **kwargs)

        return loss

    def _loop(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        adoption = self._adoption

        def loop(*args: Any, **kwargs: Any) -> Any:
            bound = _by_name(function, args, kwargs)
            if not bound.arguments:
                adoption.loop(name, {})
                return function(*args, **kwargs)
            bound.arguments.update(adoption.loop(name, bound.arguments))
            with adoption.probing() if name == _SCAN else nullcontext():
                return function(*bound.args, **bound.kwargs)

        return loop


def _by_name(function: Callable[..., Any], args: Any, kwargs: Any) -> inspect.BoundArguments:
    signature = inspect.signature(function)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError:
        # A wrong call is left for Python to reject, with its usual message.
        return signature.bind_partial()
