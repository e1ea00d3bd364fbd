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
from .locating import find_run_folder
from .log import logger
from .record import UsageError
from .scores import THRESHOLD, Chunk

FEWEST_VISITS = 2
# Once a model has learnt its data by heart, only so many of an utterance's visits still count.
_MOST_MEMORISED_VISITS = 10
# Tokens that change more often than this are drawn anew each time, as under BPE dropout.
_MOST_CORRECTIONS = 2
# What is usual in a corpus is judged from a sample of its utterances with about so many visits.
_SAMPLE = 500_000
# A suspect must also lie so many robust standard deviations above the corpus's median.
_DEVIATIONS = 3 * 1.4826


@dataclass(frozen=True)
class Suspect:
    """An utterance whose loss stays high. `score` is the log of its ratio to its peers'."""

    id: str
    score: float
    visits: int


class Verdict(NamedTuple):
    suspects: list[Suspect]
    # Why nothing could be judged, or else `None`.
    why_not: str | None = None
    # The highest scorers, whether or not they are suspects.
    worst: Sequence[Suspect] = ()


class _Means(NamedTuple):
    keys: NDArray[np.uint64]
    scores: NDArray[np.float64]
    visits: NDArray[np.int64]
    # Of the transcript that was judged. It is -1 for one that is drawn anew at each visit.
    digests: NDArray[np.int64]


def suspects(run_dir: str | os.PathLike[str], *, top: int | None = None) -> list[Suspect]:
    """The utterances whose transcripts are probably wrong, worst first. Listen before you delete.

    With `top` it gives the worst so many, whether or not they pass the threshold. With too few
    visits to judge, it logs a warning.
    """
    if top is not None and (not isinstance(top, (int, np.integer)) or top < 0):
        raise UsageError(f"suspects(top={top!r}): give a whole number, 0 or more.")
    path = Path(run_dir).expanduser()
    verdict = judge([find_run_folder(path) or path], top or 0)
    if verdict.why_not is not None:
        logger.warning("%s", verdict.why_not)
    return verdict.suspects if top is None else list(verdict.worst)


def judge(run_dirs: Sequence[Path], top: int = 0) -> Verdict:
    paths = score_files(run_dirs)
    names, rest = {}, b""
    for chunk in chunks_of(paths):
        text, rest = scores.split_text(rest + chunk.text)
        names.update(dict.fromkeys(scores.names_in(text)))
    by_key = {scores.key_of(name): name for name in names}
    # A mean is high only if some visit is, and then its name was written.
    keys = np.sort(np.fromiter(by_key, np.uint64, len(by_key)))
    means, high = _suspects_among(paths, keys)
    if not len(means.keys):
        why = "No utterance was scored. That takes ids, and a CTC, RNN-T or cross-entropy loss "
        why += "whose rows are those of the batch, in its order."
        return Verdict([], why)

    def ranked(chosen: NDArray[Any]) -> list[Suspect]:
        rows = zip(*(column[chosen].tolist() for column in means))
        found = (Suspect(by_key[key], score, visits) for key, score, visits, _ in rows)
        return sorted(found, key=lambda each: (-each.score, each.id))

    is_named, is_judged = is_among(means.keys, keys), means.visits >= FEWEST_VISITS
    # A few utterances may have more visits than epochs, as after icefall's check for memory.
    is_early = is_judged.mean() < 0.5
    places = np.flatnonzero(is_named & (is_judged | is_early))
    found = ranked(high & is_named)
    worst = ranked(places[np.argsort(-means.scores[places], kind="stable")[:top]])
    why = f"Too few visits to judge most transcripts: that takes {FEWEST_VISITS} epochs."
    return Verdict(found, why if is_early and not found else None, worst)


def scores_of_suspects(
    paths: Sequence[Path], keys: NDArray[np.uint64]
) -> dict[int, tuple[float, int]]:
    """The score and the digest of each of these sorted `keys` that `suspects` would name."""
    means, high = _suspects_among(paths, keys)
    high &= is_among(means.keys, keys)
    pairs = zip(means.scores[high].tolist(), means.digests[high].tolist())
    return dict(zip(means.keys[high].tolist(), pairs))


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
    columns: list[list[NDArray[Any]]] = [[], [], [], [], []]
    for chunk in chunks_of(paths):
        wanted = is_wanted(chunk.keys) & np.isfinite(chunk.scores)
        visited: Sequence[Any] = chunk[:5]
        for column, values in zip(columns, visited):
            column.append(values[wanted])
    if not any(map(len, columns[0])):
        return _Means(np.empty(0, np.uint64), np.empty(0), *np.empty((2, 0), np.int64))
    keys, values, times, memorised, digests = (np.concatenate(columns.pop(0)) for _ in range(5))
    order = np.lexsort((times, keys))
    del times
    is_current, digests = _of_latest_transcript(keys[order], digests[order])
    order = order[is_current]
    keys, values, memorised = keys[order], values[order], memorised[order]
    del order
    starts = _starts(keys)
    visits = np.diff(starts, append=len(keys))
    earlier = np.arange(len(keys), dtype=np.int32) - np.repeat(starts.astype(np.int32), visits)
    counts = ~(memorised & (earlier >= _MOST_MEMORISED_VISITS))
    # At its first visits the model may be poor at everything, so later ones take their place.
    first = (np.add.reduceat(counts, starts, dtype=np.int32) // 4).clip(min=1)
    counts &= earlier >= np.repeat(first * (visits > FEWEST_VISITS), visits)
    del earlier, memorised
    counted = np.add.reduceat(counts, starts, dtype=np.int32)
    return _Means(keys[starts], _lower_of_two(values[counts], counted), visits, digests)


def _starts(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))


def _of_latest_transcript(
    keys: NDArray[np.uint64], digests: NDArray[np.uint32]
) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """Which visits count, and each utterance's digest.

    A transcript that was corrected, or an index that is now another item's, starts afresh.
    """
    starts = _starts(keys)
    visits = np.diff(starts, append=len(keys))
    is_new = np.concatenate([[False], (digests[1:] != digests[:-1]) & (digests[:-1] != 0)])
    is_new[starts] = False
    changes = is_new.cumsum(dtype=np.int32)
    last = starts + visits - 1
    varies = changes[last] - changes[starts] > _MOST_CORRECTIONS
    is_current = changes >= np.repeat(changes[last] * ~varies, visits)
    return is_current, np.where(varies, -1, digests[last].astype(np.int64))


def _lower_of_two(values: NDArray[np.float32], sizes: NDArray[np.int32]) -> NDArray[np.float64]:
    """For each run of `sizes` values, the mean of the lower one of any two.

    A wrong transcript scores high at every visit, and a hard utterance only at some.
    """
    groups, starts = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), sizes.cumsum() - sizes
    values = values[np.lexsort((values, groups))]
    from_the_top = (starts + sizes)[groups] - np.arange(len(values))
    return np.add.reduceat(values * (2 * from_the_top - 1), starts) / np.square(sizes, dtype=float)
