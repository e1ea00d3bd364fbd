"""The `trainguard` logger, rate-limited for each code."""

from __future__ import annotations

import logging
import time
from collections import Counter

from ..failures import is_device_error
from ..settings import Limits
from .record import Incident
from .text import describe_error, printable

logger = logging.getLogger("trainguard")


class Log:
    def __init__(self) -> None:
        self._shown: Counter[str] = Counter()
        self._held: Counter[str] = Counter()
        self._last: dict[str, float] = {}
        self._warned: set[str] = set()
        self.device_has_failed = False

    def incident(self, incident: Incident, limits: Limits) -> None:
        code, now = incident.code, time.monotonic()
        raised = incident.action == "raised"
        recent = now - self._last.setdefault(code, now) < limits.log_seconds
        if not raised and recent and self._shown[code] >= limits.log_burst:
            self._held[code] += 1
            return
        self._shown[code] += 1
        self._last[code] = now
        held = self._held.pop(code, 0)
        logger.log(
            logging.ERROR if raised else logging.WARNING,
            "%s%s%s",
            f"rank {incident.rank}, " if incident.rank else "",
            incident.message,
            f" ({held} more held back)" if held else "",
        )

    def flush(self) -> None:
        for code, held in self._held.items():
            logger.warning("%d more %s incidents were held back from this log.", held, code)
        self._held.clear()

    def once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", printable(message))

    def note_device_failure(self) -> None:
        """It has been reported, and from now on it only costs whatever else needs the device."""
        self.device_has_failed = True

    def survives(self, task: str) -> _Survival:
        """The guard's own troubles cost a warning, never the run."""
        return _Survival(self, task)

    def trouble(self, task: str, error: Exception | str) -> None:
        if not isinstance(error, str) and is_device_error(error):
            if self.device_has_failed:
                return
            # An earlier kernel has failed, and the guard only happened to be the next to wait.
            raise error
        why = error if isinstance(error, str) else describe_error(error)
        self.once(task, f"trainguard could not {task}: {why}. Training goes on.")


class _Survival:
    """This is a class because `contextmanager` is slower, and every step enters several."""

    def __init__(self, log: Log, task: str) -> None:
        self._log, self._task = log, task

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._log.trouble(self._task, error)
        return True
