"""Finds the file that a load error is about, and whether it is missing."""

from __future__ import annotations

import os
import traceback
from typing import Any

from ...batch.cuts.names import stored_in, tracks_of
from ...failures import chain_of, methods_under_way

_READERS = ("soundfile", "torchaudio", "librosa")
_PATH_ARGUMENTS = ("file", "uri", "filepath", "path")


def file_behind(error: BaseException, cut: Any = None) -> str | None:
    """Of a cut, the file that was being read. Of any other item, only one that is missing."""
    frames = [
        frame for each in chain_of(error) for frame, _ in traceback.walk_tb(each.__traceback__)
    ]
    if cut is None:
        named = (each.filename for each in chain_of(error) if isinstance(each, FileNotFoundError))
        # soundfile and torchaudio say only "System error", and quote the path that they were given.
        readers = (f for f in frames if f.f_globals.get("__name__", "").startswith(_READERS))
        given = (v for frame in readers for k, v in frame.f_locals.items() if k in _PATH_ARGUMENTS)
        paths = [os.fspath(p) for p in (*named, *given) if isinstance(p, (str, os.PathLike))]
        return next(filter(is_missing, paths), None)
    # A cut may hold further recordings, such as the clean target of its noisy speech.
    sources = (owner for each in chain_of(error) for owner, _ in methods_under_way(each))
    read = [s.source for s in sources if type(s).__name__ == "AudioSource" and s.type == "file"]
    if read:
        return str(read[-1])
    reads = {frame.f_code.co_name for frame in frames}
    files: list[str] = []
    for features, audio in map(stored_in, tracks_of(cut)):
        # Training reads one of the two, and the other need not be on this machine.
        uses_audio = features is None or "load_audio" in reads
        files += (
            audio if uses_audio else [features] if "load_features" in reads and features else []
        )
    was_reading = not reads.isdisjoint(("load_audio", "load_features")) and len(files) == 1
    return next(filter(is_missing, files), files[0] if was_reading else None)


def stream_behind(error: BaseException) -> str | None:
    """The manifest or archive of the innermost reader that the error has left."""
    owners = [owner for each in chain_of(error) for owner, _ in methods_under_way(each)]
    tables = (getattr(owner, "__dict__", {}) for owner in reversed(owners))
    paths = (table.get(key) for table in tables for key in ("path", "filename", "name"))
    files = (os.fspath(each) for each in paths if isinstance(each, (str, os.PathLike)))
    return next(filter(os.path.isfile, files), None)


def is_missing(file: str | None) -> bool:
    return file is not None and "://" not in file and not os.path.exists(file)
