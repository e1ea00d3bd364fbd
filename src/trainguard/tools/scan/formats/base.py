"""What the scan asks of a format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ....incidents.record import UsageError
from ..manifest import Advance, Record
from ..options import Options

# Each record of a manifest again, and whether it is good.
Verdicts = Iterator[tuple[Record, bool]]
# Manifests of one format, each with its verdicts.
Parts = Sequence[tuple[Any, Verdicts]]


class Manifest(ABC):
    # The file whose lines the findings count.
    path: Path
    # What it is, as in "a Kaldi data folder".
    kind: str
    holds_cuts = False
    # Its own toolkit rejects a repeated id. The others train on both utterances.
    needs_unique_ids = True
    # As in `Dialect`.
    keeps_channels = False
    # Its rows may be different parts of one file, and are named after that file.
    may_repeat = False
    # Ids are compared among the manifests that agree in this.
    namespace = ""
    # Why every line may seem to have no transcript.
    text_elsewhere = "the text is in another column, which --columns text=NAME can name"

    @abstractmethod
    def records(self, advance: Advance | None = None, with_data: bool = False) -> Iterator[Record]:
        """The same records on each call. `with_data` says that their data will be read."""

    @abstractmethod
    def describe(self, options: Options) -> str | None:
        """Tells the user how it was read."""

    @abstractmethod
    def require_output(self, out: Path, manifests: Sequence[Any]) -> None:
        """Raises unless `write` can put these manifests, all of this kind, in `out`."""

    @abstractmethod
    def write(self, out: Path, parts: Parts) -> str | None:
        """Writes the good records, whole or not at all. Gives advice on the copy, if any."""


def good(parts: Parts) -> Iterator[Record]:
    return (record for _, verdicts in parts for record, is_good in verdicts if is_good)


def require_new_folder(out: Path, manifests: Sequence[Manifest]) -> None:
    kind, folders = manifests[0].kind, {each.path.parent.resolve() for each in manifests}
    if len(folders) > 1:
        raise UsageError(f"--write-clean copies {kind}, and cannot join several. Scan each alone.")
    if out.resolve().is_relative_to(folders.pop()):
        raise UsageError(f"--write-clean {out} is in the folder of the input. Give another name.")
    if out.suffix in (".jsonl", ".json", ".gz") or (
        out.exists() and (not out.is_dir() or any(out.iterdir()))
    ):
        raise UsageError(f"--write-clean {out}: for {kind}, name a new or an empty folder.")
