"""Kaldi's data folders, which ESPnet and WeNet's recipes use too."""

from __future__ import annotations

import os
import re
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import compress
from pathlib import Path
from typing import Any

from ....incidents.record import UsageError
from ..audio import IN_ARCHIVE
from ..checked import LONGEST_ID, Checked, broken
from ..entries import Entry, number
from ..manifest import (
    Advance,
    Record,
    TextFile,
    folder_written_atomically,
    read,
    require_utf8,
    write_lines,
)
from ..notes import Note
from ..options import Options
from .base import Manifest, Parts, require_new_folder
from .rows import has_audio_suffix

# The first of these that a folder has lists its utterances.
LISTS = ("segments", "wav.scp", "feats.scp")
# What is looked up for each utterance, in the order in which `_entry` takes it.
_LOOKED_UP = ("wav.scp", "text", "utt2spk", "utt2dur", "reco2dur", "feats.scp", "utt2num_frames")
_BY_RECORDING = re.compile(r"wav\.scp|reco2.*")
_BY_SPEAKER = re.compile(r"cmvn\.scp|spk2.*")
_BY_UTTERANCE = re.compile(r"segments|text.*|utt2.*|.*\.scp|.*_shape.*")


class KaldiFolder(Manifest):
    kind = "a Kaldi data folder"
    namespace = "kaldi"
    text_elsewhere = "the file called text has other ids"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.path = next(folder / name for name in LISTS if (folder / name).is_file())
        self._has_segments = self.path.name == "segments"
        self._files = [name for name in _LOOKED_UP if (folder / name).is_file()]
        if not {"wav.scp", "feats.scp"} & set(self._files):
            raise UsageError(f"{folder} has segments, but neither wav.scp nor feats.scp.")

    def records(self, advance: Advance | None = None, with_data: bool = False) -> Iterator[Record]:
        """The text of a record is its key."""
        # The files may be in any order, and too large to hold, so they are joined on disk.
        try:
            with closing(sqlite3.connect("")) as tables:
                yield from self._joined(tables, advance)
        except sqlite3.Error as error:
            raise UsageError(
                f"Cannot join the files of {self._folder} in the temporary folder: {error}. "
                "Set TMPDIR to one with more room."
            ) from error

    def _joined(self, tables: sqlite3.Connection, advance: Advance | None) -> Iterator[Record]:
        main = self.path.name
        for name in dict.fromkeys([main, *self._files]):
            tables.execute(f'CREATE TABLE "{name}" (line INTEGER PRIMARY KEY, key, value, source)')
            tables.executemany(f'INSERT INTO "{name}" VALUES (?, ?, ?, ?)', self._lines(name))
            tables.execute(f'CREATE INDEX "{name} keys" ON "{name}" (key)')
        lookups = ", ".join(map(self._lookup, _LOOKED_UP))
        query = f'SELECT line, key, value, {lookups} FROM "{main}" m ORDER BY line'
        for line, key, value, *found in tables.execute(query):
            if advance is not None:
                advance(len(key) + len(value) + 2)
            yield Record(line, key, self._entry(key, value, *found))
        for name in ("wav.scp", "text"):
            if name != main and name in self._files:
                yield from self._strays(tables, name)

    def _lines(self, name: str) -> Iterator[tuple[int, str, str, str]]:
        """Each line's number, key and value, and the key of its recording."""
        path = self._folder / name
        for record in read(path):
            require_utf8(path, record)
            key, *rest = record.text.split(None, 1)
            value = rest[0].strip() if rest else ""
            yield record.line, key, value, _key(value) if name == "segments" else ""

    def _lookup(self, name: str) -> str:
        """The SQL for what that file says of the utterance `m`."""
        if name == self.path.name:
            return "m.value"
        if name not in self._files:
            return "NULL"
        key = "source" if self._has_segments and _BY_RECORDING.fullmatch(name) else "key"
        return f'(SELECT value FROM "{name}" WHERE key = m.{key} ORDER BY line LIMIT 1)'

    def _strays(self, tables: sqlite3.Connection, name: str) -> Iterator[Record]:
        """The lines of another file that no utterance has used."""
        path, main = self._folder / name, self.path.name
        repeats = f'SELECT 1 FROM "{name}" WHERE key = t.key AND line < t.line'
        # A recording with no segment does no harm.
        used = f'SELECT 1 FROM "{main}" WHERE key = t.key' if name == "text" else "SELECT 1"
        for line, key, is_repeated in tables.execute(
            f'SELECT line, key, EXISTS ({repeats}) AS again FROM "{name}" t '
            f"WHERE again OR NOT EXISTS ({used}) ORDER BY line"
        ):
            if is_repeated:
                found = f"{key:.200} has an earlier line in {name}, which is the one that counts."
                stray = broken(found, None if name == "wav.scp" else key, "bad-manifest")
            else:
                stray = broken(f"{key:.200} has no line in {main}.", key, "load-error")
            yield Record(line, key, stray, path)

    def _entry(self, key: str, value: str, *found: Any) -> Entry | Checked:
        audio, text, speaker, duration, whole, features, frames = found
        try:
            if len(key) > LONGEST_ID:
                raise ValueError(f"its id is past the limit of {LONGEST_ID} characters")
            if self._has_segments:
                start, seconds = _segment(value, whole)
            else:
                start, given = None, duration or whole
                seconds = number(given, "duration") if given else None
            frames = int(number(frames, "number of frames")) if frames and features else None
        except ValueError as error:
            return broken(f"{key:.200} is not an utterance: {error}.", key)
        if not (audio or features):
            recording = f"its recording {_key(value):.200}" if self._has_segments else "it"
            found_nothing = f"{key} cannot be loaded: {recording} has no audio in wav.scp."
            return broken(found_nothing, key, "load-error")
        stored = IN_ARCHIVE.fullmatch(features or "")
        return Entry(
            key,
            _channels(audio) if audio else (),
            (text or "") if "text" in self._files else None,
            seconds=seconds,
            is_cropped=self._has_segments,
            offset=start,
            features=stored[1] if stored else None,
            frames=frames,
            unreadable=None if audio else Note.IN_ARCHIVE,
            flaw="has no line in utt2spk" if not speaker and "utt2spk" in self._files else None,
        )

    def describe(self, options: Options) -> str:
        files = ", ".join(dict.fromkeys([self.path.name, *self._files]))
        said = f"Read {self._folder} as {self.kind}, with {files}."
        return said + f" Its relative paths start at {os.getcwd()}." * options.read_data

    def require_output(self, out: Path, manifests: Sequence[Manifest]) -> None:
        require_new_folder(out, manifests)

    def write(self, out: Path, parts: Parts) -> None:
        keep, gone, repeated = bytearray(), set(), set()
        for record, is_good in parts[0][1]:
            if record.path is None:
                keep.append(is_good)
            if not is_good:
                repeated.add(record.text)
            # A line of wav.scp beside segments is a recording's, and says nothing of an utterance.
            if not is_good and (record.path is None or record.path.name == "text"):
                gone.add(record.text)
        # An id that has a bad line stays if it has a good one too. Then its first lines count.
        gone.difference_update(_key(each.text) for each in compress(read(self.path), keep))
        speakers = _emptied(self._folder / "utt2spk", gone)
        recordings = _emptied(self.path, gone) if self._has_segments else gone
        with folder_written_atomically(out) as folder:
            for path in sorted(filter(Path.is_file, self._folder.iterdir())):
                if _BY_SPEAKER.fullmatch(path.name):
                    keys = speakers
                elif _BY_RECORDING.fullmatch(path.name):
                    keys = recordings
                elif _BY_UTTERANCE.fullmatch(path.name):
                    keys = gone
                else:
                    shutil.copyfile(path, folder / path.name)
                    continue
                file = TextFile(path)
                lines = _without(file, keys, repeated)
                if path == self.path:
                    lines = (record.text for record in compress(file.records(), keep))
                elif path.name == "spk2utt":
                    lines = _without_utterances(lines, gone, repeated)
                write_lines(folder / path.name, lines)


def _key(text: str) -> str:
    return (text.split(None, 1) or [""])[0]


def _channels(audio: str) -> tuple[str, ...]:
    """ESPnet lists a file for each channel, where Kaldi has one file or one command."""
    files = tuple(audio.split())
    return files if all(map(has_audio_suffix, files)) else (audio,)


def _segment(value: str, whole: str | None) -> tuple[float, float | None]:
    """Its start and its length. `whole` is the duration of its recording."""
    fields = value.split()
    # A channel may follow.
    if len(fields) not in (3, 4):
        raise ValueError("a line of segments has an id, a recording, a start and an end")
    start, end = number(fields[1], "start"), number(fields[2], "end")
    if start < 0:
        raise ValueError(f"it starts at {fields[1]}")
    if end == -1:
        return start, number(whole, "recording's duration") - start if whole else None
    return start, end - start


def _emptied(path: Path, gone: set[str]) -> set[str]:
    """The speakers or the recordings, in the second column of `path`, with no utterance left."""
    if not path.is_file():
        return set()

    def owners(of_gone: bool) -> Iterator[str]:
        rows = (record.text.split() for record in read(path))
        return (row[1] for row in rows if len(row) > 1 and (row[0] in gone) == of_gone)

    emptied = set(owners(True))
    emptied.difference_update(owners(False))
    return emptied


def _without(file: TextFile, gone: set[str], repeated: set[str]) -> Iterator[str]:
    done = set()
    for record in file.records():
        key = _key(record.text)
        if key not in gone and key not in done:
            yield record.text
        if key in repeated:
            done.add(key)


def _without_utterances(lines: Iterator[str], gone: set[str], repeated: set[str]) -> Iterator[str]:
    for line in lines:
        speaker, *names = line.split()
        if gone.isdisjoint(names) and repeated.isdisjoint(names):
            yield line
        elif left := [name for name in dict.fromkeys(names) if name not in gone]:
            yield " ".join([speaker, *left]) + line[len(line.rstrip("\r\n")) :]
