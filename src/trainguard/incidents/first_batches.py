"""`batches-rank{N}.json`: a rank's first training batches, to see if another rank has the same."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .files import written_atomically
from .findings import Finding
from .journal import read_entries
from .text import some

VERSION = 1


def write(run_dir: Path, rank: int, ranks: int, digest: str, ids: Sequence[str]) -> None:
    entry = {"version": VERSION, "rank": rank, "ranks": ranks, "time": time.time()}
    with written_atomically(run_dir / f"batches-rank{rank}.json") as file:
        file.write(json.dumps({**entry, "digest": digest, "ids": ids}).encode())


def shared_by_ranks(run_dirs: Sequence[Path], since: float = 0.0) -> Finding | None:
    """Files from before `since`, or from a job of another size than the latest, are stale."""
    entries = []
    paths = (path for each in run_dirs for path in sorted(each.glob("batches-rank*.json")))
    for entry in read_entries(paths, VERSION):
        with suppress(ValueError, KeyError, TypeError):
            numbers = float(entry["time"]), int(entry["ranks"]), int(entry["rank"])
            if numbers[0] >= since:
                entries.append((*numbers, str(entry["digest"]), list(entry["ids"])))
    size = max(entries)[1] if entries else 0
    for _, _, _, digest, ids in entries:
        ranks = sorted({rank for _, of, rank, same, _ in entries if (of, same) == (size, digest)})
        if len(ranks) > 1:
            holds = f" The first holds {some(ids)}." if ids else ""
            fix = "Give the sampler its rank and the world size, or use a DistributedSampler."
            found = f"ranks {some(ranks, 8)} train on the same batches.{holds}"
            return Finding(
                "duplicate-batch", found, "logged", fix=fix, details={"ranks": ranks, "batch": ids}
            )
    return None
