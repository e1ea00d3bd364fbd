"""Notices a loss that explodes, or that has risen far above its best level and stays there."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..incidents.findings import Finding
from ..incidents.record import Incident
from ..incidents.reporter import Reporter
from ..watch.step.optimizers import Optimizers
from .functions import by_function
from .protocol import Monitor, Trained

# A level is the median of so many calls, which no spike moves.
_WINDOW = 20
_RISE = 10
# Until a level is known only the first loss is, and one batch may be far from the usual.
_EXPLOSION, _CALLS_TO_EXPLODE = 30, 10
# A loss counts as usual up to this share of the limit.
_USUAL = 0.3


class _Level(NamedTuple):
    loss: float
    # As `Call.extent`. A summed loss grows with its utterances, as under a short-first curriculum.
    size: float
    width: float


@dataclass
class _Levels:
    first: float | None = None
    # The best level, or before there is one, the first loss.
    best: _Level | None = None
    # A loss is too high above this, for a batch like those of `best`.
    limit: float = math.inf
    window: list[tuple[float, int, int]] = field(default_factory=list)
    windows_above: int = 0
    # The calls in a row that were too high, where the first of them was, and the latest loss.
    high: int = 0
    since: tuple[int, str] = (0, "")
    latest: float = 0.0
    # The loss for each token of CTC or RNN-T, at its best and at the last measured call.
    best_of_rows = latest_of_rows = math.inf


class DivergenceMonitor(Monitor):
    def __init__(self, reporter: Reporter, optimizers: Optimizers) -> None:
        self._reporter, self._rate = reporter, optimizers.highest_rate
        self.on_stage()

    def on_stage(self) -> None:
        self._functions: Callable[[int], _Levels] = by_function(_Levels)
        self._latest = _Levels()

    def on_loss(self, call: Trained) -> list[Finding]:
        if call.total is None:
            return []
        levels = self._latest = self._functions(call.function)
        loss, (size, width) = call.total, call.extent
        if levels.best is None:
            levels.best = _Level(loss, size, width)
            levels.limit = max(_EXPLOSION * loss, 1) if loss > 0 else math.inf
        limit = levels.limit * max(1, size / levels.best.size, width / levels.best.width)
        levels.high, levels.latest = levels.high + 1 if loss > limit else 0, loss
        if levels.high == 1 and not levels.windows_above:
            levels.since = call.info.step, str(call.info.where)
        self._reporter.soundness.note(call.info, loss <= _USUAL * limit, levels.high)
        levels.window.append((loss, size, width))
        if levels.first is None and levels.high == _CALLS_TO_EXPLODE:
            return self._advice(levels, loss)
        return self._after_window(levels) if len(levels.window) == _WINDOW else []

    def on_measured(self, call: Trained, gains: Sequence[Any], level: float) -> list[Finding]:
        if call.rows:
            levels = self._functions(call.function)
            levels.best_of_rows, levels.latest_of_rows = min(levels.best_of_rows, level), level
        return []

    def on_incident(self, incident: Incident) -> None:
        """A loss that has exploded may turn NaN, and end the run, before any window is full."""
        if self._reporter.soundness.follows_explosion(
            incident.code, incident.action, incident.step
        ):
            for finding in self._advice(self._latest, self._latest.latest):
                self._reporter.advise(finding, incident.step)

    def _after_window(self, levels: _Levels) -> list[Finding]:
        level, best = _Level(*map(statistics.median, zip(*levels.window))), levels.best
        levels.window = []
        if best is None:
            return []
        is_above = level.loss > levels.limit * max(
            1, level.size / best.size, level.width / best.width
        )
        levels.windows_above = levels.windows_above + 1 if is_above else 0
        if not is_above and (levels.first is None or level.loss < best.loss):
            levels.first = level.loss if levels.first is None else levels.first
            # A loss near zero may wander tenfold and mean nothing, so it must undo its learning.
            limit = max(_RISE * level.loss, levels.first / 2)
            levels.best, levels.limit = level, limit if level.loss >= 0 < limit else math.inf
        if (
            levels.windows_above >= 2
            and levels.latest_of_rows < _USUAL * _RISE * levels.best_of_rows
        ):
            # The recogniser is as good as ever, so a term of the loss has been switched on.
            levels.best = levels.first = None
            levels.windows_above = 0
        return self._advice(levels, level.loss) if levels.windows_above >= 2 else []

    def _advice(self, levels: _Levels, level: float) -> list[Finding]:
        best, rate, (step, place) = (
            levels.best.loss if levels.best else 0,
            self._rate(),
            levels.since,
        )
        found = f"the loss had fallen to {best:.3g}, and has been near {level:.4g} since {place}."
        fix = None
        if levels.first is None:
            found = f"the loss began at {best:.3g}, and has exploded to {level:.4g} since {place}."
            fix = "Lower the learning rate, or warm it up."
        found += f" The learning rate is {rate:.3g}." if rate else ""
        details = {"best": best, "level": level, "since": step, "rate": rate}
        return self._reporter.news(
            [Finding("divergence", found, "logged", fix=fix, details=details)]
        )
