"""Puts a stand-in in front of another library's function, and takes it away again."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .compat.compiling import is_compiling, may_compile, script_as, uncompiled_call

_ABSENT = object()


class Patch:
    """`stand_in` is called with the original as its first argument.

    torch.compile is kept out of it, unless it `runs_model`, which must still be compiled.
    """

    def __init__(
        self,
        owner: Any,
        name: str,
        stand_in: Callable[..., Any],
        op: str | None = None,
        runs_model: bool = False,
    ):
        self._runs_model = runs_model
        self._owner, self._name, self._stand_in, self._op = owner, name, stand_in, op
        self._original: Any = None
        self._replacement: Any = None
        self._replaced: Any = _ABSENT
        self._is_installed = False

    def install(self) -> None:
        original, self._is_installed = getattr(self._owner, self._name), True
        if original is self._replacement:
            return
        if original != self._original:
            self._original, self._replacement = original, self._replace(original)
        self._replaced = vars(self._owner).get(self._name, _ABSENT)
        setattr(self._owner, self._name, self._replacement)

    def remove(self) -> None:
        self._is_installed = False
        if vars(self._owner).get(self._name) is not self._replacement:
            return
        if self._replaced is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._replaced)

    def _replace(self, original: Callable[..., Any]) -> Callable[..., Any]:
        stand_in = self._stand_in
        shielded = stand_in if self._runs_model else uncompiled_call(stand_in)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if not self._is_installed or self._replacement is not replacement:
                # Another library had wrapped this function, and has now put back what it found.
                if vars(self._owner).get(self._name) is replacement and not self._is_installed:
                    setattr(self._owner, self._name, original)
                return original(*args, **kwargs)
            if is_compiling() or may_compile():
                return shielded(original, *args, **kwargs)
            return stand_in(original, *args, **kwargs)

        if self._op is not None:
            script_as(replacement, self._op)
        return replacement


class CodePatch(Patch):
    """For a function that users import by name, and that calls nothing that could be replaced."""

    def __init__(self, function: Any, stand_in: Callable[..., Any], runs_model: bool = False):
        super().__init__(function, "__code__", stand_in, runs_model=runs_model)
        self._code, self._defaults = function.__code__, function.__kwdefaults__
        twin = types.FunctionType(self._code, function.__globals__, None, function.__defaults__)
        twin.__kwdefaults__, twin.__annotations__ = self._defaults, function.__annotations__
        self._original, self._replacement = twin, self._replace(twin)

    def install(self) -> None:
        function, self._is_installed = self._owner, True
        function.__kwdefaults__ = {"_target": self._replacement}
        function.__code__, function.__wrapped__ = _call_target.__code__, self._original

    def remove(self) -> None:
        function, self._is_installed = self._owner, False
        function.__code__, function.__kwdefaults__ = self._code, self._defaults
        vars(function).pop("__wrapped__", None)


def _call_target(*args: Any, _target: Any, **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


class SharedPatches:
    """Patches are process-wide, so they stay for as long as anybody uses them."""

    def __init__(self, choose: Callable[[], Iterable[Patch]]) -> None:
        self._choose = choose
        self._lock = threading.RLock()
        # Each user, with whatever it has left here.
        self.users: dict[Any, Any] = {}
        self._installed: list[Patch] = []

    def acquire(self, user: object, value: object = None) -> None:
        with self._lock:
            first = not self.users
            self.users[user] = value
            if first:
                self._installed += self._choose()
                for patch in self._installed:
                    patch.install()

    def release(self, user: object) -> None:
        """It does no harm to call this twice, or after an `acquire` that was interrupted."""
        with self._lock:
            self.users.pop(user, None)
            while not self.users and self._installed:
                self._installed.pop().remove()

    @contextmanager
    def installed(self) -> Iterator[None]:
        user = object()
        try:
            self.acquire(user)
            yield
        finally:
            self.release(user)
