"""The one plain form in which checks see a batch, whatever its layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..incidents.record import Origin
from ..tree import Path


@dataclass(frozen=True)
class Fields:
    """Where a batch keeps each thing. All but `inputs` have one entry for each utterance."""

    inputs: Path
    lengths: Path | None = None
    starts: Path | None = None
    rows: Path | None = None
    targets: Path | None = None
    target_lengths: Path | None = None
    # The key under which all is for each utterance. Elsewhere, all is for each row.
    per_utterance: str | None = None


@dataclass
class View:
    """An utterance is a span of one row of `inputs`. The lists have one entry for each."""

    kind: str
    fields: Fields
    inputs: Tensor
    rows: Sequence[int] = ()
    starts: Sequence[int] = ()
    lengths: Sequence[int] = ()
    texts: Sequence[Any] = ()
    token_counts: Sequence[int] = ()
    token_width: int | None = None
    origins: Sequence[Origin] = ()
    # Those of the rows that hold no utterance, where known.
    bare_origins: Sequence[Origin] = ()
    batch_axis: int = 0
    time_axis: int = 1
    feature_axis: int | None = None
    # Why the fields do not fit together, if they do not.
    malformed: str | None = None
    # It may as well be a valid batch of another layout, unless earlier batches say otherwise.
    doubtful: bool = False

    @property
    def width(self) -> int:
        return self.inputs.shape[self.time_axis]

    @property
    def row_count(self) -> int:
        return self.inputs.shape[self.batch_axis]

    @property
    def one_to_one(self) -> bool:
        return list(self.rows) == list(range(self.row_count))

    def by_row_and_time(self, inputs: Tensor) -> Tensor:
        axes = (self.batch_axis, self.time_axis)
        return inputs if axes == (0, 1) else inputs.movedim(axes, (0, 1))

    def bare_rows(self) -> list[int]:
        return sorted(set(range(self.row_count)).difference(self.rows))

    def size(self) -> int:
        """How many utterances it counts as."""
        if self.malformed:
            return max(len(self.lengths), len(self.origins))
        return len(self.lengths) + (0 if self.one_to_one else len(self.bare_rows()))
