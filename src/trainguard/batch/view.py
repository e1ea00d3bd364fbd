"""The one plain form in which checks see a batch, whatever its layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from ..incidents.findings import Utterance
from ..tree import Path

_EMPTY: Mapping[int, Any] = MappingProxyType({})


class Kind(NamedTuple):
    """What differs between layouts, apart from where they keep their fields."""

    name: str
    unit: str = "frames"
    min_frames: int = 1
    # How many units count as one frame in `Limits.max_overshoot`.
    frame_size: int = 1
    padding: float = 0.0
    # Whether a repair may cut off padding that no row needs any more.
    trims: bool = True


class Fields(NamedTuple):
    """Where a batch keeps each thing. All but `inputs` have one entry for each utterance."""

    inputs: Path
    lengths: Path | None = None
    starts: Path | None = None
    rows: Path | None = None
    targets: Path | None = None
    target_lengths: Path | None = None
    # Under this key everything has one entry for each utterance, and elsewhere one for each row.
    per_utterance: str | None = None


class Mix(NamedTuple):
    """The cuts that were mixed into one utterance's row."""

    speech: Any
    noise: tuple[Any, ...]


class InputSummary(NamedTuple):
    """Enough of the inputs on a device to clear a clean batch without copying it."""

    low: float
    high: float
    # Some frames in ascending order, and for each row one value at each of them.
    frames: list[int]
    samples: Any


class BatchView(NamedTuple):
    kind: Kind
    fields: Fields
    inputs: Tensor
    utterances: tuple[Utterance, ...] = ()
    # The transcripts are texts, so `None` among them is a missing one.
    has_texts: bool = False
    token_width: int | None = None
    # The cuts of the rows that hold no utterance, where they are known.
    unsupervised: tuple[Utterance, ...] = ()
    # By the index of the utterance. Workers send them only for a batch that is not finite.
    mixes: Mapping[int, Mix] = _EMPTY
    # Each sampling rate of the batch's cuts, with the index of an utterance that has it.
    rates: Mapping[int, int] = _EMPTY
    batch_axis: int = 0
    time_axis: int = 1
    feature_axis: int | None = None
    # The layout fixes which axis is time, so the lengths need not show it.
    axes_given: bool = False
    # Nothing shows which axis is time, so the lengths are a guess.
    lengths_guessed: bool = False
    # Why the fields do not fit together, if they do not.
    malformed: str | None = None
    # It may as well be a valid batch of another layout, unless earlier batches say otherwise.
    ambiguous: bool = False
    summary: InputSummary | None = None
    # Further floats with one row for each row of the inputs, such as the audio beside features.
    other_inputs: tuple[Tensor, ...] = ()
    # It gets a rebuilt batch and the original, and mends what only the layout knows of.
    after_repair: Callable[[Any, Any], Any] | None = None

    @property
    def width(self) -> int:
        return self.inputs.shape[self.time_axis]

    @property
    def row_count(self) -> int:
        return self.inputs.shape[self.batch_axis]

    @property
    def longest(self) -> int:
        return max([each.length for each in self.utterances], default=0)

    @property
    def one_to_one(self) -> bool:
        return [each.row for each in self.utterances] == list(range(self.row_count))

    def by_row_and_time(self, inputs: Tensor) -> Tensor:
        axes = (self.batch_axis, self.time_axis)
        return inputs if axes == (0, 1) else inputs.movedim(axes, (0, 1))

    def unsupervised_rows(self) -> list[int]:
        return sorted(set(range(self.row_count)).difference(each.row for each in self.utterances))

    def size(self) -> int:
        """How many utterances it counts as."""
        extra = 0 if self.malformed or self.one_to_one else len(self.unsupervised_rows())
        return len(self.utterances) + extra
