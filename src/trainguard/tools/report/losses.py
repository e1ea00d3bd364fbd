"""The loss over a run, from the score files, in a size that does not grow with the run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...incidents.suspects import score_files
from .restarts import offsets_of, step_records

_POINTS = 400


def loss_curve(run_dirs: Sequence[Path]) -> list[tuple[int, float]]:
    """Steps and mean losses for each frame. A restart from step 1 is put after the rest."""
    ranks = []
    for path in score_files(run_dirs):
        records = step_records(path)
        if records is not None:
            steps = records["tag"].astype(np.int64)
            ranks.append((steps + offsets_of(steps), records["value"]))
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
