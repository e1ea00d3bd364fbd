"""`Limits`, and the checks on `Guard`'s arguments and on the environment variables."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from .batch.layout import Layout
from .compat.versions import KeywordOnly
from .incidents.codes import CODES
from .incidents.record import Incident, UsageError

MODES = ("repair", "skip", "log", "strict", "off")
_VARIABLES = ("TRAINGUARD_STRICT", "TRAINGUARD_MODE", "TRAINGUARD_DIR")
_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")


@dataclass(frozen=True)
class Limits(KeywordOnly):
    """Every threshold. docs/reference.md explains each."""

    min_frames: int | None = None
    max_frames: int | None = None
    max_tokens: int | None = None
    max_abs: float = 1e15
    max_overshoot: int = 2

    max_lost_batches: int = 25
    max_lost_share: float = 0.2
    budget_window: int = 5000
    budget_warmup: int = 1000

    stall_seconds: float = 300.0

    max_incidents: int = 1000
    log_burst: int = 5
    log_seconds: float = 60.0
    locate_burst: int = 3
    locate_every: int = 100
    max_dumps: int = 20
    max_dumps_per_code: int = 5
    max_dump_bytes: int = 2**30
    max_score_bytes: int = 2**30
    max_suspect_share: float = 0.25

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value is None and spec.default is None:
                continue
            least = int(spec.name in ("max_lost_batches", "budget_window", "locate_every"))
            whole = spec.type != "float"
            if not isinstance(value, int if whole else (int, float)) or not value >= least:
                kind = "a whole number" if whole else "a number"
                raise UsageError(f"Limits({spec.name}={value!r}): give {kind}, {least} or more.")
        if not self.stall_seconds:
            raise UsageError(
                'Limits(stall_seconds=0): give more, or pass overrides={"stall": "ignore"}.'
            )
        for name in ("max_lost_share", "max_suspect_share"):
            if getattr(self, name) > 1:
                raise UsageError(f"Limits({name}={getattr(self, name)}): give 0 to 1.")
        if self.max_frames is not None and self.max_frames < (self.min_frames or 0):
            raise UsageError("Limits: max_frames is below min_frames, so nothing could pass.")


@dataclass(frozen=True)
class Settings:
    mode: str = "repair"
    run_dir: Path | None = None
    overrides: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    layout: Layout | None = None
    sync: bool = True
    locate: bool = True
    on_incident: Callable[[Incident], object] | None = None


def resolve(arguments: Mapping[str, Any]) -> Settings:
    """Settings from `Guard`'s arguments and the environment, which wins."""
    for name in arguments:
        choose(name, [spec.name for spec in fields(Settings)], "Guard argument")
    environment = _read_environment()
    mode = choose(arguments["mode"], MODES, "mode")
    if "TRAINGUARD_MODE" in environment:
        mode = choose(environment["TRAINGUARD_MODE"], MODES, "TRAINGUARD_MODE")
    if choose(environment.get("TRAINGUARD_STRICT", "0"), _YES + _NO, "TRAINGUARD_STRICT") in _YES:
        mode = "strict"
    for name, kind in (("overrides", Mapping), ("limits", Limits)):
        if not isinstance(arguments[name], (kind, type(None))):
            raise UsageError(f"{name} must be a {kind.__name__}, not {arguments[name]!r}.")
    if not isinstance(arguments["layout"], (Layout, type(None))):
        raise UsageError(f"layout must be a trainguard.Layout, not {arguments['layout']!r}.")
    if arguments["on_incident"] is not None and not callable(arguments["on_incident"]):
        raise UsageError("on_incident must be a function that takes an Incident.")
    overrides = {
        choose(code, CODES, "incident code"): choose(value, (*MODES, "ignore"), f"mode for {code}")
        for code, value in (arguments["overrides"] or {}).items()
    }
    run_dir = environment.get("TRAINGUARD_DIR") or arguments["run_dir"]
    return Settings(
        mode=mode,
        run_dir=Path(run_dir).expanduser().absolute() if run_dir else None,
        overrides=overrides,
        limits=arguments["limits"] or Limits(),
        layout=arguments["layout"],
        sync=bool(arguments["sync"]),
        locate=bool(arguments["locate"]),
        on_incident=arguments["on_incident"],
    )


def choose(value: object, valid: Iterable[str], what: str) -> str:
    choice = str(value).strip().lower()
    if choice not in valid:
        raise UsageError(f"Unknown {what}: {value!r}. Use one of: {', '.join(valid)}.")
    return choice


def _read_environment() -> dict[str, str]:
    found = {
        name.upper(): value.strip()
        for name, value in os.environ.items()
        if name.upper().startswith("TRAINGUARD_") and value.strip()
    }
    for name in found:
        if name not in _VARIABLES:
            raise UsageError(
                f"Unknown environment variable {name}. Use one of: {', '.join(_VARIABLES)}."
            )
    return found
