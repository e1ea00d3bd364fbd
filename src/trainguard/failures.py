"""Tells the errors that no batch is to blame for, and adds context to any error."""

from __future__ import annotations

import re
import sys

_FATAL_TYPES = {"MemoryError", "OutOfMemoryError", "AcceleratorError", "DistError"}
_FATAL_TEXT = re.compile(
    r"out of memory|can't allocate memory|CUDA (driver )?error|CUBLAS_STATUS|CUDNN_STATUS|HIP error"
    r"|NCCL|device-side assert|DataLoader worker \(pid",
    re.IGNORECASE,
)


def is_fatal(error: BaseException) -> bool:
    """Out of memory, a device error or a dead worker: dropping data would only hide it."""
    if any(kind.__name__ in _FATAL_TYPES for kind in type(error).__mro__):
        return True
    return isinstance(error, RuntimeError) and _FATAL_TEXT.search(str(error)) is not None


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif not error.args:
        error.args = (note,)
    elif len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]}\n{note}",)
    else:
        # The arguments are data, as in a KeyError. The log has the same note.
        vars(error).setdefault("__notes__", []).append(note)
