"""lhotse's cut manifests, as JSON lines or as one JSON list."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from ....incidents.record import UsageError
from ..manifest import Advance, Record, TextFile, write_json
from ..options import Options
from .base import Manifest, Parts, good


class Cuts(Manifest):
    kind = "a lhotse cut manifest"
    holds_cuts = True
    text_elsewhere = 'the text is under "custom" and not under "text"'

    def __init__(self, file: TextFile) -> None:
        self._file, self.path = file, file.path

    def records(self, advance: Advance | None = None, with_data: bool = False) -> Iterator[Record]:
        return self._file.records(advance)

    def describe(self, options: Options) -> str | None:
        return None

    def require_output(self, out: Path, manifests: Sequence[Manifest]) -> None:
        if not out.name.removesuffix(".gz").endswith((".jsonl", ".json")):
            raise UsageError(
                f"--write-clean {out}: end the name in .jsonl or .json, with or without .gz."
            )

    def write(self, out: Path, parts: Parts) -> None:
        # lhotse goes by the name.
        write_json(out, good(parts), as_array=out.name.removesuffix(".gz").endswith(".json"))
        # lhotse 2 would read the new file at the offsets that it has noted for an earlier one.
        for index in (".idx", ".gzidx"):
            out.with_name(out.name + index).unlink(missing_ok=True)
