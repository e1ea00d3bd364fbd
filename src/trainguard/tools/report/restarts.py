"""Puts the steps of a run that was restarted on one axis, each restart after the run before it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...incidents.record import Incident
from ...incidents.suspects import chunks_of, score_files


def step_records(path: Path) -> NDArray[Any] | None:
    parts = [chunk.steps.copy() for chunk in chunks_of([path])]
    return np.concatenate(parts) if any(map(len, parts)) else None


def offsets_of(steps: NDArray[np.int64]) -> NDArray[np.int64]:
    """What to add to each step. A run that loaded the guard's state goes on by itself."""
    is_restart = (steps[1:] < steps[:-1]) & (steps[1:] <= max(2 * steps[0], steps[0] + 8))
    return np.cumsum(np.append(0, steps[:-1] * is_restart))


class _Restart(NamedTuple):
    # The times of the last score before it and of the first after it.
    ended: float
    began: float
    last_step: int

    def precedes(self, time: float, step: int) -> bool:
        """Between the two scores, either run may have written, and only the step tells which."""
        return time > self.began or (time > self.ended and step < self.last_step)


class Restarts:
    """The scores show each restart. Without them, it shows only where the journal's steps fall."""

    def __init__(self, run_dirs: Sequence[Path]) -> None:
        self._restarts: dict[str, list[_Restart]] = {}
        for path in score_files(run_dirs):
            records = step_records(path)
            if records is not None:
                steps, times = records["tag"].astype(np.int64), records["key"] / 1e6
                ends = np.flatnonzero(np.diff(offsets_of(steps)))
                columns = (times[ends], times[ends + 1], steps[ends])
                self._restarts[path.stem] = list(map(_Restart, *(c.tolist() for c in columns)))
        # For each rank with no scores: the step of its latest incident, and what was added to it.
        self._latest: dict[int, tuple[int, int]] = {}

    def step_of(self, time: float, incident: Incident) -> int:
        """Each rank's incidents must come in the order of its journal."""
        step, restarts = incident.step, self._restarts.get(f"scores-rank{incident.rank}")
        if restarts is not None:
            return step + sum(each.last_step for each in restarts if each.precedes(time, step))
        last, offset = self._latest.get(incident.rank, (0, 0))
        offset += last if 2 * step <= last else 0
        self._latest[incident.rank] = step, offset
        return step + offset
