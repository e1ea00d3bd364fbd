"""Saves bad batches, and opens them again without running code."""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..randomness import RandomState
from ..settings import Limits
from .encoding import decode, encode
from .files import write_new
from .journal import require_version
from .record import Incident, UsageError
from .text import describe_error

VERSION = 2
Result = TypeVar("Result")


@dataclass(frozen=True)
class Dump:
    batch: Any
    random_state: RandomState
    # For each utterance: id, row, start, length and text. Empty if the layout is unknown.
    utterances: list[dict[str, Any]] = field(default_factory=list)
    # Where the inputs are: path, batch_axis and time_axis.
    inputs: dict[str, Any] | None = None
    # Of each incident: code, step, ids, message and rows.
    incidents: list[dict[str, Any]] = field(default_factory=list)

    def codes_of(self, index: int) -> list[str]:
        """The faults of one utterance."""
        return [incident["code"] for incident in self.incidents if index in incident["rows"]]


class DumpFolder:
    """One rank's dumps. Those that are there when the first is needed count toward the caps."""

    def __init__(self, run_dir: Path, rank: int) -> None:
        self._folder, self._rank = run_dir / "dumps", rank
        self._full = False

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {p.name: p.stat().st_size for p in self._folder.glob(f"rank{self._rank}-*.pt")}

    def has_room(self, code: str, limits: Limits) -> bool:
        if self._full or len(self._sizes) >= limits.max_dumps:
            return False
        return sum(name.endswith(f"-{code}.pt") for name in self._sizes) < limits.max_dumps_per_code

    def save(self, dump: Dump, incidents: Sequence[Incident], limits: Limits) -> str | None:
        """Returns the file's path within the run folder, or `None` if it would not fit."""
        described = [
            {"code": i.code, "step": i.step, "ids": list(i.ids), "message": i.message}
            | {"rows": i.details.get("rows", [])}
            for i in incidents
        ]
        fields = vars(replace(dump, incidents=described))
        store: list[torch.Tensor] = []
        parts = {name: encode(part, store, name == "batch") for name, part in fields.items()}
        content = io.BytesIO()
        # torch 1.13's safe loader refuses even floats, so all but the tensors is one string.
        torch.save({"version": VERSION, "json": json.dumps(parts), "tensors": store}, content)
        if sum(self._sizes.values()) + content.tell() > limits.max_dump_bytes:
            self._full = True
            return None
        number, first = len(self._sizes), incidents[0]
        while True:
            # Another job on the same folder may have taken a name.
            number += 1
            name = f"rank{self._rank}-{number:03}-step{first.step}-{first.code}.pt"
            if write_new(self._folder / name, content.getbuffer()):
                self._sizes[name] = content.tell()
                return f"dumps/{name}"


def load(path: str | os.PathLike[str], live: bool = False) -> Dump:
    try:
        # Even torch's safe loader can run code, from a TorchScript archive or its oldest format.
        with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
            is_scripted = any(name.lower().endswith("constants.pkl") for name in archive.namelist())
            if is_scripted or file.read(4) != b"PK\x03\x04":
                raise ValueError
        stored = torch.load(path, map_location="cpu", weights_only=True)
        require_version(stored["version"], VERSION, path)
        parts = json.loads(stored["json"])
        parts = _from_version_1(parts) if stored["version"] == 1 else parts
        fields = {name: decode(part, stored["tensors"], live) for name, part in parts.items()}
        return Dump(**{**fields, "random_state": RandomState(*fields["random_state"])})
    except UsageError:
        raise
    except Exception as error:
        # torch's own message advises turning the safe loader off.
        cause = describe_error(error) if isinstance(error, OSError) else type(error).__name__
        raise UsageError(
            f"Cannot read {path} as a trainguard dump ({cause}). "
            "Give a file from the dumps folder of a run."
        ) from error


def _from_version_1(parts: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew only the current CUDA device: by its index, and with its one random state."""

    def without_index(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if value[:1] == ["tensor"] and len(value) == 3 and isinstance(value[1], int):
            return [*value[:2], value[2].partition(":")[0]]
        return list(map(without_index, value))

    kind, (*on_host, cuda), names = parts["random_state"]
    devices = ["mapping", [] if cuda is None else [["cuda", cuda]], "dict"]
    random_state = [kind, [*on_host, devices], names]
    return {**parts, "batch": without_index(parts["batch"]), "random_state": random_state}


def replay(path: str | os.PathLike[str], fn: Callable[[Any], Result]) -> Result:
    """Call `fn(batch)` on a dumped batch, with the random state it met in training."""
    dump = load(path, live=True)
    with dump.random_state.borrowed():
        return fn(dump.batch)
