"""Opens the audio that a manifest names, where the manifest is not lhotse's."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import soundfile
from lhotse import Recording as Recording
from lhotse.serialization import open_best

from ..sources import is_indirect, is_remote
from .notes import Note

# Kaldi's `file:offset[range]`, and fairseq's `file:offset:length`.
IN_ARCHIVE = re.compile(r"(.+?):\d+(:\d+|\[.*\])?")
_NO_SUCH_COMMAND = 127
_FETCH_SECONDS = 60
# libsndfile cannot decode these, so lhotse turns to a program.
_PROGRAMS = {
    ".sph": "sph2pipe",
    **dict.fromkeys((".m4a", ".mp4", ".aac", ".wma", ".webm", ".amr"), "ffmpeg"),
}


class Unread(Exception):
    """The scan may not or cannot read the audio, which says nothing of it. It holds a `Note`."""


class Missing(Exception):
    """The audio is not there. The message needs no name of a type before it."""


def recording_of(place: str, roots: Sequence[str], allow_commands: bool) -> Recording:
    if is_remote(place):
        if not allow_commands:
            raise Unread(Note.NEEDS_FLAG)
        return remote_recording(place)
    packed = IN_ARCHIVE.fullmatch(place)
    path = _find(packed[1] if packed else place, roots)
    if packed:
        raise Unread(Note.IN_ARCHIVE)
    if not os.path.getsize(path):
        raise Missing(f"{path:.1000} is empty")
    if is_indirect(path) and not allow_commands:
        raise Unread(Note.NEEDS_FLAG)
    program = _PROGRAMS.get(os.path.splitext(path)[1].lower())
    try:
        return Recording.from_file(path)
    except Exception:
        if program is not None and shutil.which(program) is None:
            raise Unread(Note.NO_PROGRAM) from None
        raise


def samples_of(recording: Recording, start: float, seconds: float | None) -> Any:
    """Time is the first axis."""
    try:
        return recording.load_audio(offset=start, duration=seconds).T
    except Exception:
        # lhotse needs a file that can seek, and the exact length. Other toolkits need neither.
        source, rate, whole = recording.sources[0], recording.sampling_rate, recording.num_samples
        samples = soundfile.read(source.source, whole)[0] if source.type == "file" else ()
        if not len(samples) or (len(samples) < whole and _states_length(source.source)):
            raise
        return samples[round(start * rate) :][: None if seconds is None else round(seconds * rate)]


def _states_length(path: str) -> bool:
    """The length of an MP3 without a Xing or Info frame is only guessed from its size."""
    return not path.lower().endswith(".mp3") or bool(
        re.search(b"Xing|Info", Path(path).read_bytes())
    )


def _find(place: str, roots: Sequence[str]) -> str:
    name = os.path.expanduser(place)
    tried = dict.fromkeys(os.path.abspath(os.path.join(root, name)) for root in roots)
    found = next(filter(os.path.isfile, tried), None)
    if found is None:
        raise Missing(f"there is no file {' or '.join(tried):.1000}")
    return found


# The segments of a recording follow each other, so its command runs once for them all.
@functools.lru_cache(maxsize=1)
def remote_recording(place: str) -> Recording:
    place = place.strip()
    if place.endswith("|"):
        done = subprocess.run(place[:-1], shell=True, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode == _NO_SUCH_COMMAND:
            raise Unread(Note.NO_PROGRAM)
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())[-200:].rstrip(".")
            raise Missing(f"its command ended with status {done.returncode}: {said or 'no output'}")
        content = done.stdout
    elif re.match("https?://", place, re.IGNORECASE):
        with urllib.request.urlopen(place, timeout=_FETCH_SECONDS) as response:
            content = response.read()
    else:
        try:
            file = open_best(place, "rb")
        except (ValueError, ImportError):
            # lhotse needs smart_open, and that the client of the store.
            raise Unread(Note.NO_PROGRAM) from None
        with file:
            content = file.read()
    return Recording.from_bytes(content, "remote")
