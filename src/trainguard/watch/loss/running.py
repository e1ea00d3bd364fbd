"""Knows which calls are running, and keeps the stand-ins for the losses in place meanwhile."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, repeat
from operator import attrgetter, eq
from typing import Any

from torch import Tensor

from ... import losses
from ...compat.autograd import in_backward, may_be_checkpointed
from ...compat.compiling import is_traced
from ...incidents.log import logger
from ...patching import Patch, SharedPatches
from .call import Call


class BackwardInRerun(BaseException):
    """A trial was about to leave a trace: by a backward pass, a step or an iterator's next item."""


# On the CPU an index or a probability out of range raises, and so needs no stand-in.
_uses_device = False
_reads_decoder = attrgetter("reads_decoder")


def note_devices(tensors: Iterable[Tensor], accelerators: Sequence[object] | None) -> None:
    global _uses_device
    _uses_device |= bool(accelerators) or not all(each.is_cpu or each.is_meta for each in tensors)


def uses_device() -> bool:
    return _uses_device


def _of_imported_libraries() -> list[Patch]:
    patches = []
    for library, file in losses.LOSSES:
        if library in sys.modules:
            patches += _patches(file)
    if _uses_device:
        patches += _patches("indexes") + _patches("binary_cross_entropy")
    if _uses_device or any(map(_reads_decoder, threads)):
        patches += _patches("cross_entropy")
    return patches


_stand_ins = SharedPatches(_of_imported_libraries)
# `start(call, thread)` and `stop(call)`. A call that is only waiting for checkpointing to compute
# its loss again in the backward pass has `None` for a thread.
start, stop = _stand_ins.acquire, _stand_ins.release
threads: dict[Call, int | None] = _stand_ins.users


@contextmanager
def standing_in(call: Call) -> Iterator[None]:
    try:
        start(call, threading.get_ident())
        yield
    finally:
        stop(call)


def running() -> list[Call]:
    """The calls that this code runs within, the innermost last."""
    calls = threads.copy()
    own = list(compress(calls, map(eq, calls.values(), repeat(threading.get_ident()))))
    # A backward pass on an accelerator runs on that device's own thread.
    return own or (list(calls) if in_backward() else [])


def in_trial() -> bool:
    return any(call.is_trial for call in running())


def stop_if_in_trial() -> None:
    if in_trial():
        raise BackwardInRerun


def current(tensor: Any) -> Call | None:
    """The call that a loss on this tensor belongs to. Other threads' losses belong to none."""
    calls = running() if isinstance(tensor, Tensor) and not is_traced(tensor) else []
    if not calls:
        return None
    calls[-1].may_recur |= may_be_checkpointed()
    return calls[-1]


@functools.cache
def _patches(file: str) -> list[Patch]:
    try:
        patches: list[Patch] = importlib.import_module(f"{losses.__name__}.{file}").patches()
        for patch in patches:
            patch.install()
            patch.remove()
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        logger.warning(
            "trainguard does not know this version of %s, and checks its loss only for NaN: %r",
            file.split("_")[0],
            error,
        )
        return []
    return patches
