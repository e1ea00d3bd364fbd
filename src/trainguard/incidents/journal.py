"""`incidents-rank{N}.jsonl`: one incident a line, none held back."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from .files import append_line
from .record import Incident, UsageError

VERSION = 1
_FILES = "incidents-rank*.jsonl"
_PLACE = re.compile(r"(evaluation )?batch \d+ row -?\d+|item \d+")
_FIELDS = {"code": str, "action": str, "step": int, "rank": int, "message": str, "details": dict}


def to_line(incident: Incident) -> str:
    entry = {"version": VERSION, "time": round(time.time(), 3), **vars(incident)}
    return json.dumps(entry, default=str)


def append(run_dir: Path, incident: Incident) -> None:
    append_line(run_dir / f"incidents-rank{incident.rank}.jsonl", to_line(incident))


def read(run_dir: Path, unreadable: Callable[[str], object]) -> Iterator[Incident]:
    """The incidents of all ranks. `unreadable` hears of each line that holds none."""
    return (incident for _, incident in read_with_times(run_dir, unreadable))


def read_with_times(
    run_dir: Path, unreadable: Callable[[str], object]
) -> Iterator[tuple[float, Incident]]:
    for path in sorted(require_folder(run_dir).glob(_FILES)):
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                parsed = _parse(line, path)
                if parsed is None:
                    unreadable(f"{path.name} line {number} is cut off or damaged, and left out.")
                else:
                    yield parsed


class Follower:
    """Reads the incidents of one code as the ranks add them, and parses no other line."""

    def __init__(self, run_dir: Path, code: str) -> None:
        self._run_dir, self._marker = run_dir, json.dumps(code).encode()
        self._offsets: dict[Path, int] = {}

    def read_new(self) -> Iterator[tuple[float, Incident]]:
        for path in filter(Path.is_file, self._run_dir.glob(_FILES)):
            with open(path, "rb") as file:
                file.seek(self._offsets.setdefault(path, 0))
                # A line with no end is still being written.
                for line in takewhile(lambda line: line.endswith(b"\n"), file):
                    self._offsets[path] += len(line)
                    if self._marker in line and (parsed := _parse(line, path)):
                        yield parsed


def require_folder(run_dir: Path) -> Path:
    if not run_dir.is_dir():
        raise UsageError(f"{run_dir} is not a folder. Give the run_dir that the Guard was given.")
    return run_dir


def require_version(version: object, newest: int, what: object) -> None:
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise UsageError(
            f"{what} has format version {version!r}, and this trainguard reads up to {newest}. "
            "Upgrade trainguard."
        )


def _parse(line: str | bytes, path: Path) -> tuple[float, Incident] | None:
    entry = next(entries_in([line], VERSION, path), {})
    if not all(isinstance(entry.get(k), kind) for k, kind in {**_FIELDS, "ids": list}.items()):
        return None
    written, ids = entry.get("time"), tuple(map(str, entry["ids"]))
    items = entry["details"].pop("items", None)
    if isinstance(items, list):
        # Release 0.2.0 wrote a row's place into `ids`, and the index that names it into `items`.
        named = (each for each in ids if not _PLACE.fullmatch(each))
        ids = tuple(dict.fromkeys((*map(str, items), *named)))
    return written if isinstance(written, (int, float)) else 0.0, Incident(
        ids=ids,
        module=entry.get("module"),
        **{key: entry[key] for key in _FIELDS},
    )


def read_entries(paths: Iterable[Path], known: int) -> Iterator[dict[str, Any]]:
    """For files of one JSON object, which their writers may remove at any time."""
    for path in paths:
        with suppress(OSError):
            yield from entries_in([path.read_bytes()], known, path)


def entries_in(texts: Iterable[str | bytes], known: int, path: Path) -> Iterator[dict[str, Any]]:
    """Each JSON object without its version. One that a kill has cut off is left out."""
    for text in texts:
        try:
            entry = json.loads(text)
            version = entry.pop("version")
        except (ValueError, RecursionError, KeyError, AttributeError, TypeError):
            continue
        require_version(version, known, path)
        yield entry
