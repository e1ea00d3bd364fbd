"""Keeps the batch in flight on disk, so that the next process can name it after a crash.

A live process holds a POSIX lock on its record, and removes the record when it exits. So a
record that can be locked belongs to a process that died. Forked workers do not inherit the lock.
"""

from __future__ import annotations

import faulthandler
import json
import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import IO, Any

from .findings import Finding, Utterance
from .journal import require_version
from .position import Place, Position
from .text import some

VERSION = 1

# Records open in this process, and their traceback files. A process never conflicts with its
# own lock, and would drop it by opening the file again.
_open: dict[str, IO[str]] = {}
_faulthandler_was_on = False


class FlightRecord:
    def __init__(self, run_dir: Path, rank: int) -> None:
        global _faulthandler_was_on
        self._rank = rank
        run_dir.mkdir(parents=True, exist_ok=True)
        path = run_dir / f"inflight-rank{rank}-{os.urandom(6).hex()}.json"
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._size = 0
        self._statm = _open_statm()
        self._first_memory = _resident_bytes(self._statm)
        # Unlike atexit, this also runs when a multiprocessing child ends.
        self.close = Finalize(self, _remove, (path, self._descriptor, self._statm), exitpriority=0)
        try:
            _lock(self._descriptor)
        except OSError:
            # Without a lock, another process could not tell this one from one that has died.
            self.close()
            raise
        if not _open:
            _faulthandler_was_on = faulthandler.is_enabled()
        _open[path.name] = _traceback_path(path).open("w")
        # Lightning resets all signal handlers after a fit, and faulthandler does not notice that.
        faulthandler.disable()
        faulthandler.enable(_open[path.name])

    def write(self, place: Place, ids: Sequence[str]) -> None:
        memory = [self._first_memory, _resident_bytes(self._statm)]
        entry = {"version": VERSION, "rank": self._rank, "step": place.step, "ids": ids}
        entry.update(memory=memory, position=place.position)
        # One write that covers the old text. The page cache outlives the process, so no fsync.
        content = json.dumps(entry).encode().ljust(self._size)
        self._size = len(content)
        os.pwrite(self._descriptor, content, 0)


def claim_crashes(run_dir: Path, rank: int, ranks: int) -> Iterator[tuple[Finding, Place, int]]:
    """A finding, place and rank for each dead process that this rank answers for."""
    for path in sorted(run_dir.glob("inflight-rank*.json")):
        owner = path.name.split("-")[1].removeprefix("rank")
        if path.name in _open or not owner.isdecimal():
            continue
        if int(owner) != rank and not (rank == 0 and int(owner) >= ranks):
            continue
        try:
            with open(path, "r+b") as file:
                # An empty record may belong to a process that is about to lock it.
                if not os.fstat(file.fileno()).st_size:
                    continue
                _lock(file.fileno())
                entry = _parse(file.read(), path)
                path.unlink()
        except (BlockingIOError, PermissionError, FileNotFoundError):
            continue
        yield (
            _finding(entry["ids"], entry.get("memory", [0, 0]), _traceback_path(path)),
            Place(entry["step"], Position(*entry["position"]) if entry.get("position") else None),
            int(owner),
        )


def _parse(content: bytes, path: Path) -> Any:
    try:
        entry = json.loads(content)
    except ValueError:
        # The machine went down in mid-write. It is still a crash.
        return {"ids": [], "step": 0}
    require_version(entry["version"], VERSION, path)
    return entry


def _finding(ids: list[str], memory: list[int], traceback: Path) -> Finding:
    text = traceback.read_text(errors="replace") if traceback.exists() else ""
    if text:
        how = f"{text.splitlines()[0]}. The traceback is in {traceback}."
    else:
        how = "It left no traceback, so it was probably killed."
        traceback.unlink(missing_ok=True)
    batch = f" The last batch it was given held {some(ids, 20)}." if ids else ""
    details: dict[str, Any] = {"traceback": traceback.name} if text else {}
    if all(memory):
        first, last = (f"{each / 2**20:,.0f} MiB" for each in memory)
        how += f" It held {first} of memory at its first batch, and {last} at its last."
        details["memory"] = memory
    return Finding(
        "crash",
        f"an earlier process died at this step.{batch} {how}",
        "logged",
        named=tuple(map(Utterance, ids)),
        details=details,
    )


def _open_statm() -> int | None:
    """It stays open, since opening it costs more than reading it. Only Linux has it."""
    with suppress(OSError):
        return os.open("/proc/self/statm", os.O_RDONLY)
    return None


def _resident_bytes(statm: int | None) -> int:
    return 0 if statm is None else int(os.pread(statm, 100, 0).split()[1]) * mmap.PAGESIZE


def _lock(descriptor: int) -> None:
    import fcntl

    fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _traceback_path(record: Path) -> Path:
    return record.with_name(record.stem.replace("inflight", "traceback") + ".txt")


def _remove(path: Path, descriptor: int, statm: int | None) -> None:
    traceback = _open.pop(path.name, None)
    if traceback is not None:
        faulthandler.disable()
        with suppress(OSError, ValueError):
            if _open:
                faulthandler.enable(next(reversed(_open.values())))
            elif _faulthandler_was_on and sys.__stderr__:
                faulthandler.enable(sys.__stderr__)
        traceback.close()
    with suppress(OSError):
        path.unlink()
        _traceback_path(path).unlink()
    os.close(descriptor)
    if statm is not None:
        os.close(statm)
