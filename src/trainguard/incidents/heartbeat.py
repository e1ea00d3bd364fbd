"""`heartbeat-rank{N}.json`: where one rank is, written again every few seconds."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..progress import PHASES
from .files import written_atomically
from .journal import read_entries
from .text import some

VERSION = 1
_FIELDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("rank", "ranks", "step", "progress", "collectives"), int),
    **{
        "job": str,
        "phase": str,
        "time": (int, float),
        "names": list,
        "stack": list,
        "exited": bool,
    },
}
_DOING = {
    "outside": "outside the guarded code",
    "loading": "waiting for its loader",
    "loss": "in the loss function",
    "backward": "in the backward pass",
    "step": "in the optimizer's step",
}


@dataclass(frozen=True)
class Heartbeat:
    rank: int
    ranks: int
    # It is the same on all ranks of one job, and tells two jobs in one folder apart.
    job: str
    time: float
    step: int
    phase: str
    # One grows when the rank advances, and the other with each collective of all ranks.
    progress: int
    collectives: int
    names: list[str] = field(default_factory=list)
    # The innermost frame is last.
    stack: list[str] = field(default_factory=list)
    exited: bool = False

    def describe(self) -> str:
        """It follows "rank 1 is" in a sentence."""
        held = "awaiting" if self.phase == "loading" else "with"
        names = f", {held} {some(self.names, 10)}" if self.names else ""
        place = f", at {self.stack[-1]}" if self.stack else ""
        return f"{_DOING.get(self.phase, self.phase)} at step {self.step}{names}{place}"


def furthest_behind(ranks: list[Heartbeat]) -> Heartbeat:
    """A rank that waits for another has issued a collective that the other has not."""
    order = {phase: place for place, phase in enumerate(PHASES)}
    return min(ranks, key=lambda beat: (beat.collectives, beat.step, order.get(beat.phase, 0)))


def write(run_dir: Path, heartbeat: Heartbeat) -> None:
    # It is not synced to the disk, which a stalled disk would make this thread wait for too.
    with written_atomically(_path(run_dir, heartbeat.rank), synced=False) as file:
        file.write(json.dumps({"version": VERSION, **vars(heartbeat)}).encode())


def remove(run_dir: Path, rank: int) -> None:
    _path(run_dir, rank).unlink(missing_ok=True)


def _path(run_dir: Path, rank: int) -> Path:
    return run_dir / f"heartbeat-rank{rank}.json"


def read(run_dir: Path) -> Iterator[Heartbeat]:
    for entry in read_entries(run_dir.glob("heartbeat-rank*.json"), VERSION):
        if all(isinstance(entry.get(name), kind) for name, kind in _FIELDS.items()):
            yield Heartbeat(**{name: entry[name] for name in _FIELDS})
