"""Tells a tuple with bad lengths from one that has speakers or classes in their place."""

from __future__ import annotations

from typing import Any

from ...layouts.view import BatchView

_FIRST_BATCHES = 32
_USUAL_PADDING = (0, -1, -100)


class LengthVotes:
    """For each of the two vectors: the first batches that it fitted, less those that it did not."""

    def __init__(self) -> None:
        self.to_come = _FIRST_BATCHES
        self._for_lengths = self._for_counts = 0

    def vote(self, view: BatchView, may_be_counts: bool = True) -> None:
        counts, tokens = view.utterances.columns.token_counts, view.token_width
        if self.to_come and counts:
            self.to_come -= 1
            self._for_lengths += 1 if _fit_inputs(view) else -1
            # Target lengths may count an end token that the loss function appends.
            fits = tokens is None or max(counts) <= tokens or tokens in counts
            self._for_counts += 1 if may_be_counts and fits and max(counts) - 1 != tokens else -1

    def are_believed(self, view: BatchView) -> bool:
        return self._for_lengths > 0 or (self._for_lengths == 0 and _fit_inputs(view))

    def are_doubtful(self, batch: Any, view: BatchView) -> bool:
        """Whether numbers that would be bad lengths are more likely something else."""
        lengths, _, counts, *_ = view.utterances.columns
        if not lengths:
            return False
        is_doubtful = not (
            self.are_believed(view) or 0 < min(lengths) <= max(lengths) <= view.width
        )
        tokens, may_be_counts = view.token_width, True
        if tokens is not None and not 0 < min(counts) <= max(counts) <= tokens:
            targets = batch[2].tolist()
            may_be_counts = not _contradict_padding(targets, counts) and (
                self.are_believed(view) or _are_padded(targets, counts)
            )
            is_doubtful |= self._for_counts < 0 or not may_be_counts
        if is_doubtful:
            self.vote(view, may_be_counts)
        return is_doubtful


def _fit_inputs(view: BatchView) -> bool:
    lengths, width = view.utterances.columns.lengths, view.width
    return width in lengths or width / 2 < max(lengths, default=0) <= width * 1.25


def _are_padded(targets: list[list[int]], counts: Any) -> bool:
    """Whether one value fills the rows past their counts. A row that counts nothing is left out."""
    return len({n for row, count in zip(targets, counts) if count > 0 for n in row[count:]}) < 2


def _contradict_padding(targets: list[list[int]], counts: Any) -> bool:
    """Whether the padding shows, and most rows that could end at their count do not end there."""
    padding = next((row[-1] for row in targets if row and row[-1] in _USUAL_PADDING), None)
    ends = [
        row[count - 1] != padding and set(row[count:]) <= {padding}
        for row, count in zip(targets, counts)
        if 0 < count <= len(row)
    ]
    return padding is not None and 2 * sum(ends) < max(len(ends), 1)
