"""Scores each utterance at each training visit, from the losses that the host has anyway.

A model soon learns what most utterances agree on. One whose transcript is wrong keeps a loss far
above that of other utterances of its length.
"""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, repeat
from operator import attrgetter, mul, truediv
from typing import Any

import numpy as np

from ..batch.utterances import Utterances
from ..incidents.findings import Finding, Utterance, ids_of
from ..incidents.folder import RunFolder
from ..incidents.reporter import Reporter
from ..incidents.scores import ScoreFile, digests_of, key_of
from ..incidents.soundness import CALLS_TO_DIVERGE
from ..incidents.text import count, some
from ..policy import as_unavoidable
from .functions import by_function
from .protocol import Monitor, Trained
from .watchlist import Watchlist

CODE = "suspect-transcript"
# A row is compared with the nearest in length among the latest rows.
_LATEST, _NEAREST, _FEWEST = 512, 128, 16
# Some nats are added to both losses, so that a ratio of two tiny ones means nothing. A model that
# is still poor is unsure of sound rows too, so the usual loss adds to that, up to this.
_MOST_SLACK = 8.0
# Below this median loss, in nats, a model may be learning wrong transcripts by heart.
_MEMORISED = 0.1
_SHARE_WINDOW = 1000
_LEFT_OUT = (
    "Left that out of CTC, RNN-T and cross entropy, and still scored it. Any other term of your "
    "loss still trains on it."
)


class Peers:
    """The latest rows of one loss function."""

    def __init__(self) -> None:
        self._frames: list[int] = []
        self._rates: list[float] = []
        self._new = 0
        # The median loss for each frame, at a few lengths.
        self._curve: tuple[Any, Any] | None = None

    def usual_losses(self, frames: Sequence[int], losses: Sequence[float]) -> list[float] | None:
        """Takes these rows in. It is `None` while there are too few to tell."""
        self._frames += frames
        # The loss for each frame is compared, since a sampler's latest buckets may all be shorter.
        self._rates += map(truediv, losses, frames)
        self._new += len(frames)
        if self._new >= _FEWEST:
            kept = max(_LATEST, len(frames))
            del self._frames[:-kept], self._rates[:-kept]
            self._new, self._curve = 0, self._medians()
        if self._curve is None:
            return None
        return list(map(mul, np.interp(frames, *self._curve).tolist(), frames))

    def _medians(self) -> tuple[Any, Any]:
        """They are taken at a few lengths and joined by lines, so more rows cost no more."""
        frames, rates = np.array(self._frames, float), np.array(self._rates)
        order, width = np.argsort(frames, kind="stable"), min(_NEAREST, len(frames))
        windows = order[
            np.arange(0, len(frames) - width + 1, width // 4)[:, None] + np.arange(width)
        ]
        medians = np.partition(rates[windows], width // 2)[:, width // 2]
        return frames[windows[:, width // 2]], medians


class TranscriptMonitor(Monitor):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._policy = reporter, reporter.policy
        self._folder: RunFolder | None = None
        self.is_idle = True
        self._file: ScoreFile | None = None
        self._watchlist = Watchlist(None)
        self._peers = by_function(Peers)
        self._calls_to_update, self._calls = 0, 0
        # Recent training rows, and how many of them were left out. Older ones fade.
        self._rows = self._left_out = 0.0

    def on_stage(self) -> None:
        self._peers = by_function(Peers)

    def on_folder(self, folder: RunFolder | None) -> None:
        if self._file is not None:
            self._file.close()
        self._folder, self._file, self._calls_to_update = folder, None, 0
        self.is_idle = folder is None
        self._watchlist = Watchlist(folder.place[0] if folder else None)

    def unwanted(self, utterances: Utterances) -> list[Utterance]:
        if not self._policy.drops_on_request(CODE):
            return []
        suspects, keys = self._suspects(), map(key_of, utterances.ids.steady)
        digests = digests_of(utterances.columns.transcripts or [None] * len(utterances))
        # A transcript that has been corrected since is another one.
        found = {
            index: suspects[key][0]
            for index, (key, digest) in enumerate(zip(keys, digests))
            if key in suspects and suspects[key][1] in (digest, -1)
        }
        fade = max(0.0, 1 - len(utterances) / _SHARE_WINDOW)
        self._rows, self._left_out = self._rows * fade + len(utterances), self._left_out * fade
        room = int(self._policy.limits.max_suspect_share * self._rows - self._left_out)
        # One row always trains, so that no step is empty and no rank falls out of step.
        most = max(0, min(room, len(utterances) - 1))
        worst = sorted(found, key=found.__getitem__, reverse=True)[:most]
        self._left_out += len(worst)
        return [utterances[index] for index in sorted(worst)]

    def on_loss(self, call: Trained) -> list[Finding]:
        if self._policy.ignores(CODE):
            return []
        names, frames, losses, in_order, texts = call.visits()
        digests = dict(zip(names, digests_of(texts or [None] * len(names))))
        if call.left_out:
            self._reporter.record([call.info], as_unavoidable(_left_out(call.left_out, in_order)))
        if frames and not (min(frames) > 0 and math.isfinite(sum(losses))):
            sound = [count > 0 and math.isfinite(loss) for count, loss in zip(frames, losses)]
            names, frames = list(compress(names, sound)), list(compress(frames, sound))
            losses = list(compress(losses, sound))
        # A batch that repeats another in place of a lost one is no new visit.
        if not frames or not call.info.size:
            return []
        # While a run diverges, a row's loss says nothing of its transcript.
        high_calls = self._reporter.soundness.high_calls
        if high_calls >= CALLS_TO_DIVERGE:
            return []
        losses = list(map(max, losses, repeat(0.0)))
        usual = self._peers(call.function).usual_losses(frames, losses)
        rows = [call.decoder] if call.decoder and not call.rows else call.rows
        least = sum(map(attrgetter("slack"), rows)) / len(rows)
        own, peers = np.array([losses, usual or losses])
        slack = np.minimum(least + peers, _MOST_SLACK)
        scores = list(compress(np.log((own + slack) / (peers + slack)).tolist(), names))
        memorised = usual is not None and sum(usual) < _MEMORISED * len(usual)
        names = list(filter(None, names))
        visits = names, scores, list(map(digests.__getitem__, names))
        self._store(call, sum(losses) / sum(frames), *visits, memorised)
        self._calls += 1
        self._calls_to_update -= 1
        return self._tell() if self._calls_to_update <= 0 and scores and not high_calls else []

    def _store(
        self,
        call: Trained,
        loss: float,
        names: list[str],
        scores: list[float],
        digests: list[int],
        memorised: bool,
    ) -> None:
        if self._folder is None:
            return
        (run_dir, rank, _), most = self._folder.place, self._policy.limits.max_score_bytes
        left_out = Utterances.of(call.left_out).ids.steady if call.left_out else ()
        try:
            # After an error the file is opened again, which mends a record that was cut off.
            file, self._file = self._file or ScoreFile(run_dir, rank), None
            has_room = file.append(
                call.info.step, loss, names, scores, memorised, most, left_out, digests
            )
            self._file = file
        except Exception as error:
            self._reporter.log.trouble(f"write the scores in {run_dir}", error)
            return
        if not has_room:
            full = "trainguard's scores have reached Limits.max_score_bytes, and grow no more."
            self._reporter.log.once("scores", self._reporter.log.advice(full))

    def _suspects(self) -> dict[int, tuple[float, int]]:
        if self._calls_to_update <= 0:
            # Epochs are long in a long run, so the files are read less and less often.
            self._calls_to_update = max(10, self._calls // 20)
            with self._reporter.log.survives("read the scores"):
                self._watchlist.update()
        return self._watchlist.suspects

    def _tell(self) -> list[Finding]:
        if self._reporter.has_advised(CODE) or self._policy.drops_on_request(CODE):
            return []
        number = self._watchlist.count_confirmed() if self._suspects() else 0
        if not number:
            return []
        found = f"the loss of {count(number, 'utterance')} so far stays far above that of others."
        run_dir = shlex.quote(str(self._policy.settings.run_dir))
        fix = "Their transcripts may be wrong. To listen: "
        fix += f"trainguard report {run_dir} --cuts MANIFEST --html FILE"
        finding = Finding(CODE, found, "logged", fix=fix, details={"suspects": number})
        return self._reporter.news([finding])


def _left_out(utterances: Sequence[Utterance], in_order: bool) -> Finding:
    finding = Finding(
        CODE,
        f"the transcript of {some(ids_of(utterances))} is probably wrong.",
        "dropped",
        wording={"dropped": _LEFT_OUT},
        named=tuple(utterances),
        drops=tuple(utterances),
        spends_budget=False,
    )
    if in_order:
        return finding
    found = "rows were left out as suspects, and the function may have moved its rows."
    return replace(finding, found=found, named=(), drops=(), lost=len(utterances))
