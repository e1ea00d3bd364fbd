"""Notices batches that come twice in one pass, and ranks that train on the same batches."""

from __future__ import annotations

import hashlib
import time
import weakref
from collections import deque

from ..compat.devices import world_size
from ..incidents import first_batches
from ..incidents.findings import Finding, batch_holds, ids_of
from ..incidents.reporter import Reporter
from ..layouts.view import BatchView
from ..watch.batch_info import BatchInfo
from .protocol import Monitor

# A mistake in how a loader is built shows at once, so only a run's first batches are looked at.
_FIRST_BATCHES = 200
# Each worker's copy of a batch comes right after the others'.
_MOST_WORKERS = 32
# One or two batches may be repeated on purpose, to overfit them.
_FEWEST_REPEATED = 3


class DuplicateMonitor(Monitor):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._started = reporter, time.time()
        self._batches = 0
        self._recent: deque[tuple[object, int, str]] = deque(maxlen=_MOST_WORKERS)
        self._repeated: set[str] = set()
        self._repeats, self._last_serial = 0, -1
        self._first: list[tuple[str, tuple[str, ...]]] = []

    def on_batch(self, view: BatchView, info: BatchInfo, peak: float | None) -> list[Finding]:
        # A batch is checked again if it has been moved or changed since the loader.
        if not info.training or info.is_repeat or info.serial <= self._last_serial:
            return []
        self._batches, self._last_serial = self._batches + 1, info.serial
        rows = [each for each in view.utterances if not each.positional]
        # An index is no id here, since ranks with shards of their own all begin at item 0.
        ids = ids_of(each for each in rows if not each.is_index)
        # Without ids, the peak tells batches apart that agree in their lengths and transcripts.
        others = peak, [(each.length, each.transcript) for each in view.utterances]
        contents = ids if len(rows) == len(view.utterances) and ids else others
        digest = hashlib.sha1(ascii(contents).encode()).hexdigest()
        found = self._within_pass(info, digest, batch_holds(rows)) or self._among_ranks(
            digest, ids_of(rows)
        )
        self.is_idle = found is not None or self._batches >= _FIRST_BATCHES
        return [found] if found else []

    def _within_pass(self, info: BatchInfo, digest: str, holds: str) -> Finding | None:
        if info.source is None:
            return None
        entry = weakref.ref(info.source), info.source.passes, digest
        if entry in self._recent:
            self._repeated.add(digest)
            self._repeats += 1
        self._recent.append(entry)
        # A sampler with replacement repeats a few, and copies of a loader repeat half or more.
        if len(self._repeated) < _FEWEST_REPEATED or 2 * self._repeats < self._batches:
            return None
        return Finding(
            "duplicate-batch", f"batches come more than once in one pass.{holds}", "logged"
        )

    def _among_ranks(self, digest: str, ids: tuple[str, ...]) -> Finding | None:
        if self._batches > _FEWEST_REPEATED or world_size() == 1:
            return None
        self._first.append((digest, ids))
        folder = self._reporter.folder()
        if self._batches < _FEWEST_REPEATED or folder is None:
            return None
        run_dir, rank, _ = folder.place
        digests = "".join(each for each, _ in self._first)
        # Each rank reads after it has written, so the later of two sees the other.
        with self._reporter.log.survives(f"compare the ranks' batches in {run_dir}"):
            first_batches.write(run_dir, rank, world_size(), digests, self._first[0][1])
            return first_batches.shared_by_ranks([run_dir], self._started)
        return None
