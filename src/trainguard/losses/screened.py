"""What the stand-in for a loss hands over: on the device, and later on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..device import Values
from ..incidents.findings import Fault
from ..watch.training import Purpose

# A wrong word costs less where a decoder or a predictor can emit it without hearing it.
CTC_SLACK, DECODER_SLACK = 3.0, 1.25


class LossRows(NamedTuple):
    """What the host knows about the rows of one loss."""

    frames: Sequence[int]
    # It gives the tokens of each row. A k2 graph does not show them.
    tokens: Callable[[], Sequence[Sequence[int]]] | None = None
    faults: Sequence[Fault] = ()
    with_nan: Sequence[int] = ()
    # k2 sorts its rows. For each: the row of the model's output, and the frame where it starts.
    segments: Sequence[tuple[int, int]] | None = None
    # Each row's own loss. A lattice that the user scores shows none.
    losses: Sequence[float] = ()
    # How many tokens each row has, and how many the model knows, where the loss shows that.
    counts: Sequence[float] = ()
    vocabulary: int = 0
    # A row that is fewer nats above its peers is no suspect. It was tuned for each kind of loss.
    slack: float = CTC_SLACK


class BadRows(NamedTuple):
    code: str
    # One flag for each row, on the device.
    rows: Tensor
    # Their own data is at fault, and not the model's scores.
    own: bool = True


class Screened(NamedTuple):
    """What a stand-in has computed, before anything is left out."""

    losses: Tensor
    # The rows with a token outside the vocabulary, if any can have one.
    bad_tokens: Tensor | None
    infinite: Tensor
    # The codes that an infinite row can get, and how to tell them apart if that matters.
    codes: tuple[str, ...]
    causes: Callable[[], list[BadRows]]
    # What `explain` needs on the host. The first has one number for each row, NaN where it is.
    numbers: list[Tensor]
    explain: Callable[[Values], LossRows]
    # What the caller gets of the rows' losses: "none", "mean" or "sum".
    reduction: Callable[[], str]
    # The user's own `zero_infinity=True` leaves the infinite rows out.
    zero_infinity: bool = False
    # The library's own reduction, if the stand-in has to apply it.
    reduce: Callable[[Tensor], Tensor] | None = None
    # As in `LossRows`.
    segments: Sequence[tuple[int, int]] | None = None


class RowLosses(NamedTuple):
    """One loss that the call computed."""

    explain: Callable[[Values], LossRows]
    purpose: Purpose
    zero_infinity: bool
    numbers: Sequence[Tensor] = ()
    left_out: Tensor | None = None
    # The rows that cost the whole batch, in skip mode.
    skipping: Tensor | None = None
    # What the stand-in returned.
    result: Tensor | None = None
    # The scores that it was given, each with its batch axis.
    inputs: Sequence[tuple[Tensor, int]] = ()

    def without_tensors(self) -> RowLosses:
        """For a report that outlives the call, and must not keep its graph."""
        return RowLosses(self.explain, self.purpose, self.zero_infinity)
