"""Tells the errors that no batch is to blame for, and adds context to any error."""

from __future__ import annotations

import re
import sys
import traceback
from typing import Any


def _beginning(*starts: str) -> re.Pattern[str]:
    """A worker's or TorchScript's error quotes the first one, on a line of its own.

    C++ code may lead its message with its place in the source, in brackets.
    """
    return re.compile(rf"^([\w.]*Error: )?(?=\S)(\[[^]]*\] )*?({'|'.join(starts)})", re.MULTILINE)


_OUT_OF_MEMORY = _beginning(
    r"\w+ (backend |driver error: |error: )?out of memory",
    r"(\[enforce fail at [^]]*\].*)?DefaultCPUAllocator: (can't allocate|not enough) memory",
    r"\w+ error: \w+_ALLOC_FAILED",
)
_DEVICE = _beginning(r"(CUDA|HIP|cuDNN) (driver )?error", r"\w+ error: device-side assert")
_PROCESSES = _beginning(
    r"NCCL (error|communicator|operation)",
    r"\[[^]]*gloo/transport/",
    r"DataLoader worker \(pid",
)


def is_out_of_memory(error: BaseException) -> bool:
    return _is_one_of(error, {"MemoryError", "OutOfMemoryError"}, _OUT_OF_MEMORY)


def is_device_error(error: BaseException) -> bool:
    """A kernel has failed. The device takes no more work, and says so at each later wait."""
    return _is_one_of(error, {"AcceleratorError"}, _DEVICE) and not is_out_of_memory(error)


def is_lost_process(error: BaseException) -> bool:
    """Another rank, or a worker of the loader, has died or does not answer."""
    return _is_one_of(error, {"DistError"}, _PROCESSES)


def is_fatal(error: BaseException) -> bool:
    """Out of memory, a device error or a dead worker: dropping data would only hide it."""
    return is_lost_process(error) or is_out_of_memory(error) or is_device_error(error)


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


def drop_traceback(error: BaseException) -> str:
    """Returns it as text. Its frames hold the activations, which a retry needs the room of."""
    text = "".join(traceback.format_tb(error.__traceback__))
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return text


def methods_under_way(error: BaseException) -> list[tuple[Any, dict[str, Any]]]:
    """The object and the variables of each method that the error left, outermost first."""
    # Reading the variables of the first frame, which holds the error, would make a cycle.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    methods = (frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",))
    return [(frame.f_locals.get("self"), frame.f_locals) for frame in methods]
