"""The loss over a run, from the score files, in a size that does not grow with the run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...incidents.suspects import chunks_of, score_files

_POINTS = 400


def loss_curve(run_dirs: Sequence[Path]) -> list[tuple[int, float]]:
    """Steps and mean losses for each frame. A restart from step 1 is put after the rest."""
    ranks = []
    for path in score_files(run_dirs):
        parts = [
            (c.steps["tag"].astype(np.int64), c.steps["value"].copy()) for c in chunks_of([path])
        ]
        steps, losses = map(np.concatenate, zip(*parts)) if parts else (np.empty(0), np.empty(0))
        if len(steps):
            is_restart = (steps[1:] < steps[:-1]) & (steps[1:] <= steps[0])
            ranks.append((steps + np.cumsum(np.append(0, steps[:-1] * is_restart)), losses))
    if not ranks:
        return []
    width = int(max(steps.max() for steps, _ in ranks)) // _POINTS + 1
    totals, counts = np.zeros(_POINTS + 1), np.zeros(_POINTS + 1)
    for steps, losses in ranks:
        totals += np.bincount(steps // width, losses, _POINTS + 1)
        counts += np.bincount(steps // width, minlength=_POINTS + 1)
    return [
        (int(at) * width + width // 2, float(totals[at] / counts[at]))
        for at in np.flatnonzero(counts)
    ]
