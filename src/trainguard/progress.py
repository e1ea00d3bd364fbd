"""What each thread of the training loop is doing, for whoever watches from another thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

# These are in the order in which a step passes through them.
OUTSIDE, LOADING, LOSS, BACKWARD, STEP = PHASES = ("outside", "loading", "loss", "backward", "step")


class Activity(NamedTuple):
    phase: str
    # It gives the ids or items in hand, and is called only by the watcher.
    names: Callable[[], Sequence[str]]


class Progress:
    def __init__(self) -> None:
        # It grows whenever any thread enters or leaves a phase.
        self.events = 0
        self.activities: dict[int, Activity] = {}
        # The thread that last computed a loss, or else the one that started first.
        self.loop_thread: int | None = None

    def enter(self, phase: str, names: Callable[[], Sequence[str]]) -> Activity | None:
        """Returns what to give to `leave`. A closure computes its loss inside a step."""
        thread = threading.get_ident()
        if phase == LOSS or self.loop_thread is None:
            self.loop_thread = thread
        outer, self.activities[thread] = self.activities.get(thread), Activity(phase, names)
        self.events += 1
        return outer

    def leave(self, outer: Activity | None) -> None:
        if not self.activities:
            return
        if outer is None:
            self.activities.pop(threading.get_ident(), None)
        else:
            self.activities[threading.get_ident()] = outer
        self.events += 1
