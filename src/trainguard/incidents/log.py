"""The `trainguard` logger, rate-limited for each code."""

from __future__ import annotations

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from ..compat.devices import process_rank
from ..failures import is_device_error, is_from_signal
from ..settings import Limits
from .record import Incident
from .text import as_flags, describe_error, printable

_NAME = "trainguard"
logger = logging.getLogger(_NAME)


def _progress_bars_cleared() -> AbstractContextManager[object]:
    """tqdm takes its bars off the terminal, and draws them again below the new line."""
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
    # Without its lock, a log line cannot wait for a thread or a worker that hangs while drawing.
    return nullcontext() if bars is None else bars.external_write_mode(sys.stderr, nolock=True)


class Log:
    def __init__(self) -> None:
        self._shown: Counter[str] = Counter()
        self._held: Counter[str] = Counter()
        self._last: dict[str, float] = {}
        self._warned: set[str] = set()
        self.device_has_failed = False
        # Under `trainguard run` there is no `Guard(...)` in the script to give an argument to.
        self.names_flags = False
        # A trainer with log files of its own is given each line too.
        self.copy_to: Callable[[str], None] | None = None
        self.last_summary: object = None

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
        rank = f"rank {incident.rank}, " if incident.rank else ""
        more = f" ({held} more held back)" if held else ""
        self._write(
            logging.ERROR if raised else logging.WARNING, f"{_NAME}: {rank}{incident.message}{more}"
        )

    def advice(self, text: str) -> str:
        """For the guard's own words, and never for a user's."""
        return as_flags(text) if self.names_flags else text

    def warn(self, text: str) -> None:
        rank = process_rank(0)
        self._write(logging.WARNING, f"{_NAME}: {f'rank {rank}, ' if rank else ''}{text}")

    def tell(self, text: str, rank: int, whose: str = "") -> None:
        """For what is no warning, and must be seen even where logging was never set up."""
        whose = whose or (f"rank {rank}" if rank else "")
        head = f"{_NAME}, {whose}:" if whose else f"{_NAME}:"
        text = f"{head}\n{text}" if "\n" in text else f"{head} {text}"
        if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
            self._write(logging.INFO, text)
            return
        with _progress_bars_cleared():
            print(text, file=sys.stderr, flush=True)
        if self.copy_to is not None:
            self.copy_to(text)

    def _write(self, level: int, text: str) -> None:
        with _progress_bars_cleared():
            logger.log(level, "%s", text)
        if self.copy_to is not None:
            self.copy_to(text)

    def flush(self) -> None:
        for code, held in self._held.items():
            self._write(
                logging.WARNING,
                f"{_NAME}: {held} more {code} incidents were held back from this log.",
            )
        self._held.clear()

    def restart(self) -> None:
        """For another experiment, whose first incidents are shown in full."""
        self._shown.clear()

    def once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            named = message if message.startswith(_NAME) else f"{_NAME}: {message}"
            self._write(logging.WARNING, printable(named))

    def note_device_failure(self) -> None:
        """It has been reported, and from now on it only costs whatever else needs the device."""
        self.device_has_failed = True

    def survives(self, task: str) -> _Survival:
        """The guard's own troubles cost a warning, never the run."""
        return _Survival(self, task)

    def trouble(self, task: str, error: Exception | str) -> None:
        if not isinstance(error, str) and is_from_signal(error):
            raise error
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
