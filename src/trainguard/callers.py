"""Asks the stack who has called, for the few things that a library shows nowhere else."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any


def caller_variable(name: str, library: str) -> Any:
    """A variable of the nearest function of `library` that is running, or `None`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _library_of(frame) == library and name in frame.f_code.co_varnames:
            return frame.f_locals.get(name)
    return None


def is_called_by(libraries: Sequence[str]) -> bool:
    """Whether the function that asks was called from the code of one of these."""
    return _library_of(sys._getframe(2)) in libraries


def is_within(module: str) -> bool:
    """Whether any function of this module is running."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == module for frame, _ in frames)


def calling_object(method: str) -> Any:
    """The object whose `method` has called torch, if that is the nearest code outside of torch."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _library_of(frame) not in ("torch", "trainguard"):
            return frame.f_locals.get("self") if frame.f_code.co_name == method else None
    return None


def _library_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
