"""Streams the records of a manifest as text, and writes chosen ones back."""

from __future__ import annotations

import gzip
import io
import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from ...incidents.files import written_atomically
from ...incidents.record import UsageError

LINE_LIMIT = 16 * 2**20
_CHUNK_LIMIT = 4 * 2**20
_BLOCK = 2**16
_BETWEEN = re.compile(r"[\s,]*")
_HEAD_LINES = 200
_GZIP = b"\x1f\x8b"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

# Hears how many more bytes of a file have been read.
Advance = Callable[[int], object]


class Record(NamedTuple):
    line: int
    text: str
    # What a format's reader made of the text. The text of a lhotse cut needs nothing.
    parsed: Any = None
    # For a manifest of several files, if the line is not in the main one.
    path: Path | None = None


class TextFile:
    """A file whose first lines can be looked at before it is read, even if it is a pipe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # These two are known once anything has been read.
        self.encoding, self.is_array = "utf-8", False
        self._advance: Advance | None = None
        self._piped: tuple[list[Record], Iterator[Record]] | None = None

    def head(self) -> list[Record]:
        """Its first lines. Only a pipe's are kept, since a corpus may have thousands of files."""
        if self._piped is not None:
            return self._piped[0]
        rest = self._read()
        head = next(in_chunks(rest, _HEAD_LINES), [])
        self._piped = None if self.path.is_file() else (head, rest)
        return head

    def lines(self, advance: Advance | None = None) -> Iterator[Record]:
        """Each line with its ending, or each item of a JSON list."""
        self._advance = advance
        return self._read() if self._piped is None else itertools.chain(*self._piped)

    def records(self, advance: Advance | None = None) -> Iterator[Record]:
        return (each for each in self.lines(advance) if each.text.strip())

    def _read(self) -> Iterator[Record]:
        path = self.path
        try:
            with open(path, "rb") as raw:
                # By content, not name: files get renamed, and unpacked by browsers.
                stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP else raw
                head = stream.peek(4096)
                if head.startswith(_WORKBOOKS):
                    raise UsageError(f"{path} is a workbook or a zip file. Save it as CSV UTF-8.")
                self.encoding = json.detect_encoding(head)
                text = io.TextIOWrapper(stream, self.encoding, "surrogateescape", newline="")
                start = head.decode(self.encoding, "replace")
                self.is_array = bool(re.match(r"\s*\[\s*[{\]]", start))
                done = 0
                for index, record in enumerate((_array if self.is_array else _lines)(text, path)):
                    if index % 512 == 0 and self._advance and raw.seekable():
                        self._advance(raw.tell() - done)
                        done = raw.tell()
                    yield record
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            raise damaged(path, error) from error
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error


def read(path: Path) -> Iterator[Record]:
    return TextFile(path).records()


def damaged(path: Path, error: object) -> UsageError:
    return UsageError(f"{path} is truncated or damaged ({error}). Copy or write it again.")


def require_utf8(path: Path, record: Record) -> None:
    """In a file of another encoding the lines with accents are good, so none is blamed."""
    try:
        record.text.encode()
    except UnicodeEncodeError:
        raise UsageError(
            f"{path} line {record.line} is not UTF-8. Save the file as UTF-8, which a "
            'spreadsheet calls "CSV UTF-8".'
        ) from None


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


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """As UTF-8, atomically, and gzipped if the name ends in `.gz`. Lines keep their endings."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(written_atomically(path))
        if path.suffix == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file))
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        # The file has yet to be synced when the block ends, so the wrapper must not close it.
        stack.callback(text.detach)
        is_open = False
        for line in lines:
            # The last line of one file may have no ending, and another file may follow it.
            text.write("\n" + line if is_open else line)
            is_open = not line.endswith(("\n", "\r"))


def write_json(path: Path, records: Iterable[Record], as_array: bool) -> None:
    # Inside JSON a line break can only be white space.
    lines: Iterable[str] = (re.sub(r"[\r\n]\s*", "", r.text.strip()) + "\n" for r in records)
    if as_array:
        items = ("," * (index > 0) + line for index, line in enumerate(lines))
        lines = itertools.chain(["[\n"], items, ["]\n"])
    write_lines(path, lines)


@contextmanager
def folder_written_atomically(path: Path) -> Iterator[Path]:
    """Gives a folder to fill, which becomes `path`. That must be absent or empty."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}.partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        os.replace(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _lines(file: IO[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: file.readline(LINE_LIMIT + 1), ""), 1):
        if len(line) > LINE_LIMIT:
            raise _too_large(path, number)
        # Joining files with `cat` leaves their byte-order marks at the start of lines.
        yield Record(number, line.lstrip("\ufeff"))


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
        "A manifest has one utterance on each line; check that its line breaks are intact."
    )
