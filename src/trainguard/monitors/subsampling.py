"""Drops the clips that ESPnet's encoder cannot subsample, before it raises on a batch of them."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from ..explain.batch.rules import Rules
from ..incidents.findings import Fault, Finding, group_faults
from ..incidents.reporter import Reporter
from ..layouts.view import BatchView
from ..watch.batch_info import BatchInfo
from ..watch.model.models import ModelGuard
from .protocol import Monitor

_FIX = "Filter out such clips, as with --min_wav_duration in asr.sh."


class SubsamplingMonitor(Monitor):
    def __init__(self, reporter: Reporter, models: ModelGuard) -> None:
        self._policy, self._models = reporter.policy, models

    def on_batch(self, view: BatchView, info: BatchInfo, peak: float | None) -> list[Finding]:
        self.is_idle = "espnet2" not in sys.modules
        least = 0 if self.is_idle else max(map(shortest_input, self._models.alive()), default=0)
        lengths = view.utterances.columns.lengths
        if min(lengths, default=least) >= least:
            return []
        # What the user's own limits drop is on record already.
        rules = Rules(self._policy.limits, view.kind)
        unit = "samples" if view.inputs.dim() == 2 else "frames"
        faults = [
            Fault("too-short", "dropped", f"has {size} {unit}, and subsampling needs {least}", row)
            for row, size in enumerate(lengths)
            if size < least and rules.span(0, size, view.width) is None
        ]
        found = group_faults(faults, dict(enumerate(view.utterances)))
        return [replace(each, fix=_FIX, needs_model=True) for each in found]


def shortest_input(model: Any) -> int:
    """It is zero unless the model is ESPnet's, with no frontend or with one that has an STFT."""
    embed = getattr(getattr(model, "encoder", None), "embed", None)
    check = getattr(sys.modules.get(type(embed).__module__), "check_short_utt", None)
    if check is None or not hasattr(model, "frontend"):
        return 0
    frames, stft = int(check(embed, 0)[1]), getattr(model.frontend, "stft", None)
    if frames < 0 or stft is None:
        return max(frames, 0) if model.frontend is None else 0
    padding = stft.n_fft // 2 if stft.center else 0
    # The padding is a reflection, and so must be shorter than the clip.
    return int(max((frames - 1) * stft.hop_length + stft.n_fft - 2 * padding, padding + 1))
