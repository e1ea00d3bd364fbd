"""`scores-rank{N}.bin`: each utterance's score at each visit. docs/formats.md has the layout.

All records have one size, so that NumPy reads millions at once and a kill spoils at most one.
"""

from __future__ import annotations

import hashlib
import math
import os
import struct
import time
import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .journal import require_version
from .record import UsageError

VERSION = 2
# A visit is suspicious above this score, where its loss is twice that of its peers.
THRESHOLD = math.log(2)
FILES = "scores-rank*.bin"
_MAGIC = b"trainguard s"
_RECORD = np.dtype([("key", "<u8"), ("value", "<f4"), ("tag", "<u4")])
_PACK, _PACK_VISIT = struct.Struct("<QfI").pack, struct.Struct("<fI").pack
_hash, _ESCAPE = partial(hashlib.blake2b, digest_size=8), "backslashreplace"
# Any lower tag is the number of a step.
_VISIT, _TEXT = 0xF0000000, 0xFF000000
# The lowest bit of a visit's tag says that it was memorised, and these are of its transcript.
_DIGEST = 0x00FFFFFE
_TEXT_BYTES, _NO_TEXT = 12, b"\xff"
_RECORDS_AT_ONCE = 2**20
# A process names so many utterances whatever their scores, and after that the worst of each batch.
_MOST_NAMED = 2**15


class Chunk(NamedTuple):
    """A part of one file."""

    # For each visit.
    keys: NDArray[np.uint64]
    scores: NDArray[np.float32]
    microseconds: NDArray[np.uint64]
    # The model had almost no loss left then, and so may have learnt wrong transcripts by heart.
    memorised: NDArray[np.bool_]
    # It is zero if the transcript is not known, as in version 1.
    digests: NDArray[np.uint32]
    # The step records: `key` is the time, `value` the loss for each frame, and `tag` the step.
    steps: NDArray[Any]
    text: bytes


def key_of(name: str) -> int:
    return int.from_bytes(_hash(name.encode(errors=_ESCAPE)).digest(), "little")


def digests_of(transcripts: Iterable[Any]) -> list[int]:
    """For texts, or lists of token ids."""
    return list(map(_DIGEST.__and__, map(zlib.crc32, map(str.encode, map(ascii, transcripts)))))


def names_in(text: bytes) -> set[str]:
    return {part.decode(errors="replace") for part in set(text.split(_NO_TEXT)) if part}


def split_text(text: bytes) -> tuple[bytes, bytes]:
    """The whole names, and the start of one that the next chunk ends."""
    whole, _, rest = text.rpartition(_NO_TEXT)
    return whole, rest


class ScoreFile:
    def __init__(self, run_dir: Path, rank: int) -> None:
        run_dir.mkdir(parents=True, exist_ok=True)
        path = run_dir / f"scores-rank{rank}.bin"
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
        self._size = os.fstat(self._file.fileno()).st_size
        self._named: set[bytes] = set()
        header = _MAGIC + struct.pack("<I", VERSION)
        self._file.seek(0)
        start = self._file.read(len(header))
        if len(start) == len(header):
            _require_header(start, path)
            if start != header:
                # The records of version 1 are valid ones of version 2.
                with open(path, "r+b") as file:
                    file.write(header)
        # A kill or a full disk may have cut the last record off. Filled up so, it reads as no name.
        self._write(header[self._size :] or _NO_TEXT * (-self._size % _RECORD.itemsize))

    def append(
        self,
        step: int,
        loss: float,
        names: Sequence[str],
        scores: Sequence[float],
        memorised: bool,
        most_bytes: int,
        left_out: Container[str] = (),
        digests: Sequence[int] = (),
    ) -> bool:
        """Returns whether there was room. Names take most of it, so not all are written out."""
        records, spelled = [_PACK(time.time_ns() // 1000, loss, step % _VISIT)], []
        worst, named = max(scores, default=0), self._named
        for name, score, digest in zip(names, scores, digests or repeat(0)):
            encoded = name.encode(errors=_ESCAPE)
            key = _hash(encoded).digest()
            # What is left out of the loss cannot be learnt by heart.
            tag = _VISIT | digest | (memorised and name not in left_out)
            records += key, _PACK_VISIT(score, tag)
            if key not in named and len(named) < _MOST_NAMED:
                named.add(key)
                spelled.append(encoded)
            elif score > THRESHOLD or (score == worst and key not in named):
                spelled.append(encoded)
        if spelled:
            text = _NO_TEXT.join([b"", *spelled, b""])
            text += _NO_TEXT * (-len(text) % _TEXT_BYTES)
            pieces = np.frombuffer(text, np.uint8).reshape(-1, _TEXT_BYTES)
            tags = np.full((len(pieces), _RECORD.itemsize - _TEXT_BYTES), 0xFF, np.uint8)
            records.append(np.concatenate([pieces, tags], 1).tobytes())
        content = b"".join(records)
        has_room = self._size + len(content) <= most_bytes
        if has_room:
            self._write(content)
        return has_room

    def close(self) -> None:
        self._file.close()

    def _write(self, content: bytes) -> None:
        written = self._file.write(content)
        self._size += written
        if written < len(content):
            raise OSError("the disk is full")


def read(path: Path, offset: int = 0) -> Iterator[tuple[Chunk, int]]:
    """The chunks from `offset` on, each with the offset after it."""
    size, now = _RECORD.itemsize, np.uint64(0)
    with open(path, "rb") as file:
        header = file.read(size)
        if len(header) < size:
            return
        _require_header(header, path)
        offset = file.seek(max(offset, size))
        while len(content := file.read(_RECORDS_AT_ONCE * size)) >= size:
            records = np.frombuffer(content, _RECORD, len(content) // size)
            offset = file.seek(offset + records.nbytes)
            tags = records["tag"]
            # A machine that went down may have left zeros.
            is_step = (tags < _VISIT) & (records["key"] != 0)
            is_visit, steps = tags >> 24 == _VISIT >> 24, records[is_step]
            times = np.concatenate([[now], steps["key"]])
            visits, now = records[is_visit], times[-1]
            text = (
                records[tags >= _TEXT].view(np.uint8).reshape(-1, size)[:, :_TEXT_BYTES].tobytes()
            )
            when = times[np.cumsum(is_step)[is_visit]]
            marks = visits["tag"] & 1 == 1, visits["tag"] & _DIGEST
            yield Chunk(visits["key"], visits["value"], when, *marks, steps, text), offset


def _require_header(header: bytes, path: object) -> None:
    if not header.startswith(_MAGIC):
        raise UsageError(f"{path} is not a file of trainguard's scores. Move it out of the folder.")
    require_version(struct.unpack("<I", header[len(_MAGIC) :])[0], VERSION, path)
