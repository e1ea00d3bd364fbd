"""What the guard remembers about one batch as it passes the checkpoints. It holds no tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from .record import Origin


@dataclass(eq=False)
class Account:
    """How much of one batch was lost, and to what."""

    step: int
    training: bool
    seen: int
    lost: int = 0
    causes: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False)
class Ticket:
    account: Account
    # Names the batch in the ids of rows that have none.
    position: str
    # One entry for each utterance that is left; all empty if the layout is unknown.
    origins: Sequence[Origin] = ()
    rows: Sequence[int] = ()
    starts: Sequence[int] = ()
    lengths: Sequence[int] = ()
    token_counts: Sequence[int] = ()
    from_loader: bool = False
    # Codes already reported, so that a second look at the batch does not repeat them.
    reported: set[str] = field(default_factory=set)
    # The loss functions whose result for this batch went through a backward pass.
    trained_by: set[int] = field(default_factory=set)
    # The real batch was lost, and this one only keeps the count of batches. It must not train.
    void: bool = False
    stepped: bool = False
    had_bad_loss: bool = False

    def again(self, account: Account) -> Ticket:
        """For the same batch at another step."""
        fresh = Ticket(account, self.position, from_loader=self.from_loader)
        fresh.origins, fresh.rows, fresh.starts = self.origins, self.rows, self.starts
        fresh.lengths, fresh.token_counts = self.lengths, self.token_counts
        return fresh

    @property
    def where(self) -> str:
        step = f"step {self.account.step}"
        return step if self.account.training else f"{step}, evaluation"
