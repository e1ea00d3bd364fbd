"""lhotse's Shar: shards of cuts, each with files beside it that hold their data in step."""

from __future__ import annotations

import itertools
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lhotse.shar import TarIterator

from ....incidents.record import UsageError
from ....incidents.text import describe_error
from ..checked import parse_json
from ..manifest import (
    Advance,
    Record,
    TextFile,
    damaged,
    folder_written_atomically,
    read,
    write_lines,
)
from .base import Manifest, Parts, require_new_folder
from .cuts import Cuts

_FILE = re.compile(r"([^.]+)((?:\.\d+)?)\.(?:tar|jsonl)(?:\.gz)?")
_DATA = ("recording", "features")
# A tar file has two members for each cut: the data, and its description.
_MEMBERS = 2
# For the name of each shard of cuts, the files that go with it, by the field that each fills.
Shards = dict[str, dict[str, Path]]


def shards_in(folder: Path) -> Shards:
    numbered: dict[str, dict[str, Path]] = {}
    for path in sorted(folder.glob("*.*")):
        if match := _FILE.fullmatch(path.name):
            numbered.setdefault(match[2], {})[match[1]] = path
    return {
        fields.pop("cuts").name: fields
        for number, fields in numbered.items()
        # With no number in its name, a shard is told from any other manifest by its tar files.
        if "cuts" in fields and (number or any(_is_tar(fields[f]) for f in _DATA if f in fields))
    }


def require_every_field(folder: Path, shards: Shards) -> None:
    every = {field for fields in shards.values() for field in fields}
    for name, fields in shards.items():
        if missing := sorted(every - fields.keys()):
            raise UsageError(
                f"{folder / name} has no {missing[0]} file beside it, as other shards have, so "
                "lhotse cannot read this folder. Restore that file, or remove the shard."
            )


def _is_tar(path: Path) -> bool:
    return ".tar" in path.suffixes


class Shard(Cuts):
    kind = "a Shar folder"

    def __init__(self, file: TextFile, fields: Mapping[str, Path]) -> None:
        super().__init__(file)
        self._fields = fields

    def records(self, advance: Advance | None = None, with_data: bool = False) -> Iterator[Record]:
        records = super().records(advance)
        for field in _DATA:
            if with_data and field in self._fields and _is_tar(self._fields[field]):
                records = self._with_data(records, field, self._fields[field])
        return records

    def _with_data(self, records: Iterator[Record], field: str, tar: Path) -> Iterator[Record]:
        items = _items(tar)
        for record in records:
            stored, member = next(items, (None, None))
            if member is None:
                raise damaged(tar, f"it ends before line {record.line} of {self.path}")
            name = _id_of(record)
            if stored is not None and name not in (None, _cut_id(member)):
                raise UsageError(
                    f"{tar} is out of step with {self.path}: line {record.line} is cut {name}, and "
                    f"the data there is {member}. Write the shard again with CutSet.to_shar."
                )
            if stored is not None:
                record = record._replace(parsed={**(record.parsed or {}), field: stored})
            yield record

    def require_output(self, out: Path, manifests: Sequence[Manifest]) -> None:
        require_new_folder(out, manifests)

    def write(self, out: Path, parts: Parts) -> None:
        with folder_written_atomically(out) as folder:
            for shard, verdicts in parts:
                keep = [is_good for _, is_good in verdicts]
                for path in (shard.path, *shard._fields.values()) if any(keep) else ():
                    copy = _copy_tar if _is_tar(path) else _copy_lines
                    copy(path, folder / path.name, keep)


def _id_of(record: Record) -> Any:
    try:
        return parse_json(record.text).get("id")
    except (ValueError, AttributeError):
        return None


def _cut_id(member: Path) -> str:
    return str(member.parent / member.stem)


def stored_for(name: str, tar: Path) -> Any:
    """What a tar file holds for the cut of this name."""
    named = (stored for stored, member in _items(tar) if _cut_id(member) == name)
    return next(named, None)


def _items(tar: Path) -> Iterator[tuple[Any, Any]]:
    try:
        # lhotse would take a relative name that starts with "pipe:" for a command.
        yield from TarIterator(tar.absolute())
    except Exception as error:
        raise damaged(tar, describe_error(error)) from error


def _kept(path: Path, items: Any, keep: Sequence[bool]) -> Iterator[Any]:
    """Leaving out by position is right only if the file has exactly the items of the cuts."""
    for item, is_kept in itertools.zip_longest(items, keep):
        if item is None or is_kept is None:
            raise damaged(path, "it does not have one entry for each cut of its shard")
        if is_kept:
            yield item


def _copy_lines(path: Path, out: Path, keep: Sequence[bool]) -> None:
    write_lines(out, (record.text for record in _kept(path, read(path), keep)))


def _copy_tar(path: Path, out: Path, keep: Sequence[bool]) -> None:
    mode: Any = "w:gz" if out.suffix == ".gz" else "w"
    try:
        with tarfile.open(path, "r|*") as source, tarfile.open(out, mode) as copy:
            for member in _kept(path, source, [each for each in keep for _ in range(_MEMBERS)]):
                copy.addfile(member, source.extractfile(member))
    except (tarfile.TarError, EOFError) as error:
        raise damaged(path, error) from error
