"""The totals of a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    """`counts[code][action]` incidents, and utterances `seen` and `lost`. Prints as a table."""

    steps: int
    seen: int
    lost: int
    counts: Mapping[str, Mapping[str, int]]

    def metrics(self) -> dict[str, float]:
        incidents = {code: sum(actions.values()) for code, actions in sorted(self.counts.items())}
        numbers = {
            "steps": self.steps,
            "seen": self.seen,
            "lost": self.lost,
            "lost_share": self.lost / max(self.seen, 1),
            "incidents": sum(incidents.values()),
            **{f"incidents/{code}": number for code, number in incidents.items()},
        }
        return {f"trainguard/{name}": float(number) for name, number in numbers.items()}

    def __str__(self) -> str:
        totals = f"{self.steps} steps, {self.seen} utterances seen, {self.lost} lost"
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
