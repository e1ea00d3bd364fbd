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
    stepped: bool = False
    had_bad_loss: bool = False

    @property
    def where(self) -> str:
        step = f"step {self.account.step}"
        return step if self.account.training else f"{step}, evaluation"
