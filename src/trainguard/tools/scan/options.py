"""The options of `trainguard scan` that decide a verdict."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...settings import Limits

FRAME_SHIFT = 0.01
# icefall's recipes use this.
PRUNE_RANGE = 5


@dataclass(frozen=True)
class Options:
    """`None` means that the user did not say, so the output tells what was assumed."""

    tokens: str | None = None
    loss: str | None = None
    prune_range: int | None = None
    subsampling: str | None = None
    frame_shift: float | None = None
    max_unknown: float = 0.3
    keep_empty: bool = False
    read_data: bool = False
    allow_commands: bool = False
    limits: Limits = field(default_factory=Limits)
