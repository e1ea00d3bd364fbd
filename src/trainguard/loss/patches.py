"""Puts the stand-ins in front of the loss libraries, only while a guarded loss runs."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from .. import compat
from ..incidents.log import logger

# Each pair is a library's module that must be imported already, and the back end for it.
_BACK_ENDS = (
    ("torch", "torch_ctc"),
    ("torch", "torch_backward"),
    ("torchaudio.transforms", "torchaudio_rnnt"),
    ("k2", "k2_ctc"),
    ("k2", "k2_rnnt"),
)
_ABSENT = object()


class Patch:
    """`stand_in` is called with the original as its first argument."""

    def __init__(self, owner: Any, name: str, stand_in: Callable[..., Any], op: str | None = None):
        self._owner, self._name, self._stand_in, self._op = owner, name, stand_in, op
        self._original: Any = None
        self._replacement: Any = None
        self._replaced: Any = _ABSENT

    def install(self) -> None:
        original = getattr(self._owner, self._name)
        if original is self._replacement:
            return
        if original != self._original:
            self._original, self._replacement = original, self._replace(original)
        self._replaced = vars(self._owner).get(self._name, _ABSENT)
        setattr(self._owner, self._name, self._replacement)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is not self._replacement:
            return
        if self._replaced is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._replaced)

    def _replace(self, original: Callable[..., Any]) -> Callable[..., Any]:
        stand_in = self._stand_in

        def replacement(*args: Any, **kwargs: Any) -> Any:
            return stand_in(original, *args, **kwargs)

        shielded = compat.eager(replacement)
        if self._op is not None:
            compat.script_as(shielded, self._op)
        return shielded


class CodePatch(Patch):
    """For a function that users import by name, and that calls nothing that could be replaced."""

    def __init__(self, function: Any, stand_in: Callable[..., Any]) -> None:
        super().__init__(function, "__code__", stand_in)
        self._code = function.__code__
        twin = types.FunctionType(self._code, function.__globals__, None, function.__defaults__)
        twin.__kwdefaults__ = function.__kwdefaults__
        function.__kwdefaults__ = {**(twin.__kwdefaults__ or {}), "_target": self._replace(twin)}

    def install(self) -> None:
        self._owner.__code__ = _call_target.__code__

    def remove(self) -> None:
        self._owner.__code__ = self._code


def _call_target(*args: Any, _target: Any, **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


_lock = threading.Lock()
_users: set[object] = set()
_installed: list[Patch] = []


def acquire(user: object) -> None:
    with _lock:
        first = not _users
        _users.add(user)
        if first:
            for library, back_end in _BACK_ENDS:
                _installed.extend(_patches(back_end) if library in sys.modules else ())
            for patch in _installed:
                patch.install()


def release(user: object) -> None:
    """It does no harm to call this twice, or after an `acquire` that was interrupted."""
    with _lock:
        _users.discard(user)
        while not _users and _installed:
            _installed.pop().remove()


@functools.cache
def _patches(back_end: str) -> list[Patch]:
    try:
        patches: list[Patch] = importlib.import_module(
            f"{__package__}.backends.{back_end}"
        ).patches()
        for patch in patches:
            patch.install()
            patch.remove()
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        logger.warning(
            "trainguard does not know this version of %s, and checks its loss only for NaN: %r",
            back_end.split("_")[0],
            error,
        )
        return []
    return patches
