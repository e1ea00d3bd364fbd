"""Notices a loss that has risen far above its best level, and stays there."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field

from ..incidents.findings import Finding
from ..incidents.reporter import Reporter
from .functions import by_function
from .protocol import Monitor, Trained

# A level is the median of so many calls, which no spike moves.
_WINDOW = 20
_RISE = 10


@dataclass
class _Levels:
    first: float | None = None
    best: float = float("inf")
    # The step and the loss of each call of the open window, and of the two before it.
    recent: list[tuple[int, float]] = field(default_factory=list)
    calls: int = 0
    windows_above: int = 0


class DivergenceMonitor(Monitor):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._functions = by_function(_Levels)

    def on_loss(self, call: Trained) -> list[Finding]:
        if call.total is None:
            return []
        levels = self._functions(call.function)
        levels.recent.append((call.info.step, call.total))
        levels.calls += 1
        if levels.calls % _WINDOW:
            return []
        del levels.recent[: -3 * _WINDOW]
        level = statistics.median(value for _, value in levels.recent[-_WINDOW:])
        levels.first = level if levels.first is None else levels.first
        levels.best = min(levels.best, level)
        # A loss near zero may wander tenfold and mean nothing, so it must also undo its learning.
        limit = max(_RISE * levels.best, levels.first / 2)
        levels.windows_above = (
            levels.windows_above + 1 if level > limit and levels.best >= 0 < limit else 0
        )
        if levels.windows_above < 2:
            return []
        steps, values = zip(*levels.recent)
        start = next(
            at
            for at in range(len(values))
            if min(values[at : at + 3]) > limit or at == len(values) - 1
        )
        found = f"the loss had fallen to {levels.best:.3g}, and has been near {level:.4g} "
        found += f"since step {steps[start]}."
        details = {"best": levels.best, "level": level, "since": steps[start]}
        return self._reporter.news([Finding("divergence", found, "logged", details=details)])
