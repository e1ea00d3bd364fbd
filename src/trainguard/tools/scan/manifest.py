"""Streams the records of a lhotse manifest as text, and writes chosen ones back."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

from ...incidents.files import written_atomically
from ...incidents.record import UsageError

LINE_LIMIT = 16 * 2**20
_CHUNK_LIMIT = 4 * 2**20
_BLOCK = 2**16
_BETWEEN = re.compile(r"[\s,]*")


class Record(NamedTuple):
    line: int
    text: str


def read(path: Path, advance: Callable[[int], object] = lambda size: None) -> Iterator[Record]:
    """`advance` hears how many more bytes of the file have been read."""
    try:
        with open(path, "rb") as raw:
            # By content, not name: files get renamed, and unpacked by browsers.
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            head = stream.peek(4096)
            text = io.TextIOWrapper(stream, json.detect_encoding(head), errors="surrogateescape")
            is_array = re.match(r"\s*\[\s*[{\]]", head.decode(text.encoding, "replace"))
            done = 0
            for index, record in enumerate((_array if is_array else _lines)(text, path)):
                if index % 512 == 0 and raw.seekable():
                    advance(raw.tell() - done)
                    done = raw.tell()
                yield record
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UsageError(
            f"{path} is truncated or damaged ({error}). Copy or write it again."
        ) from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error


def in_chunks(records: Iterable[Record], most: int) -> Iterator[list[Record]]:
    """Long lines make shorter chunks, so that memory is bounded whatever the lines hold."""
    chunk: list[Record] = []
    size = 0
    for record in records:
        chunk.append(record)
        size += len(record.text)
        if len(chunk) == most or size >= _CHUNK_LIMIT:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def write(path: Path, records: Iterable[Record]) -> None:
    """JSON lines, or one array if the name ends in `.json`; gzipped if it ends in `.gz`."""
    as_array = path.name.removesuffix(".gz").endswith(".json")
    with ExitStack() as stack:
        file: Any = stack.enter_context(written_atomically(path))
        if path.suffix == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file))
        file.write(b"[\n" * as_array)
        for index, record in enumerate(records):
            # Inside JSON a line break can only be white space.
            text = re.sub(r"\n\s*", "", record.text.strip()).encode()
            file.write(b"," * (as_array and index > 0) + text + b"\n")
        file.write(b"]\n" * as_array)


def _lines(file: IO[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: file.readline(LINE_LIMIT + 1), ""), 1):
        if len(line) > LINE_LIMIT:
            raise _too_large(path, number)
        # Joining files with `cat` leaves their byte-order marks at the start of lines.
        line = line.lstrip("\ufeff")
        if line and not line.isspace():
            yield Record(number, line)


def _array(file: IO[str], path: Path) -> Iterator[Record]:
    decoder = json.JSONDecoder()
    buffer = file.read(_BLOCK)
    at = buffer.index("[") + 1
    line = 1 + buffer.count("\n", 0, at)
    while True:
        start = _BETWEEN.match(buffer, at).end()  # type: ignore[union-attr]
        line += buffer.count("\n", at, start)
        if buffer.startswith("]", start):
            if (buffer[start + 1 :] + file.read(_BLOCK)).strip():
                raise UsageError(f"{path} goes on after its list ends at line {line}. Split it.")
            return
        try:
            at = decoder.raw_decode(buffer, start)[1]
        except (json.JSONDecodeError, RecursionError) as error:
            # Most often the cut only goes on past the buffer.
            held = len(buffer) - start
            more = file.read(max(_BLOCK, held)) if held <= LINE_LIMIT else ""
            if not more:
                raise UsageError(
                    f"{path} is truncated or broken in the cut that starts at line {line} "
                    f"({getattr(error, 'msg', error)}), or that cut is past the limit of "
                    f"{LINE_LIMIT // 2**20} MiB. A JSON list cannot be read past such a place."
                ) from error
            buffer, at = buffer[start:] + more, 0
            continue
        yield Record(line, buffer[start:at])
        line += buffer.count("\n", start, at)


def _too_large(path: Path, line: int) -> UsageError:
    return UsageError(
        f"{path} line {line} is past the limit of {LINE_LIMIT // 2**20} MiB. "
        "A manifest has one cut on each line; check that its line breaks are intact."
    )
