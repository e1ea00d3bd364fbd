"""Follows the score files of all ranks during training, and keeps only the high scorers in mind."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..incidents import scores
from ..incidents.scores import THRESHOLD, Chunk
from ..incidents.suspects import FEWEST_VISITS, is_among, scores_of_suspects

# At 20 bytes each, this bounds the list whatever the size of the corpus.
_MOST = 2**18
# The rule reads all the files, so it is asked again only once they have grown by this much.
_GROWTH = 1.05


class Watchlist:
    """An utterance is on it from its first high score until its mean is low again.

    That makes nobody a suspect. It says when to ask the rule of `suspects`, and about whom.
    """

    def __init__(self, run_dir: Path | None) -> None:
        self._run_dir = run_dir
        self._offsets: dict[Path, int] = {}
        self._keys = np.empty(0, np.uint64)
        self._totals = np.empty(0)
        self._visits = np.empty(0, np.int32)
        self._judged_at = 0
        # The score of each suspect and the digest of its transcript, by its key.
        self.suspects: dict[int, tuple[float, int]] = {}
        self._of_earlier_runs: dict[int, tuple[float, int]] | None = None

    def count_confirmed(self) -> int:
        """The suspects that this run has scored. Others may have been corrected since."""
        return len(self.suspects.items() - (self._of_earlier_runs or {}).items())

    def update(self) -> None:
        paths = sorted(self._run_dir.glob(scores.FILES)) if self._run_dir else []
        for path in paths:
            for chunk, offset in scores.read(path, self._offsets.get(path, 0)):
                self._offsets[path] = offset
                self._add(chunk)
        # The first visit does not count for the rule, so the first high score may be the second.
        are_high = (self._visits >= FEWEST_VISITS - 1) & (self._totals > THRESHOLD * self._visits)
        size = sum(self._offsets.values())
        if (self.suspects or are_high.any()) and size >= _GROWTH * self._judged_at:
            self.suspects, self._judged_at = scores_of_suspects(paths, self._keys), size
        if self._of_earlier_runs is None:
            self._of_earlier_runs = self.suspects

    def _add(self, chunk: Chunk) -> None:
        keys = np.union1d(self._keys, chunk.keys[chunk.scores > THRESHOLD])
        if not len(keys):
            return
        totals, visits = np.zeros(len(keys)), np.zeros(len(keys), np.int32)
        known = np.searchsorted(keys, self._keys)
        totals[known], visits[known] = self._totals, self._visits
        listed = is_among(chunk.keys, keys) & np.isfinite(chunk.scores)
        places = np.searchsorted(keys, chunk.keys[listed])
        np.add.at(totals, places, chunk.scores[listed])
        np.add.at(visits, places, 1)
        means = totals / visits.clip(min=1)
        kept = np.flatnonzero(means > THRESHOLD / 4)
        if len(kept) > _MOST:
            kept = np.sort(kept[np.argsort(-means[kept])[:_MOST]])
        self._keys, self._totals, self._visits = keys[kept], totals[kept], visits[kept]
