"""`learning-rank{N}.jsonl`: the audio gain and the loss, every few steps."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .files import append_line
from .journal import entries_in

VERSION = 1
FILES = "learning-rank*.jsonl"
# The last lines of every loss function fit in so many bytes.
_END = 2**14


class Reading(NamedTuple):
    step: int
    # The name of the loss function.
    function: str
    # Both are in nats for each token, over the rows of one call.
    loss: float
    audio_gain: float
    # Only CTC has one.
    blank_share: float | None


def path_of(run_dir: Path, rank: int) -> Path:
    return run_dir / FILES.replace("*", str(rank))


def append(path: Path, reading: Reading) -> None:
    entry = {"version": VERSION, "time": round(time.time(), 3), **reading._asdict()}
    append_line(path, json.dumps(entry))


def read(path: Path, only_the_end: bool = False) -> Iterator[Reading]:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _END, 0) if only_the_end else 0)
        for entry in entries_in(file, VERSION, path):
            with suppress(ValueError, KeyError, TypeError):
                share = entry.get("blank_share")
                numbers = float(entry["loss"]), float(entry["audio_gain"]), share and float(share)
                yield Reading(int(entry["step"]), str(entry["function"]), *numbers)
