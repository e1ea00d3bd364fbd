"""`summary-rank{N}.json`: a rank's totals. The last rank of a job to end tells those of all."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..compat.devices import world_size
from ..parallel import collectives
from .files import written_atomically
from .journal import read_entries
from .summary import Summary

VERSION = 1


class Totals(NamedTuple):
    rank: int
    ranks: int
    # It is the same on all ranks of one job, and differs from that of any other job.
    job: str
    time: float
    # How often the rank has come to the end of training. A trainer may fit more than once.
    endings: int
    # What this process has counted, without what it has loaded from a checkpoint.
    summary: Summary


class TotalsFile:
    def __init__(self, run_dir: Path, rank: int) -> None:
        self._run_dir, self._rank, self._ranks = run_dir, rank, world_size()
        self._job, self._endings = os.urandom(6).hex(), 0
        if self._ranks > 1:
            # The first rank to ask sets it, and none waits.
            store = collectives.default_store()
            self._job = store.compare_set("trainguard/job", "", self._job).decode()
        for claim in run_dir.glob(".told-*"):
            if self._job not in claim.name:
                claim.unlink(missing_ok=True)

    def write(self, summary: Summary) -> None:
        own = Totals(self._rank, self._ranks, self._job, time.time(), self._endings, summary)
        entry = {"version": VERSION, **own._asdict(), "summary": vars(summary)}
        with written_atomically(self._run_dir / f"summary-rank{self._rank}.json", False) as file:
            file.write(json.dumps(entry).encode())

    def end(self, summary: Summary) -> list[Totals]:
        """For one of the ranks that share this folder it gives all of them, and else nothing."""
        self._endings += 1
        self.write(summary)
        peers = [each for each in read(self._run_dir) if each.job == self._job]
        if all(each.endings >= self._endings for each in peers):
            # Two ranks that end at once may both see that all have.
            with suppress(FileExistsError):
                if len(peers) > 1:
                    (self._run_dir / f".told-{self._job}-{self._endings}").touch(exist_ok=False)
                return peers
        return []


def read(run_dir: Path) -> list[Totals]:
    found = []
    for entry in read_entries(run_dir.glob("summary-rank*.json"), VERSION):
        with suppress(KeyError, TypeError):
            found.append(Totals(**{**entry, "summary": Summary(**entry["summary"])}))
    return sorted(found, key=lambda each: each.rank)


def of_latest_job(run_dirs: Sequence[Path]) -> Summary | None:
    every = [each for run_dir in run_dirs for each in read(run_dir)]
    latest = max(every, key=lambda each: each.time, default=None)
    return latest and merged([each.summary for each in every if each.job == latest.job])


def merged(summaries: Sequence[Summary]) -> Summary:
    """Ranks take their steps together, and each has utterances of its own."""
    counts: dict[str, Counter[str]] = {}
    for code, actions in (pair for each in summaries for pair in each.counts.items()):
        counts.setdefault(code, Counter()).update(actions)

    def column(name: str) -> list[Any]:
        return [value for each in summaries if (value := getattr(each, name)) is not None]

    sums = {name: sum(column(name)) for name in ("seen", "lost", "excluded")}
    most: Any = {
        name: max(column(name), default=None) for name in ("steps", "skipped_steps", "updates")
    }
    return Summary(counts={code: dict(own) for code, own in counts.items()}, **sums, **most)


def since(start: Summary, now: Summary) -> Summary:
    names = ("steps", "seen", "lost", "excluded", "skipped_steps")
    numbers: Any = {name: getattr(now, name) - getattr(start, name) for name in names}
    more = {c: Counter(own) - Counter(start.counts.get(c, {})) for c, own in now.counts.items()}
    updates = None if now.updates is None else now.updates - (start.updates or 0)
    return Summary(
        counts={c: dict(own) for c, own in more.items() if own}, updates=updates, **numbers
    )
