"""What JSON lines and tables share: a row of named values becomes an utterance."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....incidents.record import UsageError
from ....incidents.text import some
from ...sources import is_remote
from ..checked import LONGEST_ID, Checked, broken
from ..entries import Entry, number, wrong_type
from ..manifest import LINE_LIMIT, TextFile, write_lines
from ..notes import Note
from ..options import Options
from .base import Manifest, Parts, good
from .columns import plain
from .dialects import HERE, HUGGING_FACE, LJSPEECH, NEMO, SPEECHBRAIN, Dialect

_VARIABLE = re.compile(r"\$([\w.]+)")
_SPAN = re.compile(r"(start|begin|end|stop|offset)(_?(time|sec|seconds|s|ms|sample|frame))?")
_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".sph")


def has_audio_suffix(name: str) -> bool:
    return name.strip().lower().endswith(_AUDIO_SUFFIXES)


class Rows(Manifest):
    # The lines that come before the first row, which a clean copy has too.
    preamble: Sequence[str] = ()
    # Manifests can be joined if they agree in this.
    layout: object = None
    # Its values are all text, so a number has to be read from that.
    is_text = False

    def __init__(
        self, file: TextFile, dialect: Dialect, names: Mapping[str, str], every: Sequence[str]
    ) -> None:
        """`names` has the manifest's own name for each role that it has, among `every` column."""
        self._file, self.path, self._dialect, self._names = file, file.path, dialect, names
        self.kind, self.needs_unique_ids = dialect.kind, dialect.needs_unique_ids
        self.keeps_channels = dialect.keeps_channels
        self._folder = os.path.abspath(self.path.parent)
        self._roots = tuple(
            "" if root is HERE else os.path.join(self.path.parent, root) for root in dialect.roots
        )
        # Two folders may each have a wavs/1.wav.
        self.namespace = dialect.kind if "id" in names else self._folder
        self._has_relative_paths = False
        # Nothing tells the unit of these, so they are read only if the user names them.
        spans = (name.strip() for name in every if _SPAN.fullmatch(plain(name)))
        self._unread_spans = [] if "start" in names or dialect is NEMO else list(spans)
        self.may_repeat = bool(self._unread_spans) and "id" not in names
        self._has_text = "text" in names or "text_file" in names

    def entry(self, values: Mapping[str, Any]) -> Entry | Checked:
        """`values` has what the row holds for each role."""
        audio = values.get("audio")
        # Hugging Face's datasets write an audio column as an object.
        audio = audio.get("path") if isinstance(audio, dict) else audio
        places: list[Any] = audio if isinstance(audio, list) and audio else [audio]
        name: Any = values.get("id")
        name = str(name).strip() if name not in (None, "") else places[0]
        try:
            if not all(isinstance(each, str) and each.strip() for each in places):
                raise wrong_type(self._names["audio"], audio, "the path of its audio")
            if len(name) > LONGEST_ID:
                raise ValueError(f"its name is past the limit of {LONGEST_ID} characters")
            files, unreadable = self._files(places, values)
            entry = Entry(name, files, self._text(values), self._roots, *self._span(values))
        except ValueError as error:
            return self.no_entry(str(error), name)
        return entry if unreadable is None else entry._replace(unreadable=unreadable)

    @staticmethod
    def no_entry(why: str, name: object = None) -> Checked:
        subject = f"{name:.200}" if isinstance(name, str) and name.strip() else "this"
        return broken(f"{subject} is not an utterance: {why}.", name)

    def _files(
        self, places: Sequence[str], values: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], Note | None]:
        dialect, place = self._dialect, places[0]
        if not self._has_relative_paths:
            self._has_relative_paths = not (place.startswith(("/", "~", "$")) or is_remote(place))
        if dialect is NEMO:
            is_tarred = "shard" in values or self.path.name == "tarred_audio_manifest.json"
            return tuple(places), Note.IN_ARCHIVE if is_tarred and "/" not in place else None
        if dialect is SPEECHBRAIN and "$" in place:
            # Its recipes fill these in from their settings.
            place = _VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), place)
            return (place,), Note.VARIABLE if _VARIABLE.search(place) else None
        if dialect is LJSPEECH and not has_audio_suffix(place):
            return (f"{place}.wav",), None
        if dialect is HUGGING_FACE:
            return tuple(each.replace("\\", "/") for each in places), None
        return tuple(places), None

    def _text(self, values: Mapping[str, Any]) -> str | None:
        text = values.get("text")
        if text is None and (path := values.get("text_file")):
            if not isinstance(path, str) or not os.path.isfile(path):
                raise wrong_type(self._names.get("text_file", "text file"), path, "a file")
            try:
                with open(path, encoding="utf-8-sig") as file:
                    return file.read(LINE_LIMIT).replace("\n", "")
            except OSError as error:
                raise ValueError(f"{path} cannot be read ({error.strerror})") from error
        if (
            self._dialect is NEMO
            and isinstance(text, list)
            and all(isinstance(t, dict) for t in text)
        ):
            # Code-switched text comes in spans, each with its language.
            text = " ".join(str(span.get("str", "")) for span in text)
        if text is None:
            return "" if self._has_text else None
        if not isinstance(text, str):
            raise wrong_type(self._names.get("text", "text"), text, "a string")
        if self._dialect is SPEECHBRAIN and (variable := _VARIABLE.search(text)):
            raise ValueError(f"SpeechBrain takes the {variable[0]:.60} in its text for a variable")
        return text

    def _span(self, values: Mapping[str, Any]) -> tuple[Any, ...]:
        """The fields of an `Entry` from `seconds` to `samples`."""
        try:
            seconds = self._number(values, "duration")
            if "duration" in self._names and values.get("duration", "") == "":
                raise ValueError(f"it has no {self._names['duration']}")
        except ValueError:
            if self._dialect.needs_duration:
                raise
            seconds = None
        if seconds is not None and seconds <= 0 and not self._dialect.needs_duration:
            # Training never looks at this column, and such a value stands for "not known".
            seconds = None
        start, end = self._number(values, "start"), self._number(values, "end")
        stop = self._number(values, "stop")
        if self._dialect is SPEECHBRAIN and stop is None and end is None:
            # Without its partner, nothing tells whether it counts samples or seconds.
            start = None
        if start is not None and start < 0:
            raise wrong_type(self._names.get("start", "start"), values["start"], "0 or more")
        if stop is not None and (seconds is None or abs(stop - (start or 0) - seconds) > 0.1):
            # SpeechBrain counts samples here. A recipe that means seconds shows it by the duration.
            first, last = (int(self._number(values, role, True) or 0) for role in ("start", "stop"))
            return seconds, True, None, (first, last)
        end = stop if end is None else end
        if end is not None:
            return end - (start or 0), True, start or 0.0
        return seconds, self._dialect.crops or start is not None, start

    def _number(self, values: Mapping[str, Any], role: str, whole: bool = False) -> float | None:
        value = values.get(role)
        if value is None or value == "":
            return None
        name = self._names.get(role, role)
        if isinstance(value, str) and not self.is_text:
            raise wrong_type(name, value, "a number")
        return number(value, name, whole)

    def describe(self, options: Options) -> str:
        roles = ("audio", "text", "text_file", "id", "duration", "start", "end", "stop")
        read = ", ".join(f"{role}={self._names[role]}" for role in roles if role in self._names)
        said = [
            f"Read {self.path} as {self.kind}, with {read}{' and no text' * (not self._has_text)}."
        ]
        if options.read_data and self._has_relative_paths:
            roots = dict.fromkeys(map(os.path.abspath, self._roots))
            said.append(f"Its relative paths start at {' or else '.join(roots)}.")
        if self._unread_spans:
            said.append(
                f"Each file was taken whole. If {some(self._unread_spans)} give a part of it in "
                "seconds, name them with --columns start=NAME,end=NAME."
            )
        if self._file.encoding != "utf-8":
            said.append(
                "It is UTF-16 or has a byte-order mark, which NeMo, SpeechBrain and others reject. "
                "--write-clean writes plain UTF-8."
            )
        given = (options.subsampling or "").strip().lower()
        if self._dialect is NEMO and given in ("conformer", "4", "8"):
            said.append(
                "NeMo's own encoders give up to two frames more than this --subsampling. For "
                "those, give nemo-conformer or fastconformer."
            )
        return " ".join(said)

    def require_output(self, out: Path, manifests: Sequence[Rows]) -> None:
        if self.is_text and out.name.removesuffix(".gz").endswith((".jsonl", ".json")):
            raise UsageError(f"--write-clean {out}: the copy is {self.kind} too, and is not JSON.")
        for other in manifests:
            if other.layout != self.layout:
                raise UsageError(
                    f"--write-clean cannot join {self.path} and {other.path}, whose columns "
                    "differ. Scan each alone."
                )

    def write(self, out: Path, parts: Parts) -> str | None:
        is_anchored = self._dialect.roots != (HERE,)
        homes = {rows._folder for rows, _ in parts if is_anchored and rows._has_relative_paths}
        if len(homes) > 1:
            raise UsageError(
                f"--write-clean cannot join manifests whose relative paths start at different "
                f"folders ({', '.join(sorted(homes))}). Scan each alone. Nothing was written."
            )
        self._write(out, parts)
        if homes and not out.parent.samefile(home := homes.pop()):
            return f"The copy has the same relative paths, so move it to {home} to train on it."
        if self._dialect is HUGGING_FACE and not out.name.startswith("metadata."):
            return f"datasets reads only {self.path.name}, so put the copy in its place."
        return None

    def _write(self, out: Path, parts: Parts) -> None:
        lines = itertools.chain(self.preamble, (record.text for record in good(parts)))
        write_lines(out, lines)
