"""Tells a run folder from any other, so that a wrong path is never read as a clean run."""

from __future__ import annotations

from pathlib import Path

from .journal import require_folder
from .record import UsageError

# `trainguard run` makes its run folder under this name, in the recipe's own.
DEFAULT_NAME = "trainguard"
# Hugging Face's `Trainer` uploads no folder whose name begins so.
UNSHARED_NAME = "_trainguard"


def is_run_folder(path: Path) -> bool:
    kinds = ("incidents", "summary", "scores", "heartbeat", "inflight", "batches")
    return any(any(path.glob(f"{kind}-rank[0-9]*.*")) for kind in kinds)


def find_run_folder(path: Path) -> Path | None:
    """The folder itself, or the one that `trainguard run` has made in it."""
    places = require_folder(path), path / DEFAULT_NAME, path / UNSHARED_NAME
    return next(filter(is_run_folder, places), None)


def require_run_folder(path: Path, otherwise: str = "") -> Path:
    found = find_run_folder(path)
    if found is None:
        raise UsageError(
            f"{path} is no run folder: it holds no file of trainguard's, and no {DEFAULT_NAME} "
            f"folder that does. Give the run_dir that the Guard was given{otherwise}."
        )
    return found
