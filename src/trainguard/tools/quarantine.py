"""Keeps the cuts that were at fault in one run out of the next."""

from __future__ import annotations

import os
from pathlib import Path

from ..incidents import journal
from ..incidents.log import logger


def quarantined(run_dir: str | os.PathLike[str]) -> set[str]:
    """The ids whose own data was at fault, on any rank, as they stand in the manifest.

    Use it as `cuts.filter(lambda cut: cut.id not in bad)`. Bystanders in a skipped batch are not
    among them, nor is what the guard only logs, such as silence.
    """
    incidents = journal.read(Path(run_dir).expanduser(), lambda line: logger.warning("%s", line))
    return {name for incident in incidents for name in incident.details.get("quarantine", ())}
