"""Notices when so much training data is lost that the run itself must be broken."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..settings import Limits
from .findings import Finding

# With sync=False or a prefetcher, a batch is found to be lost up to this many batches late.
_LATENESS = 512
# Under heavy accumulation `budget_window` holds only a step or two, so it is widened to this many.
_FEWEST_STEPS = 10


@dataclass
class _Entry:
    seen: int
    lost: int = 0
    causes: dict[str, int] = field(default_factory=dict)


class Budget:
    """Its entries are training batches, by step number."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._seen_ever = 0
        # The utterances of the last optimizer step, if it summed several batches.
        self.step_size = 0
        # Only a new loss can spend the budget, so a clean batch does no counting.
        self.is_unchecked = False

    def add(self, step: int, seen: int, limits: Limits) -> None:
        """Count a batch, or more utterances of one."""
        self._entries.setdefault(step, _Entry(0)).seen += seen
        self._seen_ever += seen
        if len(self._entries) > limits.budget_window + limits.max_lost_batches + _LATENESS:
            del self._entries[next(iter(self._entries))]

    def restart(self) -> None:
        self._entries, self._seen_ever, self.is_unchecked = {}, 0, False

    def remove(self, step: int) -> None:
        """Forget a batch that turned out to be evaluation."""
        self._seen_ever -= self._entries.pop(step, _Entry(0)).seen

    def lose(self, step: int, code: str, number: int) -> None:
        entry = self._entries.get(step)
        if entry is not None:
            entry.lost += number
            entry.causes[code] = entry.causes.get(code, 0) + number
            self.is_unchecked = True

    def count_as_one(self, steps: Sequence[int]) -> None:
        """Move what one skipped optimizer step lost to the last of its batches."""
        *earlier, last = [step for step in sorted(set(steps)) if step in self._entries] or [0]
        for step in earlier:
            entry, self._entries[step] = self._entries[step], _Entry(0)
            self._entries[last].seen += entry.seen
            for code, number in entry.causes.items():
                self.lose(last, code, number)

    def overrun(self, limits: Limits) -> Finding | None:
        """If the budget is spent, say so once, and start counting afresh."""
        if not self.is_unchecked:
            return None
        self.is_unchecked = False
        entries = self._streak(limits.max_lost_batches)
        found = f"{len(entries)} batches in a row were lost whole."
        if not entries:
            # The only batch so far may have turned out to be evaluation.
            entries = list(self._window(limits).values()) or [_Entry(0)]
            seen, lost = sum(each.seen for each in entries), sum(each.lost for each in entries)
            # The share must also be exceeded without the worst step, so that one cannot end a run.
            worst, share = max(entries, key=lambda each: each.lost), limits.max_lost_share
            exceeded = lost > share * seen and lost - worst.lost > share * (seen - worst.seen)
            if not exceeded or self._seen_ever < limits.budget_warmup:
                return None
            found = f"{lost} of the last {seen} utterances were lost, more than {share:.0%}."
        causes: Counter[str] = Counter()
        for entry in entries:
            causes.update(entry.causes)
        cause, number = causes.most_common(1)[0]
        self.restart()
        return Finding(
            "budget",
            f"{found} The commonest cause is {cause}, which lost {number} utterances.",
            "raised",
            details={"cause": cause, "causes": dict(causes)},
        )

    def _newest_first(self) -> Iterator[tuple[int, _Entry]]:
        # A prefetcher on its own thread may add an entry at any time, so this reads a copy.
        return reversed(self._entries.copy().items())

    def _streak(self, most: int) -> list[_Entry]:
        """`most` consecutive batches that were lost whole, if there are so many."""
        streak: list[_Entry] = []
        for age, (step, entry) in enumerate(self._newest_first()):
            if entry.lost < entry.seen or step + 1 not in self._entries:
                if age > _LATENESS:
                    break
                streak.clear()
            # An empty entry was moved to a later one by `count_as_one`.
            if entry.lost >= entry.seen > 0:
                streak.append(entry)
                if len(streak) >= most:
                    return streak
        return []

    def _window(self, limits: Limits) -> dict[int, _Entry]:
        room = max(limits.budget_window, _FEWEST_STEPS * self.step_size)
        window = {}
        for step, entry in self._newest_first():
            if room <= 0:
                break
            window[step] = entry
            room -= entry.seen
        return window

    def state(self, limits: Limits) -> dict[str, Any]:
        recent = islice(self._newest_first(), limits.max_lost_batches + _LATENESS)
        kept = {step: entry for step, entry in recent if entry.lost >= entry.seen}
        entries = sorted({**kept, **self._window(limits)}.items())
        return {
            "seen": self._seen_ever,
            "batches": [[step, entry.seen, dict(entry.causes)] for step, entry in entries],
        }

    @classmethod
    def from_state(cls, state: Any) -> Budget:
        budget = cls()
        for step, seen, causes in state["batches"]:
            budget._entries[step] = _Entry(seen, sum(causes.values()), dict(causes))
        budget._seen_ever = state["seen"]
        return budget
