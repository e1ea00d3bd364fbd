"""Tells the errors that no batch is to blame for, and adds context to any error."""

from __future__ import annotations

import re
import sys

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED", re.IGNORECASE)
_DEVICE = re.compile(r"(CUDA|HIP) (driver )?error|CU(BLAS|DNN)_STATUS|device-side assert", re.I)
_PROCESSES = re.compile(r"NCCL|DataLoader worker \(pid", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    return _is_one_of(error, {"MemoryError", "OutOfMemoryError"}, _OUT_OF_MEMORY)


def is_device_error(error: BaseException) -> bool:
    """A kernel has failed. The device takes no more work, and says so at each later wait."""
    return _is_one_of(error, {"AcceleratorError"}, _DEVICE) and not is_out_of_memory(error)


def is_fatal(error: BaseException) -> bool:
    """Out of memory, a device error or a dead worker: dropping data would only hide it."""
    lost_process = _is_one_of(error, {"DistError"}, _PROCESSES)
    return lost_process or is_out_of_memory(error) or is_device_error(error)


def _is_one_of(error: BaseException, types: set[str], text: re.Pattern[str]) -> bool:
    """Older versions of torch raise a plain `RuntimeError`, which only its text tells apart."""
    if any(kind.__name__ in types for kind in type(error).__mro__):
        return True
    return isinstance(error, RuntimeError) and text.search(str(error)) is not None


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
