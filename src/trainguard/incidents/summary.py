"""The totals of a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .text import count


@dataclass(frozen=True)
class Summary:
    """`counts[code][action]` incidents, and utterances `seen` and `lost`. Prints as a table."""

    steps: int
    seen: int
    lost: int
    counts: Mapping[str, Mapping[str, int]]
    # The utterances that `exclude` has left out. They are neither seen nor lost.
    excluded: int = 0
    # Optimizer steps that the guard, GradScaler or the trainer has skipped.
    skipped_steps: int = 0
    # Optimizer steps that were taken. It is `None` while nothing shows that any was due.
    updates: int | None = None

    def metrics(self) -> dict[str, float]:
        incidents = {code: sum(actions.values()) for code, actions in sorted(self.counts.items())}
        numbers = {
            "steps": self.steps,
            "seen": self.seen,
            "lost": self.lost,
            "lost_share": self.lost / max(self.seen, 1),
            "excluded": self.excluded,
            "skipped_steps": self.skipped_steps,
            "incidents": sum(incidents.values()),
            **{f"incidents/{code}": number for code, number in incidents.items()},
        }
        return {f"trainguard/{name}": float(number) for name, number in numbers.items()}

    @property
    def totals(self) -> str:
        totals = f"{self.steps} steps, {self.seen} utterances seen"
        totals += f", {self.excluded} excluded" if self.excluded else ""
        totals += f", {self.lost} lost"
        if self.skipped_steps:
            totals += f", {count(self.skipped_steps, 'optimizer step')} skipped"
        if self.updates == 0:
            totals += ", no update made" if self.skipped_steps else ", no optimizer step seen"
        return totals

    def __str__(self) -> str:
        totals = self.totals
        if not self.counts:
            return f"{totals}, no incidents"
        rows = [("code", "action", "incidents")] + [
            (code, action, str(number))
            for code, actions in sorted(self.counts.items())
            for action, number in sorted(actions.items())
        ]
        width = max(len(code) for code, _, _ in rows)
        lines = [f"{code:<{width}}  {action:<8}  {number:>9}" for code, action, number in rows]
        return "\n".join([*lines, totals])
