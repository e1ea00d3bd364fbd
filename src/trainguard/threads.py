"""Looks at what each thread is running."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def current_frames() -> dict[int, FrameType]:
    """The top frame of each thread, by the thread's id."""
    # Python 3.11 may collect garbage while this call holds the lock on the list of threads.
    # Freeing a `threading.local` takes the same lock, and the process would hang for good.
    with collector_paused():
        return sys._current_frames()
