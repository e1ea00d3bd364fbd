"""Tells the errors that no batch is to blame for, and adds context to any error."""

from __future__ import annotations

import re
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from .incidents.text import text_of

Result = TypeVar("Result")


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
    """Out of memory, a device error, a dead worker or a signal: dropping data would hide it."""
    kinds = is_lost_process, is_out_of_memory, is_device_error, is_from_signal
    return any(is_of_kind(error) for is_of_kind in kinds)


def unless_fatal(attempt: Callable[..., Result], *args: Any) -> Result | None:
    """`None` if the attempt raises, as the user's code may on what the guard gives it."""
    try:
        return attempt(*args)
    except Exception as error:
        if is_fatal(error):
            raise
        return None


def is_from_signal(error: BaseException) -> bool:
    """A handler raises wherever the main thread happens to be, as at a job's time limit."""
    if get_worker_info() is not None:
        # A worker inherits no timer, so this is a dataset's own limit on a read.
        return False
    handlers = (
        getattr(each, "func", each) for each in map(signal.getsignal, signal.valid_signals())
    )
    codes = {getattr(each, "__code__", None) for each in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_one_of(error: BaseException, types: set[str], text: re.Pattern[str]) -> bool:
    """Older versions of torch raise a plain `RuntimeError`, which only its text tells apart."""
    if any(kind.__name__ in types for kind in type(error).__mro__):
        return True
    return isinstance(error, RuntimeError) and text.search(text_of(error)) is not None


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


def chain_of(error: BaseException | None) -> list[BaseException]:
    """The error and its causes. lhotse raises each again with more text, so the last came first."""
    chain: list[BaseException] = []
    while error is not None and not any(error is each for each in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def is_raised_within(error: BaseException, function: str) -> bool:
    return any(
        frame.f_code.co_name == function for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def is_bad_index(error: BaseException) -> bool:
    """On the CPU, torch raises this for a token past an embedding, or a class past a loss."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [f.f_code.co_name for f in frames if f.f_globals.get("__name__") == "torch.nn.functional"]
    return isinstance(error, IndexError) and not {
        "embedding",
        "cross_entropy",
        "nll_loss",
    }.isdisjoint(own)
