"""Notices a clip in other units than the rest, and audio at another sampling rate."""

from __future__ import annotations

import statistics
from collections import defaultdict, deque
from typing import Any

import numpy as np

from ..incidents.findings import Finding, Utterance
from ..incidents.reporter import Reporter
from ..layouts.view import BatchView, Kind, frames_of
from ..watch.batch_info import BatchInfo
from .protocol import Monitor

_REMEMBERED, _FEWEST = 15, 3
# int16 units multiply audio by 32,768, and add 21 to its log-mel features.
_PEAK_ABOVE, _BULK_ABOVE = 10.0, 3.0


class InputMonitor(Monitor):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._peaks: dict[Kind, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._first_rate: int | None = None

    def on_batch(self, view: BatchView, info: BatchInfo, peak: float | None) -> list[Finding]:
        found = []
        if peak is not None and not self._reporter.has_advised("input-scale"):
            peaks = self._peaks[view.kind]
            if len(peaks) < _FEWEST or peak > min(peaks) + _PEAK_ABOVE:
                found += self._check_scale(view, peak, peaks)
            peaks.append(peak)
        if view.rates and not self._reporter.has_advised("mixed-sampling-rate"):
            found += self._check_rates(view)
        return found and self._reporter.news(found)

    def _check_scale(self, view: BatchView, peak: float, peaks: deque[float]) -> list[Finding]:
        usual = statistics.median(peaks) if len(peaks) >= _FEWEST else None
        if usual is None:
            # The first batches have only their own rows to go by, which would cost a read.
            if peak < _PEAK_ABOVE or len(view.utterances) < _FEWEST or not view.inputs.is_cpu:
                return []
        elif peak <= usual + _PEAK_ABOVE or peak <= 1.5 * usual:
            return []
        rows = {index: each for index, each in frames_of(view).items() if each.size}
        if usual is None:
            usual = (
                statistics.median_low(float(each.max()) for each in rows.values()) if rows else peak
            )
        for index, values in rows.items():
            # A click has a high peak too, so a good part of the row must lie above the usual peak.
            if values.max() > usual + _PEAK_ABOVE and np.quantile(values, 0.85) > max(
                1.5 * usual, usual + _BULK_ABOVE
            ):
                utterance, own = view.utterances[index], float(values.max())
                found = f"{utterance.id} peaks at {own:.5g}, and the usual peak is {usual:.3g}."
                details = {"peak": own, "usual": usual}
                return [_advice("input-scale", found, utterance, index, details)]
        return []

    def _check_rates(self, view: BatchView) -> list[Finding]:
        self._first_rate = self._first_rate or next(iter(view.rates))
        for rate, index in view.rates.items():
            if rate != self._first_rate:
                utterance = view.utterances[index]
                found = (
                    f"{utterance.id} is at {rate} Hz, and earlier cuts at {self._first_rate} Hz."
                )
                details = {"rates": [self._first_rate, rate]}
                return [_advice("mixed-sampling-rate", found, utterance, index, details)]
        return []


def _advice(
    code: str, found: str, utterance: Utterance, index: int, details: dict[str, Any]
) -> Finding:
    return Finding(code, found, "logged", named=(utterance,), rows=(index,), details=details)
