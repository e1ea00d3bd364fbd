"""`quarantine-rank{N}.jsonl`: the ids that were found at fault again, and those released."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from .files import append_line
from .journal import entries_in

VERSION = 1
Event = Literal["excluded", "released"]


class Entry(NamedTuple):
    time: float
    event: str
    ids: Sequence[str]
    # Without one, it is about every fault of these ids.
    code: str | None


def append(
    run_dir: Path, rank: int | None, event: Event, ids: Sequence[str], code: str | None
) -> None:
    """The user's own releases have no `rank`, and a file that no running job writes to."""
    entry = Entry(round(time.time(), 3), event, sorted(ids), code)
    name = "quarantine.jsonl" if rank is None else f"quarantine-rank{rank}.jsonl"
    append_line(run_dir / name, json.dumps({"version": VERSION, **entry._asdict()}))


def read(run_dir: Path) -> Iterator[Entry]:
    """A line that a kill has cut off is left out. Its id is then only checked once more."""
    for path in sorted(run_dir.glob("quarantine*.jsonl")):
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            for own in entries_in(file, VERSION, path):
                with suppress(ValueError, KeyError, TypeError):
                    ids = list(map(str, own["ids"]))
                    yield Entry(float(own["time"]), own["event"], ids, own["code"])
