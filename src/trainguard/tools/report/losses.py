"""The loss and the audio gain over a run, in a size that does not grow with the run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...incidents import readings
from ...incidents.suspects import score_files
from .restarts import offsets_of, step_records

_POINTS = 400


def loss_curve(run_dirs: Sequence[Path]) -> list[tuple[int, float]]:
    """Steps and mean losses for each frame."""
    records = (step_records(path) for path in score_files(run_dirs))
    return _means([(each["tag"], each["value"]) for each in records if each is not None])


def gain_curve(run_dirs: Sequence[Path]) -> list[tuple[int, float, float | None]]:
    """Steps, mean audio gains and mean blank shares."""
    paths = (path for each in run_dirs for path in sorted(each.glob(readings.FILES)))
    rows = ([(r.step, r.audio_gain, r.blank_share) for r in readings.read(path)] for path in paths)
    ranks = [np.array(each, float).T for each in rows if each]
    shares = dict(_means([(steps, own) for steps, _, own in ranks]))
    gains = _means([(steps, own) for steps, own, _ in ranks])
    return [(step, gain, shares.get(step)) for step, gain in gains]


def _means(ranks: Sequence[tuple[NDArray[Any], NDArray[Any]]]) -> list[tuple[int, float]]:
    """Each rank has steps and values. A restart from step 1 is put after the rest."""
    every = [steps.astype(np.int64) for steps, _ in ranks]
    every = [steps + offsets_of(steps) for steps in every]
    width = int(max((steps.max() for steps in every), default=0)) // _POINTS + 1
    totals, counts = np.zeros(_POINTS + 1), np.zeros(_POINTS + 1)
    for steps, (_, values) in zip(every, ranks):
        known = np.isfinite(values)
        totals += np.bincount(steps[known] // width, values[known], _POINTS + 1)
        counts += np.bincount(steps[known] // width, minlength=_POINTS + 1)
    return [
        (int(at) * width + width // 2, float(totals[at] / counts[at]))
        for at in np.flatnonzero(counts)
    ]
