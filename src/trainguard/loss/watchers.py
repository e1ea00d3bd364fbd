"""What a monitor may learn of each training call, and how it has rows left out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ..incidents.findings import Finding, Utterance
from ..tracker import BatchInfo, CallBatch
from .naming import LossRows, RowNames

# It gets the `id` of the loss function, the batch, and the sum of the losses that were returned.
LossListener = Callable[[int, BatchInfo, float], list[Finding]]


class RowLoss(NamedTuple):
    # It is `None` without proof of which utterance the row is.
    utterance: Utterance | None
    frames: int
    # In nats. Over several losses, or several copies of the row, it is their mean.
    loss: float


class RowWatcher(Protocol):
    @property
    def wants_rows(self) -> bool: ...

    def choose_left_out(self, utterances: Sequence[Utterance]) -> list[Utterance]: ...

    def left_out_finding(self, utterances: Sequence[Utterance]) -> Finding: ...

    def note_rows(
        self, function: int, info: BatchInfo, rows: Sequence[RowLoss]
    ) -> list[Finding]: ...


class Watchers:
    def __init__(self) -> None:
        self.of_rows: RowWatcher | None = None
        self.of_losses: list[LossListener] = []

    @property
    def rows(self) -> RowWatcher | None:
        return self.of_rows if self.of_rows is not None and self.of_rows.wants_rows else None


def row_losses(
    names: RowNames, losses: Sequence[LossRows], batches: Sequence[CallBatch]
) -> list[RowLoss]:
    """One for each utterance. A row that any loss found faulty has no loss worth judging."""
    losses = [rows for rows in losses if len(rows.losses) == len(rows.frames)]
    known = names.every_utterance(losses, batches)
    seen: dict[int, tuple[Utterance, int, list[float]]] = {}
    for rows, utterances in zip(losses, known):
        faulty = {fault.at for fault in rows.faults if fault.remedy == "dropped"}
        for row, utterance in utterances.items():
            values = seen.setdefault(id(utterance), (utterance, rows.frames[row], []))[2]
            values.append(float("nan") if row in faulty else rows.losses[row])
    if not seen and losses:
        return [RowLoss(None, *each) for each in zip(losses[0].frames, losses[0].losses)]
    return [
        RowLoss(each, frames, sum(values) / len(values)) for each, frames, values in seen.values()
    ]
