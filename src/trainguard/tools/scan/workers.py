"""Checks the records of a manifest in chunks, in this process or in several."""

from __future__ import annotations

import itertools
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

from ...incidents.record import UsageError
from .audio import remote_recording
from .checked import Checked
from .cut_checks import check_cuts
from .entries import Entry
from .entry_checks import check_entry
from .manifest import Record, in_chunks
from .options import Options
from .spans import checker_for


class Workers:
    def __init__(self, options: Options, jobs: int) -> None:
        checker_for.cache_clear()
        remote_recording.cache_clear()
        # A wrong option is reported here, and not by a worker.
        checker_for(options)
        self._options, self._jobs = options, jobs
        self._pool = ProcessPoolExecutor(jobs, initializer=_one_thread) if jobs > 1 else None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()

    def check(self, records: Iterable[Record], path: Path) -> Iterator[tuple[Record, Checked]]:
        chunks = in_chunks(records, 16 if self._options.read_data else 256)
        if self._pool is None:
            for chunk in chunks:
                yield from zip(chunk, _check(chunk, self._options))
            return
        # Not `executor.map`, which would read the whole manifest first.
        running: deque[tuple[list[Record], Future[list[Checked]]]] = deque()
        try:
            for chunk in itertools.chain(chunks, [[]]):
                if chunk:
                    running.append((chunk, self._pool.submit(_check, chunk, self._options)))
                while len(running) > (2 * self._jobs if chunk else 0):
                    yield from zip(running[0][0], running[0][1].result())
                    running.popleft()
        except BrokenProcessPool as error:
            line = running[0][0][0].line if running else 1
            raise UsageError(
                f"A worker died at or after line {line} of {path}. Try --jobs 1 to see why."
            ) from error


def _check(records: Sequence[Record], options: Options) -> list[Checked]:
    checker = checker_for(options)
    with warnings.catch_warnings():
        # Old manifests draw a warning for each cut.
        warnings.simplefilter("ignore")
        if not isinstance(records[0].parsed, (Entry, Checked)):
            return check_cuts(records, checker)
        parsed = (record.parsed for record in records)
        return [check_entry(each, checker) if isinstance(each, Entry) else each for each in parsed]


def _one_thread() -> None:
    torch.set_num_threads(1)
