"""What the check of a batch is told, and what comes of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

from ...batch.items.contents import Item
from ...batch.utterances import NO_UTTERANCES, Utterances
from ...incidents.findings import Utterance
from ...layouts.view import BatchView
from ..batch_info import BatchInfo

# It stands for a batch of which nothing is left, since `None` could be a user's batch.
NOTHING: Any = object()


class Checked(NamedTuple):
    # The batch itself, a repaired one, or `NOTHING`.
    batch: Any
    utterances: Utterances = NO_UTTERANCES
    # The places of the rows that were dropped. Under `Options.gathers`, copies are there.
    gaps: tuple[int, ...] = ()


class Origin(Protocol):
    """What a batch was collated from. Its methods load the items again."""

    items: tuple[Item, ...]

    def to_collate_again(self) -> Callable[[], Any]:
        """As `BatchInfo.items`."""

    def with_nan(self) -> list[Utterance]:
        """For a batch in an unknown layout: the items that hold NaN when loaded alone."""

    def sound_again(self, named: Sequence[Utterance]) -> set[str]:
        """The ids of those among them that hold no NaN when they are loaded again."""

    def sources_of_nan(self, rows: Sequence[Utterance]) -> dict[int, Utterance] | None:
        """By their places, the items whose NaN the collate function has spread to these rows."""

    def without(self, places: Collection[int]) -> tuple[Any, BatchView, Origin] | None:
        """The other items in a batch of their own, if its layout is known and it holds no NaN."""


class Collates(Protocol):
    def rows(self, batch: Any, view: BatchView, keep: Sequence[int]) -> Checked | None:
        """These rows, as the user's own function collates them. `None` if slicing has to do."""


class Options(NamedTuple):
    """What the caller can do with a faulty batch."""

    # If not, a batch of which nothing would be left runs as it is.
    can_skip: bool = True
    # If not, other arguments have a row for each of its rows, so it runs whole or not at all.
    can_drop: bool = True
    # This is evaluation that may gather a result for each row, so the batch keeps its size.
    gathers: bool = False
    # Whatever runs the batch is known to take the copies out again.
    strips: bool = False
    # A sentence on what runs in place of a skipped batch.
    replacement: str = ""
    # It has passed a guarded loader's check, so the loop may have made its fault.
    was_sound: bool = False
    # Only a batch of a guarded loader has one.
    origin: Callable[[], Origin] | None = None


class Loaded(NamedTuple):
    info: BatchInfo
    checked: Checked
    options: Options
    # How many rows the user's loader meant it to have, if that is known.
    rows: int | None = None
    # What the user's loader gave, before any check.
    original: Any = NOTHING
