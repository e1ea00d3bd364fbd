"""The JSON lines of NeMo, WeNet, FunASR and Hugging Face."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..checked import Checked, parse_json
from ..entries import Entry
from ..manifest import Advance, Record, TextFile, require_utf8, write_json
from .base import Parts, good
from .columns import Chosen, assign, plain
from .dialects import dialect_of
from .rows import Rows


class JsonLines(Rows):
    def __init__(self, file: TextFile, first: Sequence[dict[str, Any]], chosen: Chosen) -> None:
        """`first` are the objects of its first lines."""
        keys = list(dict.fromkeys(key for each in first for key in each))
        dialect = dialect_of(set(map(plain, keys)))
        places = assign(file.path, keys, dialect, chosen, in_order=False)
        names = {role: keys[place] for role, place in places.items()}
        super().__init__(file, dialect, names, keys)
        self.layout = names.get("audio"), names.get("text")
        # A later line may have a key that the first lines lack, such as NeMo's offset.
        own = [
            (key, role)
            for role, each in dialect.names.items()
            for key in each
            if role not in chosen and not (role == "text_file" and "text" in chosen)
        ]
        # The preferred key of a role comes last, and so overwrites the others.
        pairs = dict.fromkeys([*((key, role) for role, key in names.items()), *own])
        self._keys = list(pairs)[::-1]

    def records(self, advance: Advance | None = None, with_data: bool = False) -> Iterator[Record]:
        for record in self._file.records(advance):
            require_utf8(self.path, record)
            yield Record(record.line, record.text, self._parse(record.text))

    def _parse(self, text: str) -> Entry | Checked:
        try:
            raw = parse_json(text)
        except ValueError as error:
            return self.no_entry(str(error))
        if not isinstance(raw, dict):
            return self.no_entry("it is JSON, but not an object")
        return self.entry({role: raw[key] for key, role in self._keys if key in raw})

    def _write(self, out: Path, parts: Parts) -> None:
        if any(rows._file.is_array for rows, _ in parts):
            write_json(out, good(parts), as_array=self._file.is_array)
        else:
            super()._write(out, parts)
