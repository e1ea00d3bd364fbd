"""The tables of Common Voice, SpeechBrain, Hugging Face and LJSpeech, however they were saved."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from ....incidents.record import UsageError
from ..checked import Checked
from ..entries import Entry
from ..manifest import Advance, Record, TextFile, require_utf8
from ..options import Options
from .columns import Chosen, assign, plain, roles_among
from .dialects import COMMON_VOICE, HUGGING_FACE, LJSPEECH, OTHER, Dialect, dialect_of
from .rows import Rows, has_audio_suffix

_DELIMITERS = "\t,;|"
# A quote that is still open after so many lines was never meant to open a cell.
_LONGEST_CELL_LINES = 100
# pandas takes these words for a missing value.
_MISSING = ("null", "NULL", "None", "NA", "N/A", "n/a", "nan", "NaN")
_NAME = re.compile(r"[\w.-]{1,32}", re.ASCII)


class _Shape(NamedTuple):
    dialect: Dialect
    delimiter: str
    names: Sequence[str]
    # How many lines come before the first row: a title, empty rows and the header.
    skipped: int
    has_quotes: bool


class Table(Rows):
    is_text = True

    def __init__(self, file: TextFile, chosen: Chosen) -> None:
        head = file.head()
        for record in head:
            require_utf8(file.path, record)
        shape = _with_header(head, chosen) or _without_header(file.path, head, chosen)
        # Its second column is the raw form of the text in the third, as in LJSpeech itself.
        self._has_raw_text = False
        if shape.dialect is LJSPEECH:
            lines = iter(head[shape.skipped :])
            rows = [cells for _, cells in _rows(lines, shape.delimiter, shape.has_quotes) if cells]
            pairs = [(row[1].strip(), row[2].strip()) for row in rows if row[2:] and row[2].strip()]
            width = len(shape.names)
            is_named = "normal" in plain(shape.names[-1])
            self._has_raw_text = (
                width == 3 and "text" not in chosen and (is_named or _are_one_text(pairs))
            )
            # Lists from other corpora may have a speaker in any column, or more columns.
            is_clear = (
                width < 3 or self._has_raw_text or (width == 3 and _begins_with_speaker(pairs))
            )
            chosen = {"audio": "1", **({"text": str(width)} if is_clear else {}), **chosen}
        self._shape = shape
        self._places = assign(file.path, shape.names, shape.dialect, chosen, in_order=True)
        names = {role: shape.names[place].strip() for role, place in self._places.items()}
        super().__init__(file, shape.dialect, names, shape.names)
        self.preamble = [record.text for record in head[: shape.skipped]]
        self.layout = shape.delimiter, [plain(name) for name in shape.names]

    def describe(self, options: Options) -> str:
        shape, said = self._shape, super().describe(options)
        mark, column = shape.dialect.table or (shape.delimiter, "")
        if not column or (
            mark == shape.delimiter
            and shape.skipped == 1
            and any(name.endswith(column) for name in shape.names)
        ):
            return said
        marks = "tabs" if mark == "\t" else "commas"
        return (
            f"{said} Its toolkit cannot read it, or a clean copy, as it is saved: that needs "
            f"{marks} between the cells, the header in the first line, and a column {column}."
        )

    def records(self, advance: Advance | None = None, with_data: bool = False) -> Iterator[Record]:
        shape = self._shape
        lines = itertools.islice(self._file.lines(advance), shape.skipped, None)
        for record, cells in _rows(lines, shape.delimiter, shape.has_quotes):
            require_utf8(self.path, record)
            if cells is None or "".join(cells).strip():
                yield Record(record.line, record.text, self._parse(cells))

    def _parse(self, cells: list[str] | None) -> Entry | Checked:
        names = self._shape.names
        if cells is None:
            return self.no_entry("it has a quote that is never closed, or a cell that is too long")
        if cells == names:
            return self.no_entry("it repeats the header")
        width, place = len(names), self._places.get("id", self._places["audio"])
        if len(cells) > width and "".join(cells[width:]).strip():
            hint = f"; put a cell that holds {self._shape.delimiter!r} in quotes"
            why = f"it has {len(cells)} cells, and the table {width} columns"
            return self.no_entry(why + hint * self._shape.has_quotes, cells[place].strip())
        if self._has_raw_text and not "".join(cells[2:]).strip():
            # A line that needed no normalising may have its text only once.
            cells = [*cells[:2], *cells[1:2]]
        cells += [""] * (width - len(cells))
        entry = self.entry({role: cells[at].strip() for role, at in self._places.items()})
        if self._dialect is HUGGING_FACE and isinstance(entry, Entry) and entry.text in _MISSING:
            return entry._replace(
                flaw=f"has the text {entry.text}, which datasets reads as missing"
            )
        return entry


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _with_header(head: Sequence[Record], chosen: Chosen) -> _Shape | None:
    """The header is the first row that names two roles, or else the widest that names the audio."""
    rows = ((at, mark, _cells(r.text, mark)) for at, r in enumerate(head) for mark in _DELIMITERS)
    # A title may be the one word "Audio", which is a header only in a table of one column.
    best, widest = None, int(_delimiter(head) is not None)
    for index, mark, cells in rows:
        roles, width = roles_among(cells, chosen), sum(map(bool, cells))
        # A list with bars seldom has a header, and one of its transcripts may be that word.
        if len(roles) > 1 or ("audio" in roles and width > widest and (mark != "|" or not index)):
            best, widest = (mark, cells, index + 1), width
        if len(roles) > 1:
            break
    if best is None:
        return None
    delimiter, names, skipped = best
    dialect = dialect_of(set(map(plain, names)))
    if dialect is OTHER and delimiter == "|" and "audio" not in roles_among(names, chosen):
        return _Shape(LJSPEECH, delimiter, names, skipped, has_quotes=False)
    # Common Voice's sentences have quotes of their own, which often do not pair up.
    is_raw = dialect is COMMON_VOICE and delimiter == "\t" and '"' not in head[skipped - 1].text
    return _Shape(dialect, delimiter, names, skipped, has_quotes=not is_raw)


def _filled(head: Sequence[Record]) -> list[str]:
    return [record.text for record in head if record.text.strip(f'{_DELIMITERS} "\r\n')]


def _delimiter(head: Sequence[Record]) -> str | None:
    """The mark that most lines have. Those that are rare in text come first."""
    lines = _filled(head)
    half = max(len(lines) / 2, 1)
    return next((mark for mark in "|\t;," if sum(mark in line for line in lines) >= half), None)


def _without_header(path: Path, head: Sequence[Record], chosen: Chosen) -> _Shape:
    lines, delimiter = [record.text for record in head], _delimiter(head)
    if delimiter is None:
        raise UsageError(
            f"{path} is no manifest that trainguard knows: it is not JSON lines, and not a "
            "table. For Kaldi's files, give their folder."
        )
    has_quotes = delimiter != "|" or all(line.startswith('"') for line in _filled(head))
    rows = [_cells(line, delimiter) if has_quotes else line.split(delimiter) for line in lines]
    widths = [max((n for n, cell in enumerate(row, 1) if cell.strip()), default=0) for row in rows]
    usual = Counter(width for width in widths if width > 1).most_common(1)
    width = usual[0][0] if usual else 1
    skipped = next((at for at, each in enumerate(widths) if each >= min(width, 2)), 0)
    first = rows[skipped] or [""]
    if delimiter == "|" or any(_is_ljspeech_id(path, row) for row in rows[skipped:][:10]):
        # Only some lines may have a normalised text, or else those have a stray bar.
        pairs = [(row[1], row[2]) for row, each in zip(rows, widths) if each == 3]
        width = max(width, 3) if pairs and _are_one_text(pairs) else width
        numbers = [str(number + 1) for number in range(width)]
        return _Shape(LJSPEECH, delimiter, numbers, skipped, has_quotes)
    if any(map(has_audio_suffix, first)) or (
        chosen.get("audio", "").isdecimal() and "." in "".join(first)
    ):
        return _Shape(OTHER, delimiter, [str(n + 1) for n in range(width)], skipped, has_quotes)
    # The first row is then a header of names that are not known, which `assign` will list.
    return _Shape(OTHER, delimiter, first, skipped + 1, has_quotes)


def _are_one_text(pairs: Sequence[tuple[str, str]]) -> bool:
    """Normalising changes the case, the numbers and the punctuation, and leaves most letters."""
    alike = (
        SequenceMatcher(None, a[:200].casefold(), b[:200].casefold()).ratio() for a, b in pairs
    )
    return 2 * sum(ratio > 0.5 for ratio in alike) >= len(pairs)


def _begins_with_speaker(pairs: Sequence[tuple[str, str]]) -> bool:
    firsts, seconds = zip(*pairs)
    are_names = all(map(_NAME.fullmatch, firsts)) and not all(map(_NAME.fullmatch, seconds))
    return are_names or all(map(str.isdecimal, firsts))


def _is_ljspeech_id(path: Path, row: Sequence[str]) -> bool:
    try:
        return bool(row) and (path.parent / "wavs" / f"{row[0].strip()}.wav").is_file()
    except OSError:
        return False


def _are_rows(lines: Sequence[str], delimiter: str) -> bool:
    """Whether a later line names audio in the same column as the first."""
    first, *others = (
        {at for at, cell in enumerate(line.split(delimiter)) if has_audio_suffix(cell)}
        for line in lines
    )
    return any(first & each for each in others)


def _rows(
    lines: Iterator[Record], delimiter: str, has_quotes: bool
) -> Iterator[tuple[Record, list[str] | None]]:
    """Each row with all of its text. A stray quote costs its own line, and never those after it."""
    again: deque[Record] = deque()
    taken: list[Record] = []

    def take() -> Record | None:
        return again.popleft() if again else next(lines, None)

    def texts() -> Iterator[str]:
        yield taken[0].text
        # The reader asks for more only while a quote is open.
        taken.append(take() or Record(0, ""))
        while taken[-1].line and len(taken) < _LONGEST_CELL_LINES:
            yield taken[-1].text
            taken.append(take() or Record(0, ""))

    while (record := take()) is not None:
        if not has_quotes or '"' not in record.text:
            yield record, record.text.rstrip("\r\n").split(delimiter)
            continue
        taken[:] = [record]
        try:
            cells = next(csv.reader(texts(), delimiter=delimiter, skipinitialspace=True))
            if len(taken) > 1:
                whole = [each.text for each in taken]
                if _are_rows(whole, delimiter):
                    raise ValueError("the quotes of two rows have paired up")
                (cells,) = csv.reader(
                    whole, delimiter=delimiter, skipinitialspace=True, strict=True
                )
                record = Record(record.line, "".join(whole))
        except (csv.Error, ValueError):
            again.extendleft(each for each in reversed(taken[1:]) if each.line)
            # Most programs that write tabs quote nothing, so there the quote is part of the text.
            yield record, record.text.rstrip("\r\n").split("\t") if delimiter == "\t" else None
        else:
            yield record, cells
