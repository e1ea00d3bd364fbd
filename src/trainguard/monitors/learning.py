"""Follows whether the loss depends on the audio, and gives that to metrics and the run folder."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..incidents import readings
from ..incidents.findings import Finding
from ..incidents.folder import RunFolder
from ..incidents.readings import Reading
from ..incidents.reporter import Reporter
from ..watch.model.models import ModelGuard
from ..watch.step.optimizers import Optimizers
from .functions import by_function
from .plateau import Course, Sample
from .pointers import Pointers
from .protocol import Monitor, Trained

# The metrics, and the level at which a run ends or begins, are over so many readings.
_LATEST, _FIRST = 5, 2
# A restart is judged by this factor, and by so many nats, since a loss near zero wanders.
_SETBACK, _LEAST_SETBACK = 5, 1.0
# A run with such a gain needs no closer look.
_CLEAR_GAIN = 1.0


class LearningMonitor(Monitor):
    def __init__(self, reporter: Reporter, models: ModelGuard, optimizers: Optimizers) -> None:
        self._reporter, self._optimizers = reporter, optimizers
        self._pointers = Pointers(models, optimizers)
        self._path: Path | None = None
        # For each function: what the run folder ended on, and this run's first losses.
        self._ended: dict[str, tuple[list[Reading], list[float]]] = {}
        # Each is given the metrics whenever they have changed.
        self.listeners: list[Callable[[dict[str, float]], object]] = []
        self.on_stage()

    def on_stage(self) -> None:
        self._courses = by_function(Course)
        self._latest: deque[Reading] = deque(maxlen=_LATEST)

    def metrics(self) -> dict[str, float]:
        latest = list(self._latest)
        columns = {
            "audio_gain": [each.audio_gain for each in latest],
            "blank_share": [each.blank_share for each in latest if each.blank_share is not None],
        }
        return {f"trainguard/{name}": statistics.fmean(own) for name, own in columns.items() if own}

    def on_folder(self, folder: RunFolder | None) -> None:
        self._path, self._ended = readings.path_of(*folder.place[:2]) if folder else None, {}
        with self._reporter.log.survives("read the loss of the earlier run"):
            for each in readings.read(self._path, only_the_end=True) if self._path else ():
                self._ended.setdefault(each.function, ([], []))[0].append(each)

    def on_measured(self, call: Trained, gains: Sequence[Any], level: float) -> list[Finding]:
        found, course = self._pointers.note_rows(call), self._courses(call.function)
        samples = list(filter(None, map(Sample.of, gains)))
        if samples:
            # A hybrid model is learning as soon as one of its heads is.
            sample = samples[0]._replace(gain=max(each.gain for each in samples))
            share = next(
                (each.blank_share for each in samples if each.blank_share is not None), None
            )
            reading = Reading(call.info.step, call.name, sample.loss, sample.gain, share)
            self._publish(reading)
            found += self._after_restart(reading)
            tracker, rate = self._reporter.tracker, self._optimizers.highest_rate()
            course.add(
                sample, level, tracker.due_steps - tracker.skipped_steps, rate, str(call.info.where)
            )
            if sample.gain < _CLEAR_GAIN and not self._reporter.has_advised("not-learning"):
                plateau = course.plateau(partial(self._pointers.has_cause, rate))
                found += [self._pointers.advice(plateau, call, share, rate)] if plateau else []
        return self._reporter.news(found)

    def _publish(self, reading: Reading) -> None:
        self._latest.append(reading)
        with self._reporter.log.survives("write the audio gain"):
            if self._path is not None:
                readings.append(self._path, reading)
        for listener in self.listeners:
            listener(self.metrics())

    def _after_restart(self, reading: Reading) -> list[Finding]:
        earlier, losses = self._ended.get(reading.function, ([], []))
        losses.append(reading.loss)
        if len(losses) != _FIRST or len(earlier) < _LATEST:
            del losses[_FIRST:]
            return []
        del self._ended[reading.function]
        ended, began = statistics.median(each.loss for each in earlier[-_LATEST:]), min(losses)
        # An epoch that is not shuffled may begin on harder data than it ends on.
        hardest = max(each.loss for each in earlier[len(earlier) // 2 :])
        if began < max(_SETBACK * ended, hardest + _LEAST_SETBACK):
            return []
        found = f"this run begins at a loss of {began:.3g} for each token, and the last one in its "
        found += f"run folder ended on {ended:.3g}."
        details = {"best": ended, "level": began}
        return [Finding("bad-restart", found, "logged", details=details)]
