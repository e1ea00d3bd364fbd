"""Follows the score files of all ranks during training, and keeps only the high scorers in mind."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..incidents import scores
from ..incidents.scores import THRESHOLD, Chunk
from ..incidents.suspects import FEWEST_VISITS, is_among

# At 20 bytes each, this bounds the list whatever the size of the corpus.
_MOST = 2**18


class Watchlist:
    """An utterance is on it from its first high score until its mean is low again."""

    def __init__(self, run_dir: Path | None) -> None:
        self._run_dir = run_dir
        self._offsets: dict[Path, int] = {}
        self._keys = np.empty(0, np.uint64)
        self._totals = np.empty(0)
        self._visits = np.empty(0, np.int32)

    def update(self) -> None:
        for path in sorted(self._run_dir.glob(scores.FILES)) if self._run_dir else ():
            for chunk, offset in scores.read(path, self._offsets.get(path, 0)):
                self._offsets[path] = offset
                self._add(chunk)

    def count(self) -> int:
        return int(self._are_suspect(slice(None)).sum())

    def scores_of(self, names: list[str]) -> dict[int, float]:
        """The mean score of each suspect among these, by its index."""
        keys = np.array([scores.key_of(name) for name in names], np.uint64)
        indexes = np.flatnonzero(is_among(keys, self._keys))
        places = np.searchsorted(self._keys, keys[indexes])
        means, suspect = self._totals[places] / self._visits[places], self._are_suspect(places)
        return dict(zip(indexes[suspect].tolist(), means[suspect].tolist()))

    def _are_suspect(self, places: slice | NDArray[np.intp]) -> NDArray[np.bool_]:
        visits = self._visits[places]
        return (visits >= FEWEST_VISITS) & (self._totals[places] > THRESHOLD * visits)

    def _add(self, chunk: Chunk) -> None:
        keys = np.union1d(self._keys, chunk.keys[chunk.scores > THRESHOLD])
        if not len(keys):
            return
        totals, visits = np.zeros(len(keys)), np.zeros(len(keys), np.int32)
        known = np.searchsorted(keys, self._keys)
        totals[known], visits[known] = self._totals, self._visits
        listed = is_among(chunk.keys, keys) & np.isfinite(chunk.scores)
        places = np.searchsorted(keys, chunk.keys[listed])
        # What is left out cannot be learnt by heart, so here every visit counts.
        np.add.at(totals, places, chunk.scores[listed])
        np.add.at(visits, places, 1)
        means = totals / visits.clip(min=1)
        kept = np.flatnonzero(means > THRESHOLD / 4)
        if len(kept) > _MOST:
            kept = np.sort(kept[np.argsort(-means[kept])[:_MOST]])
        self._keys, self._totals, self._visits = keys[kept], totals[kept], visits[kept]
