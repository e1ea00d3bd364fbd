"""Judges the readings of one loss function: whether there is no gain, and the loss has stopped."""

from __future__ import annotations

import math
from bisect import bisect
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class _Rule(NamedTuple):
    """Over so many optimizer steps, the gain and the fall of the loss are both below these."""

    updates: int
    gain: float
    fall: float
    needs_cause: bool = False


# A slow start has a small gain, and so has a deaf model that knows how long an utterance is.
# Only the loss tells those two apart, and it needs more steps to do so.
_RULES = _Rule(500, 0.02, 0.015), _Rule(800, 0.3, 0.02), _Rule(400, 0.4, 0.05, needs_cause=True)
_FEWEST_POINTS, _MOST_POINTS = 20, 5000
_RISING = 1.05
# Below this loss for each token there is little left to gain, as when all rows have one text.
_SOLVED = 0.5


class Sample(NamedTuple):
    """One loss of one measured call. The numbers are in nats for each token."""

    loss: float
    gain: float
    blank_share: float | None

    @classmethod
    def of(cls, columns: Any) -> Sample | None:
        table = np.asarray(columns, float)
        own, other, tokens, *of_ctc = table[:, np.isfinite(table).all(0) & (table[2] > 0)]
        if not len(own):
            return None
        share = float(of_ctc[1].sum() / of_ctc[0].sum()) if of_ctc else None
        return cls(
            float(own.sum() / tokens.sum()), float((other - own).sum() / tokens.sum()), share
        )


class Plateau(NamedTuple):
    since: str
    loss: float
    gain: float


class _Point(NamedTuple):
    updates: int
    rate: float
    # The mean loss of all calls since the point before, which is steadier than the sample's.
    level: float
    loss: float
    gain: float


class Course:
    def __init__(self) -> None:
        self._points: deque[_Point] = deque(maxlen=_MOST_POINTS)
        self._places: deque[str] = deque(maxlen=_MOST_POINTS)

    def add(
        self, sample: Sample, level: float, updates: int, rate: float | None, place: str
    ) -> None:
        self._points.append(_Point(updates, rate or 0.0, level, sample.loss, sample.gain))
        self._places.append(place)

    def plateau(self, has_cause: Callable[[], bool]) -> Plateau | None:
        """`has_cause` says whether something else shows that this run cannot learn."""
        points = list(self._points)
        for rule in _RULES:
            start = bisect(points, (points[-1].updates - rule.updates, math.inf)) - 1
            start = min(start, len(points) - _FEWEST_POINTS)
            # During a warm-up the rate may still be too low to learn with.
            if start < 0 or points[-1].rate > _RISING * points[start].rate:
                continue
            _, _, levels, losses, gains = np.array(points[start + 1 :]).T
            loss, gain = losses.mean(), max(gains.mean(), gains[len(gains) // 2 :].mean())
            is_flat = gain < rule.gain and loss > _SOLVED and _fall(levels) < rule.fall
            if is_flat and (not rule.needs_cause or has_cause()):
                return Plateau(self._places[start], float(loss), float(gains.mean()))
        return None


def _fall(levels: NDArray[np.float64]) -> float:
    """The share by which the second half lies below the first, plus its standard error."""
    first, second = np.array_split(levels, 2)
    error = np.sqrt(first.var() / len(first) + second.var() / len(second))
    return float((first.mean() - second.mean() + error) / max(first.mean(), 1e-9))
