"""Notices when so much training data is lost that the run itself must be broken."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any

from ..settings import Limits
from .record import Finding
from .ticket import Account

# HostQueue can arrive out of order, by at most this many steps.
_LATENESS = 512


class Budget:
    def __init__(self) -> None:
        self._window: deque[Account] = deque()
        self._seen = 0
        self._lost = 0
        self._seen_ever = 0
        self._lost_whole: dict[int, Account] = {}
        self._streak: list[Account] = []

    def open(self, account: Account, limits: Limits) -> None:
        self._window.append(account)
        self.adjust(account, account.seen, account.lost, limits)
        while self._seen - self._window[0].seen >= limits.budget_window:
            oldest = self._window.popleft()
            self._seen -= oldest.seen
            self._lost -= oldest.lost

    def cancel(self, account: Account) -> None:
        """The newest batch turned out not to be training."""
        if self._window and self._window[-1] is account:
            self._window.pop()
            self._seen -= account.seen
            self._seen_ever -= account.seen
            self._lost -= account.lost
            self._lost_whole.pop(account.step, None)

    def adjust(self, account: Account, seen: int, lost: int, limits: Limits) -> None:
        """`account` has just grown by so many utterances seen and lost."""
        self._seen_ever += seen
        if self._window and account.step >= self._window[0].step:
            self._seen += seen
            self._lost += lost
        if lost and account.lost >= account.seen:
            self._note_lost_whole(account, limits.max_lost_batches)

    def _note_lost_whole(self, account: Account, most: int) -> None:
        lost = self._lost_whole
        lost[account.step] = account
        first = last = account.step
        while first - 1 in lost and last - first + 1 < most:
            first -= 1
        while last + 1 in lost and last - first + 1 < most:
            last += 1
        if last - first + 1 >= most:
            self._streak = [lost[step] for step in range(first, last + 1)]
        if len(lost) > most + _LATENESS:
            del lost[next(iter(lost))]

    def overrun(self, limits: Limits) -> Finding | None:
        """If a budget is spent, say so once, and start counting afresh."""
        if self._streak:
            accounts = self._streak
            found = f"{len(accounts)} batches in a row were lost whole."
        elif (
            self._lost > limits.max_lost_share * self._seen
            and self._seen_ever >= limits.budget_warmup
        ):
            accounts = list(self._window)
            found = (
                f"{self._lost} of the last {self._seen} utterances were lost, "
                f"more than {limits.max_lost_share:.0%}."
            )
        else:
            return None
        causes: Counter[str] = Counter()
        for account in accounts:
            causes.update(account.causes)
        cause, number = causes.most_common(1)[0]
        self.load([], 0, limits)
        return Finding(
            "budget",
            f"{found} The commonest cause is {cause}, which lost {number} utterances.",
            "raised",
            details={"cause": cause, "causes": dict(causes)},
        )

    def state(self) -> dict[str, Any]:
        accounts = {**self._lost_whole, **{account.step: account for account in self._window}}
        return {
            "seen": self._seen_ever,
            "batches": [[step, a.seen, dict(a.causes)] for step, a in sorted(accounts.items())],
        }

    def load(self, batches: list[Any], seen_ever: int, limits: Limits) -> None:
        self._window.clear()
        self._lost_whole.clear()
        self._seen = self._lost = 0
        for step, seen, causes in batches:
            self.open(Account(step, True, seen, sum(causes.values()), dict(causes)), limits)
        self._streak = []
        self._seen_ever = seen_ever
