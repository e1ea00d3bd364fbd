"""Writes that a kill or a full disk cannot turn into a wrong file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def written_atomically(path: Path, synced: bool = True) -> Iterator[BinaryIO]:
    """`path` appears whole when the block ends, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The process id would not do: threads share one, and so may processes in two containers.
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            if synced:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_new(path: Path, content: memoryview) -> bool:
    """Write `path` atomically, unless it exists or another process is writing it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    claim = path.with_name(f".{path.name}.claim")
    try:
        claim.touch(exist_ok=False)
    except FileExistsError:
        return False
    try:
        if path.exists():
            return False
        with written_atomically(path) as file:
            file.write(content)
        return True
    finally:
        claim.unlink()


def append_line(path: Path, line: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b") as file:
        # A kill or a full disk may have cut the last line off; do not glue this one to it.
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.write(b"\n")
        file.write(line.encode() + b"\n")
