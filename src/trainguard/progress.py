"""What each thread of the training loop is doing, for whoever watches from another thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, Optional

# These are in the order in which a step passes through them.
OUTSIDE, LOADING, LOSS, BACKWARD, STEP = PHASES = ("outside", "loading", "loss", "backward", "step")
# A phase, and a function that gives the ids or items in hand. Only the watcher calls that.
Activity = Optional[tuple[str, Callable[[], Sequence[str]]]]


class _OfThread(threading.local):
    def __init__(self, by_thread: dict[int, dict[str, Any]]) -> None:
        # Whoever sets it puts the earlier one back, since a closure computes a loss inside a step.
        self.activity: Activity = None
        by_thread[threading.get_ident()] = vars(self)


class Progress:
    def __init__(self) -> None:
        self._by_thread: dict[int, dict[str, Any]] = {}
        self.thread = _OfThread(self._by_thread)
        # The thread that last computed a loss or stepped, or else the one that made the guard.
        self.loop_thread = threading.get_ident()

    def busiest(self) -> tuple[int, Activity]:
        """The loop's thread, unless it is idle and a prefetcher waits for the loader."""
        activities = {key: own["activity"] for key, own in self._by_thread.copy().items()}
        busy = (key for key in (self.loop_thread, *activities) if activities.get(key))
        thread = next(busy, self.loop_thread)
        return thread, activities.get(thread)
