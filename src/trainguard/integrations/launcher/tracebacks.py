"""Prints the script's errors without the frames that the guard has put around its code."""

from __future__ import annotations

import sys
from types import TracebackType


def hide_launcher() -> None:
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        earlier(kind, error.with_traceback(_of_script(frames)), error.__traceback__)

    sys.excepthook = hook


def _of_script(first: TracebackType | None) -> TracebackType | None:
    entries = []
    while first is not None:
        entries.append(first)
        first = first.tb_next
    main = vars(sys.modules["__main__"])
    start = next((at for at, e in enumerate(entries) if e.tb_frame.f_globals is main), len(entries))
    kept = None
    # The guard's innermost frames stay, since then the error is its own.
    is_innermost = True
    for entry in reversed(entries[start:]):
        is_guards = str(entry.tb_frame.f_globals.get("__name__")).startswith("trainguard.")
        is_innermost &= is_guards
        if is_innermost or not is_guards:
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept
