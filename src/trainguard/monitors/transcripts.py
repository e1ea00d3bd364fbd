"""Scores each utterance at each training visit, from the losses that the host has anyway.

A model soon learns what most utterances agree on. One whose transcript is wrong keeps a loss far
above that of other utterances of its length.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch.cuts.names import REPEAT
from ..incidents.findings import Finding, Utterance, ids_of
from ..incidents.folder import RunFolder
from ..incidents.reporter import Reporter
from ..incidents.scores import ScoreFile
from ..incidents.text import count, some
from ..loss.watchers import RowLoss
from ..tracker import BatchInfo
from .functions import ByFunction
from .watchlist import Watchlist

CODE = "suspect-transcript"
# A row is compared with the nearest in length among the latest rows.
_LATEST, _NEAREST, _FEWEST = 512, 128, 16
# So many nats are added to both losses, so that a ratio of two tiny ones means nothing.
_SLACK = 8.0
# Below this median loss, in nats, a model may be learning wrong transcripts by heart.
_MEMORISED = 0.1
_SHARE_WINDOW = 1000


class Peers:
    """The latest rows of one loss function."""

    def __init__(self) -> None:
        self._frames: NDArray[Any] = np.empty(0)
        self._rates: NDArray[Any] = np.empty(0)

    def usual_losses(
        self, frames: NDArray[np.float64], losses: NDArray[np.float64]
    ) -> NDArray[np.float64] | None:
        """Takes these rows in. It is `None` while there are too few to tell."""
        self._frames = np.concatenate([self._frames, frames])[-max(_LATEST, len(frames)) :]
        self._rates = np.concatenate([self._rates, losses / frames])[-len(self._frames) :]
        known = len(self._frames)
        if known < _FEWEST:
            return None
        order, width = np.argsort(self._frames, kind="stable"), min(_NEAREST, known)
        # Medians are taken at a few lengths and joined by lines, so more rows cost no more.
        windows = order[np.arange(0, known - width + 1, width // 4)[:, None] + np.arange(width)]
        medians = np.partition(self._rates[windows], width // 2)[:, width // 2]
        # The loss for each frame is compared, since a sampler's latest buckets may all be shorter.
        return np.asarray(np.interp(frames, self._frames[windows[:, width // 2]], medians) * frames)


class TranscriptMonitor:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._policy = reporter, reporter.policy
        self._folder: RunFolder | None = None
        self._file: ScoreFile | None = None
        self._watchlist = Watchlist(None)
        self._peers = ByFunction(Peers)
        self._calls_to_update, self._calls = 0, 0
        # Recent training rows, and how many of them were left out. Older ones fade.
        self._rows = self._left_out = 0.0
        reporter.folder_listeners.append(self._follow)

    @property
    def wants_rows(self) -> bool:
        return self._folder is not None and not self._policy.ignores(CODE)

    def choose_left_out(self, utterances: Sequence[Utterance]) -> list[Utterance]:
        if not self.wants_rows or not self._policy.drops_on_request(CODE):
            return []
        found = self._current().scores_of(list(map(_name, utterances)))
        fade = max(0.0, 1 - len(utterances) / _SHARE_WINDOW)
        self._rows, self._left_out = self._rows * fade + len(utterances), self._left_out * fade
        room = int(self._policy.limits.max_suspect_share * self._rows - self._left_out)
        # One row always trains, so that no step is empty and no rank falls out of step.
        worst = sorted(found, key=found.__getitem__, reverse=True)[
            : max(0, min(room, len(utterances) - 1))
        ]
        self._left_out += len(worst)
        return [utterances[index] for index in sorted(worst)]

    def note_rows(self, function: int, info: BatchInfo, rows: Sequence[RowLoss]) -> list[Finding]:
        rows = [row for row in rows if row.frames > 0 and math.isfinite(row.loss)]
        if not rows:
            return []
        frames = np.array([row.frames for row in rows], float)
        losses = np.array([row.loss for row in rows]).clip(min=0)
        usual = self._peers[function].usual_losses(frames, losses)
        scores = (
            np.zeros(len(rows)) if usual is None else np.log((losses + _SLACK) / (usual + _SLACK))
        )
        memorised = usual is not None and bool(usual.mean() < _MEMORISED)
        named = [
            index
            for index, row in enumerate(rows)
            if row.utterance and not row.utterance.positional
        ]
        names = [_name(each) for index in named if (each := rows[index].utterance)]
        self._store(
            info.step, losses.sum() / frames.sum(), names, scores[named].tolist(), memorised
        )
        self._calls += 1
        self._calls_to_update -= 1
        return [] if self._reporter.has_advised(CODE) or not names else self._tell()

    def _follow(self, folder: RunFolder | None) -> None:
        if self._file is not None:
            self._file.close()
        self._folder, self._file, self._calls_to_update = folder, None, 0
        self._watchlist = Watchlist(folder.place[0] if folder else None)

    def _store(
        self, step: int, loss: float, names: list[str], scores: list[float], memorised: bool
    ) -> None:
        if self._folder is None:
            return
        (run_dir, rank, _), most = self._folder.place, self._policy.limits.max_score_bytes
        with self._reporter.log.survives(f"write the scores in {run_dir}"):
            # After an error the file is opened again, which mends a record that was cut off.
            file, self._file = self._file or ScoreFile(run_dir, rank), None
            has_room, self._file = file.append(step, loss, names, scores, memorised, most), file
            if not has_room:
                self._reporter.log.once(
                    "scores",
                    "trainguard's scores have reached Limits.max_score_bytes, and grow no more.",
                )

    def _current(self) -> Watchlist:
        if self._calls_to_update <= 0:
            # Epochs are long in a long run, so the files are read less and less often.
            self._calls_to_update = max(10, self._calls // 100)
            with self._reporter.log.survives("read the scores"):
                self._watchlist.update()
        return self._watchlist

    def _tell(self) -> list[Finding]:
        if self._calls_to_update > 0:
            return []
        number = self._current().count()
        if not number or self._policy.drops_on_request(CODE):
            return []
        found = f"the loss of {count(number, 'utterance')} so far stays far above that of others."
        run_dir = self._policy.settings.run_dir
        fix = "Their transcripts may be wrong. To listen: "
        fix += f"trainguard report {run_dir} --cuts MANIFEST --html FILE"
        finding = Finding(CODE, found, "logged", fix=fix, details={"suspects": number})
        return self._reporter.news([finding])

    def left_out_finding(self, utterances: Sequence[Utterance]) -> Finding:
        return Finding(
            CODE,
            f"the transcript of {some(ids_of(utterances))} is probably wrong.",
            "dropped",
            wording={"dropped": "Left that out of the loss, and still scored it."},
            named=tuple(utterances),
            drops=tuple(utterances),
            spends_budget=False,
        )


def _name(utterance: Utterance) -> str:
    """`cuts.repeat` gives a cut another id in each epoch."""
    return REPEAT.sub("", utterance.id) if utterance.traces else utterance.id
