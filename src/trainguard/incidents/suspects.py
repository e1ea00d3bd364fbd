"""Judges the stored scores of all ranks and restarts: which transcripts are probably wrong."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import scores
from .journal import require_folder
from .log import logger
from .scores import THRESHOLD, Chunk

FEWEST_VISITS = 3
# Once a model has learnt its data by heart, only so many of an utterance's visits still count.
_MOST_MEMORISED_VISITS = 10
# What is usual in a corpus is judged from a sample of its utterances with about so many visits.
_SAMPLE = 500_000
# A suspect must also lie so many robust standard deviations above the corpus's median.
_DEVIATIONS = 3 * 1.4826


@dataclass(frozen=True)
class Suspect:
    """An utterance whose loss stays high. `score` is the mean log of its ratio to its peers'."""

    id: str
    score: float
    visits: int


class Verdict(NamedTuple):
    suspects: list[Suspect]
    # Why nothing could be judged, or else `None`.
    why_not: str | None = None


class _Means(NamedTuple):
    keys: NDArray[np.uint64]
    scores: NDArray[np.float64]
    visits: NDArray[np.int64]


def suspects(run_dir: str | os.PathLike[str]) -> list[Suspect]:
    """The utterances whose transcripts are probably wrong, worst first. Listen before you delete.

    With too few visits to judge, it logs a warning and returns an empty list.
    """
    found, why_not = judge([Path(run_dir).expanduser()])
    if why_not is not None:
        logger.warning("%s", why_not)
    return found


def judge(run_dirs: Sequence[Path]) -> Verdict:
    paths = score_files(run_dirs)
    names, rest = {}, b""
    for chunk in chunks_of(paths):
        text, rest = scores.split_text(rest + chunk.text)
        names.update(dict.fromkeys(scores.names_in(text)))
    by_key = {scores.key_of(name): name for name in names}
    # A mean is high only if some visit is, and then its name was written.
    means, high = _suspects_among(paths, np.sort(np.fromiter(by_key, np.uint64, len(by_key))))
    if not len(means.keys):
        return Verdict(
            [], "No utterance was scored. That takes ids, and a CTC or RNN-T loss in training."
        )
    rows = zip(*(column[high].tolist() for column in means))
    found = [Suspect(by_key[key], score, visits) for key, score, visits in rows if key in by_key]
    # A few utterances may have more visits than epochs, as after icefall's check for memory.
    if not found and (means.visits >= FEWEST_VISITS).mean() < 0.5:
        why = f"Too few visits to judge most transcripts: that takes {FEWEST_VISITS} epochs."
        return Verdict([], why)
    return Verdict(sorted(found, key=lambda each: (-each.score, each.id)))


def scores_of_suspects(paths: Sequence[Path], keys: NDArray[np.uint64]) -> dict[int, float]:
    """The mean score of each of these sorted `keys` that `suspects` would name."""
    means, high = _suspects_among(paths, keys)
    high &= is_among(means.keys, keys)
    return dict(zip(means.keys[high].tolist(), means.scores[high].tolist()))


def _suspects_among(
    paths: Sequence[Path], keys: NDArray[np.uint64]
) -> tuple[_Means, NDArray[np.bool_]]:
    """The one rule for a suspect. It judges these sorted `keys`, against a sample of the rest."""
    every = np.uint64(1 + sum(path.stat().st_size for path in paths) // 16 // _SAMPLE)
    means = _means(paths, lambda found: (found % every == 0) | is_among(found, keys))
    judged = means.visits >= FEWEST_VISITS
    usual = means.scores[judged & (means.keys % every == 0)]
    middle = np.median(usual) if len(usual) else 0.0
    spread = np.median(np.abs(usual - middle)) if len(usual) else 0.0
    return means, judged & (means.scores > max(THRESHOLD, middle + _DEVIATIONS * spread))


def score_files(run_dirs: Sequence[Path]) -> list[Path]:
    return [path for each in run_dirs for path in sorted(require_folder(each).glob(scores.FILES))]


def chunks_of(paths: Sequence[Path]) -> Iterator[Chunk]:
    return (chunk for path in paths for chunk, _ in scores.read(path))


def is_among(keys: NDArray[np.uint64], ordered: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """As `np.isin`, which would sort `ordered` again at each call."""
    found = np.zeros(len(keys), bool)
    if len(ordered):
        # The search is several times as fast for keys that are in order.
        order = np.argsort(keys)
        places = np.searchsorted(ordered, keys[order]).clip(max=len(ordered) - 1)
        found[order] = ordered[places] == keys[order]
    return found


def _means(paths: Sequence[Path], is_wanted: Any) -> _Means:
    columns: list[list[NDArray[Any]]] = [[], [], [], []]
    for chunk in chunks_of(paths):
        wanted = is_wanted(chunk.keys) & np.isfinite(chunk.scores)
        visited: list[NDArray[Any]] = [
            chunk.keys,
            chunk.scores,
            chunk.microseconds,
            chunk.memorised,
        ]
        for column, values in zip(columns, visited):
            column.append(values[wanted])
    if not any(map(len, columns[0])):
        return _Means(np.empty(0, np.uint64), np.empty(0), np.empty(0, np.int64))
    keys, values, times, memorised = (np.concatenate(columns.pop(0)) for _ in range(4))
    order = np.lexsort((times, keys))
    del times
    keys, values, memorised = keys[order], values[order], memorised[order]
    del order
    starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    visits = np.diff(starts, append=len(keys))
    earlier = np.arange(len(keys), dtype=np.int32) - np.repeat(starts.astype(np.int32), visits)
    # At a first visit the model has heard nothing of the utterance, and maybe nothing at all.
    counts = (earlier > 0) & ~(memorised & (earlier >= _MOST_MEMORISED_VISITS))
    totals = np.add.reduceat(values * counts, starts, dtype=np.float64)
    counted = np.add.reduceat(counts, starts, dtype=np.int32)
    return _Means(keys[starts], totals / counted.clip(min=1), visits)
