"""Tells the format of each manifest from what it holds."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....incidents.record import UsageError
from ....incidents.text import some
from ..checked import parse_json
from ..manifest import TextFile
from ..records import is_cut, other_kind
from . import kaldi, shar
from .base import Manifest
from .columns import Chosen, roles_among
from .cuts import Cuts
from .json_lines import JsonLines
from .tables import Table

_METADATA = ("metadata.csv", "metadata.jsonl")
_SUFFIXES = (".tsv", ".csv", ".json", ".jsonl", ".gz", ".list", ".txt")


def open_manifests(paths: Sequence[Path], chosen: Chosen) -> list[Manifest]:
    # A shell may name each of a folder's thousands of shards.
    shards_in = functools.cache(shar.shards_in)
    try:
        manifests = [each for path in paths for each in _open(path, chosen, shards_in)]
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if chosen and not any(isinstance(each, (JsonLines, Table)) for each in manifests):
        raise UsageError(f"{paths[0]} is {manifests[0].kind}, which has no --columns to choose.")
    return manifests


def require_output(out: Path, manifests: Sequence[Manifest], tokens: str | None) -> None:
    """Says before the scan, and not after it, why the clean copy could not be written."""
    first = manifests[0]
    inputs = [*(each.path for each in manifests), Path(tokens or first.path)]
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise UsageError(f"--write-clean {out} is one of the inputs. Give another name.")
    for each in manifests:
        if not each.path.is_file():
            raise UsageError(f"--write-clean reads {each.path} twice, so it must be a file.")
        if (type(each), each.kind) != (type(first), first.kind):
            raise UsageError(
                f"--write-clean cannot join {first.path}, {first.kind}, and {each.path}, "
                f"{each.kind}. Scan each alone."
            )
    first.require_output(out, manifests)
    if out.is_dir() and not isinstance(first, (kaldi.KaldiFolder, shar.Shard)):
        raise UsageError(f"--write-clean {out} is a folder. For {first.kind}, name a file.")


def _open(
    path: Path, chosen: Chosen, shards_in: Callable[[Path], shar.Shards]
) -> Iterator[Manifest]:
    if path.is_dir():
        yield from _in_folder(path, chosen)
    elif (
        path.name in (*kaldi.LISTS, "text", "utt2spk") and path.exists() and _is_kaldi(path.parent)
    ):
        yield kaldi.KaldiFolder(path.parent)
    elif path.name.startswith("cuts.") and (fields := shards_in(path.parent).get(path.name)):
        yield shar.Shard(TextFile(path), fields)
    else:
        yield _of_file(TextFile(path), chosen)


def _is_kaldi(folder: Path) -> bool:
    return any((folder / name).is_file() for name in kaldi.LISTS)


def _in_folder(folder: Path, chosen: Chosen) -> list[Manifest]:
    if _is_kaldi(folder):
        return [kaldi.KaldiFolder(folder)]
    if shards := shar.shards_in(folder):
        shar.require_every_field(folder, shards)
        return [shar.Shard(TextFile(folder / name), fields) for name, fields in shards.items()]
    # Hugging Face has one list for the whole folder, or one in that of each split.
    for depth in ("", "*/", "*/*/"):
        if lists := sorted(path for name in _METADATA for path in folder.glob(depth + name)):
            return [_of_file(TextFile(path), chosen) for path in lists]
    others = sorted(path.name for path in folder.iterdir() if path.suffix in _SUFFIXES)
    raise UsageError(
        f"{folder} is not a Kaldi data folder, a Shar folder, or a folder with a metadata.csv or "
        f"metadata.jsonl. Name the manifest itself{f', such as {some(others, 10)}' * bool(others)}."
    )


def _of_file(file: TextFile, chosen: Chosen) -> Manifest:
    texts = [record.text for record in file.head() if record.text.strip()]
    objects: list[dict[str, Any]] = []
    for text in texts:
        with suppress(ValueError):
            if text.lstrip().startswith("{"):
                objects.append(parse_json(text.encode(errors="replace").decode()))
        if objects and (is_cut(objects[-1]) or "supervisions" in objects[-1]):
            return Cuts(file)
    # A line of NeMo's may have a recording_id too, so audio of its own comes first.
    has_audio = "audio" in roles_among([*{key for each in objects for key in each}], chosen)
    if any(map(other_kind, objects)) and not has_audio:
        return Cuts(file)
    if objects:
        return JsonLines(file, objects, chosen)
    if not texts or file.is_array:
        raise UsageError(f"{file.path} holds no utterances.")
    if texts[0].lstrip().startswith("{"):
        if re.match(r'\s*\{\s*"[^"]*"\s*:\s*\{', "".join(texts[:3])):
            raise UsageError(
                f"{file.path} is one JSON object with an entry for each id, as some of "
                "SpeechBrain's manifests are. Write each entry on a line of its own, with its id."
            )
        try:
            parse_json(texts[0])
        except ValueError as error:
            raise UsageError(
                f"{file.path} does not have one JSON object on each line. Of its first, {error}."
            ) from None
    return Table(file, chosen)
