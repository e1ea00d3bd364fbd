"""What each toolkit calls its columns, and the rules by which it loads a line."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

# Stands for the current folder among a dialect's roots. The others start at the manifest's.
HERE = None


class Dialect(NamedTuple):
    kind: str
    # A manifest is of this dialect if it has a name from each of these groups.
    marks: tuple[tuple[str, ...], ...]
    # For each role, its names in the order in which the toolkit prefers them.
    names: Mapping[str, tuple[str, ...]]
    # Where a relative path may start.
    roots: tuple[str | None, ...]
    # The toolkit itself uses the durations, and raises on one that is missing or is no number.
    needs_duration: bool = False
    # The toolkit reads no more of a file than the duration.
    crops: bool = False
    needs_unique_ids: bool = False
    # The toolkit mixes no file down, so a batch of mono and stereo files raises.
    keeps_channels: bool = False
    # The toolkit reads a table only with this delimiter, and with a column of exactly this name.
    table: tuple[str, str] | None = None


_NEMO_AUDIO = ("audio_filename", "audio_filepath")
NEMO = Dialect(
    "a NeMo manifest",
    (_NEMO_AUDIO,),
    {
        "audio": _NEMO_AUDIO,
        "text": ("text", "normalized_text"),
        "text_file": ("text_filepath",),
        "id": (),
        "duration": ("duration",),
        "start": ("offset",),
        "shard": ("shard_id",),
    },
    (HERE, ""),
    needs_duration=True,
    crops=True,
    keeps_channels=True,
)
WENET = Dialect(
    "a WeNet list",
    (("key",), ("wav",)),
    {"audio": ("wav",), "text": ("txt",), "id": ("key",), "start": ("start",), "end": ("end",)},
    (HERE,),
)
# `source_len` is no length to rely on: where the source is a URL, FunASR counts its characters.
FUNASR = Dialect(
    "a FunASR list",
    (("source",), ("target",), ("key", "source_len")),
    {"audio": ("source",), "text": ("target",), "id": ("key",)},
    (HERE,),
)
COMMON_VOICE = Dialect(
    "a Common Voice table",
    (("path",), ("sentence",), ("client_id", "up_votes")),
    {"audio": ("path",), "text": ("sentence",), "id": ()},
    ("clips",),
    table=("\t", "path"),
)
SPEECHBRAIN = Dialect(
    "a SpeechBrain table",
    (("id",), ("wav",), ("duration", "wrd")),
    {"audio": ("wav",), "text": ("wrd",), "id": ("id",), "start": ("start",), "stop": ("stop",)},
    (HERE,),
    needs_duration=True,
    needs_unique_ids=True,
    table=(",", "ID"),
    keeps_channels=True,
)
_FILE_NAME = ("file_name", "audio_file_name")
HUGGING_FACE = Dialect(
    "a Hugging Face audio folder",
    (_FILE_NAME,),
    {"audio": _FILE_NAME, "id": ()},
    ("",),
    table=(",", "file_name"),
)
# It has no header, so no name marks it.
LJSPEECH = Dialect("an LJSpeech list", (), {}, ("wavs", "", HERE))
OTHER = Dialect("a list of utterances", (), {}, (HERE, "", "clips"))

# The names that a role has in a manifest whose dialect does not say. One must fit, and only one.
USUAL = {
    "audio": (
        *_NEMO_AUDIO,
        *_FILE_NAME,
        *("audio", "audio_path", "audio_file", "wav", "wav_path", "wav_file", "wav_filename"),
        *("path", "file", "filename", "filepath", "file_path"),
    ),
    "text": (
        *("text", "txt", "sentence", "transcript", "transcription", "wrd", "words"),
        *("normalized_text", "raw_text", "raw_transcription", "normalized_transcription"),
    ),
    "id": ("id", "key", "utt_id", "utterance_id"),
    "duration": ("duration",),
}


def dialect_of(names: Collection[str]) -> Dialect:
    for dialect in (NEMO, WENET, FUNASR, COMMON_VOICE, SPEECHBRAIN, HUGGING_FACE):
        if all(any(name in names for name in group) for group in dialect.marks):
            return dialect
    return OTHER
