"""`trainguard quarantine`: lists the ids of a run folder's quarantine, and releases them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..incidents import ledger
from ..incidents.locating import require_run_folder
from ..incidents.quarantine import Quarantine
from ..incidents.record import UsageError
from ..incidents.text import count, some
from .terminal import say, show_table

_warn = partial(say, style="yellow")


def show(run_dir: Path) -> None:
    folder = require_run_folder(run_dir)
    quarantine = Quarantine.of(folder, _warn)
    rows: dict[tuple[str, str], tuple[float, str]] = {}
    for name in sorted(quarantine.ids()):
        for fault in quarantine.faults(name):
            seen = max(quarantine.last_seen(each, fault) for each in fault.ids)
            key = fault.ids[0], fault.evidence.code
            rows[key] = max(rows.get(key, (0.0, "")), (seen, fault.evidence.file or ""))
    if not rows:
        say(f"{folder}: the quarantine is empty.")
        return
    table = [
        (name, code, time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seen)), file)
        for (name, code), (seen, file) in sorted(rows.items())
    ]
    title = f"{folder}: {count(len({name for name, _ in rows}), 'utterance')} in quarantine."
    show_table(title, ("id", "cause", "last seen", "file"), table)


def release(run_dir: Path, names: Sequence[str] | None) -> None:
    """`None` releases all. Nothing is released if any id is not in the quarantine."""
    folder = require_run_folder(run_dir)
    quarantine = Quarantine.of(folder, _warn)
    held = quarantine.ids()
    names = sorted(held) if names is None else names
    unknown = [name for name in names if name not in held]
    if unknown:
        raise UsageError(
            f"Released nothing, since the quarantine does not hold {some(map(repr, unknown))}. "
            "Run this without --release for its ids, and quote one that has a space."
        )
    firsts = {fault.ids[0] for name in names for fault in quarantine.faults(name)}
    try:
        ledger.append(folder, None, "released", list(quarantine.all_ids_of(names)), None)
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from error
    say(f"Released {count(len(firsts), 'utterance')}. The next run no longer excludes that.")
