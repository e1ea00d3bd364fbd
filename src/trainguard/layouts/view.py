"""The one plain form in which checks see a batch, whatever its layout."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor

from ..batch.cuts.names import Mix
from ..batch.utterances import NO_UTTERANCES, Utterances
from ..device import as_array
from ..incidents.findings import Utterance
from ..settings import Limits
from ..tree import Path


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
    # The keys of the further fields that `after_repair` mends, or `None` if it mends all.
    mends: tuple[str, ...] | None = ()

    def fewest_frames(self, limits: Limits) -> int:
        return self.min_frames if limits.min_frames is None else limits.min_frames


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


class InputSummary(NamedTuple):
    """Enough of the inputs on a device to clear a clean batch without copying it."""

    low: float
    high: float
    # Some frames in ascending order, and for each row one value at each of them.
    frames: list[int]
    samples: Any

    def looks_constant(self, row: int, start: int, end: int) -> bool:
        first, last = bisect_left(self.frames, start), bisect_left(self.frames, end)
        return end - start > 1 and len(set(self.samples[row, first:last].tolist())) < 2


@dataclass(eq=False)
class BatchView:
    kind: Kind
    fields: Fields
    inputs: Tensor
    utterances: Utterances = NO_UTTERANCES
    # The transcripts are texts, so `None` among them is a missing one.
    has_texts: bool = False
    token_width: int | None = None
    # The cuts of the rows that hold no utterance, where they are known.
    unsupervised: tuple[Utterance, ...] = ()
    # By the index of the utterance. Workers send them only for a batch that is not finite.
    mixes: Mapping[int, Mix] = field(default_factory=dict)
    # Each sampling rate of the batch's cuts, with the index of an utterance that has it.
    rates: Mapping[int, int] = field(default_factory=dict)
    batch_axis: int = 0
    time_axis: int = 1
    feature_axis: int | None = None
    # The layout fixes which axis is time, so the lengths need not show it.
    axes_given: bool = False
    # Nothing shows which axis is time, so the lengths are a guess.
    lengths_guessed: bool = False
    # Only their places in a tuple say that its integers are lengths, and not speakers or classes.
    by_position: bool = False
    # Why the fields do not fit together, if they do not.
    malformed: str | None = None
    # It may as well be a valid batch of another layout, unless earlier batches say otherwise.
    ambiguous: bool = False
    summary: InputSummary | None = None
    # Where there are further floats for each row, such as the audio beside the features.
    other_inputs: tuple[Path, ...] = ()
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
        return max(self.utterances.columns.lengths, default=0)

    @property
    def one_to_one(self) -> bool:
        columns, count = self.utterances.columns, self.inputs.shape[self.batch_axis]
        return len(columns.lengths) == count and (
            not columns.rows or columns.rows == [*range(count)]
        )

    def with_utterances(self, utterances: Iterable[Utterance]) -> BatchView:
        """The same rows under other names."""
        return replace(self, utterances=Utterances.of(utterances, self.utterances.columns))

    def by_row_and_time(self, inputs: Tensor) -> Tensor:
        axes = (self.batch_axis, self.time_axis)
        return inputs if axes == (0, 1) else inputs.movedim(axes, (0, 1))

    def unsupervised_rows(self) -> list[int]:
        return sorted(set(range(self.row_count)).difference(each.row for each in self.utterances))

    def size(self) -> int:
        """How many utterances it counts as."""
        extra = 0 if self.malformed or self.one_to_one else len(self.unsupervised_rows())
        return len(self.utterances.columns.lengths) + extra


def frames_of(view: BatchView) -> dict[int, NDArray[Any]]:
    """The values of each utterance, by its index. This copies a batch from its device."""
    data = as_array(view.by_row_and_time(view.inputs))
    inside = (
        (i, u)
        for i, u in enumerate(view.utterances)
        if 0 <= u.row < len(data) and u.start >= 0 < u.length
    )
    return {index: span_of(data, utterance) for index, utterance in inside}


def span_of(data: Any, utterance: Utterance) -> Any:
    """`data` has its rows on the first axis, and time on the second."""
    return data[utterance.row, utterance.start : utterance.start + utterance.length]
