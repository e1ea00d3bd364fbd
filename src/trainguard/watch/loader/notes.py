"""What travels with a batch from where it was loaded to the training loop."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...batch.cuts.names import Provenance, is_random
from ...batch.gaps import more_gaps
from ...batch.items.contents import Item
from ...batch.items.matching import RowOrder, named_rows
from ...batch.items.unknown import without_layout
from ...batch.layout import Layout
from ...batch.utterances import NO_UTTERANCES, Utterances
from ...explain.batch.salvage import Failure
from ...incidents.findings import Utterance
from ...layouts.view import BatchView
from .screen import Screening

# Why an utterance is excluded: its quarantined ids, each with a code. For an order it is empty.
Held = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Notes:
    provenance: Provenance | None = None
    # How many items were to be loaded, if the batch is made of items.
    count: int | None = None
    # How many more the sampler asked for, which are excluded.
    excluded: int = 0
    # The quarantined id and the code of each of those that is still at fault.
    held: tuple[tuple[str, str], ...] = ()
    # The places, among all that the sampler asked for, of what is excluded or failed to load.
    gaps: tuple[int, ...] = ()
    # What went into a batch that does not show its own cuts, and for each row which it may be.
    items: tuple[Item, ...] = ()
    by_values: Sequence[set[int]] = ()
    # The cuts of a batch of lhotse's to which the dataset has added fields.
    cuts: tuple[Item, ...] = ()
    # The names of all that loaded, mixed-in noise included.
    loaded: tuple[Utterance, ...] = ()
    failures: tuple[Failure, ...] = ()
    # The first error, for the modes that raise it. There is none if the dataset itself went on.
    error: Any = None
    nothing_left: bool = False
    # Cuts that failed in an earlier batch, and only now are known not to have met an outage.
    still_failing: tuple[Failure, ...] = ()
    # An error in the guard's own code, which must not be blamed on the data.
    trouble: str | None = None

    @property
    def is_uneventful(self) -> bool:
        happened = self.failures, self.still_failing, self.nothing_left, self.trouble, self.gaps
        return not (any(happened) or self.excluded)

    def open(self) -> Notes:
        """As `Pickled.open`."""
        return self

    def without(self, places: Mapping[int, Held]) -> Notes:
        """These are excluded too. Their places count only what was left before."""
        held = tuple(pair for pairs in places.values() for pair in pairs)
        return self.then(replace(self, excluded=len(places), held=held, gaps=tuple(places)))

    def then(self, later: Notes) -> Notes:
        """The notes of loading what was left, with all that was left out before."""
        return replace(
            later,
            excluded=self.excluded + later.excluded,
            held=self.held + later.held,
            gaps=more_gaps(self.gaps, later.gaps),
        )

    def size(self, failed: int = 0) -> int:
        """How many utterances a batch in an unknown layout counts as."""
        return len(self.items) or max((self.count or 0) - failed, 1)

    def named(self, view: BatchView, order: RowOrder, suffix: str) -> Utterances:
        """A batch's own ids come first, and then the names of the items that went into it."""
        own = view.utterances
        if view.malformed or not (self.items or suffix) or not own:
            return own
        if own[0].id and not own[0].is_index:
            return own
        if self.items and view.one_to_one:
            rows = named_rows(view, self.items, list(self.by_values), order)
            return Utterances.of(rows, own.columns)
        if suffix and own[0].is_index:
            return Utterances.of((each._replace(id=each.id + suffix) for each in own), own.columns)
        return own

    def without_layout(self, batch: Any, order: RowOrder) -> Utterances:
        if not self.items or self.nothing_left:
            return NO_UTTERANCES
        return Utterances.of(without_layout(batch, self.items, list(self.by_values), order))


NO_NOTES = Notes()


class Loading(NamedTuple):
    batch: Any
    notes: Notes


class Pickled(NamedTuple):
    """Notes that a clean step never opens."""

    content: bytes

    def open(self) -> Notes:
        return pickle.loads(self.content)  # type: ignore[no-any-return]


class Sealed:
    """What a worker sends with a batch that has loaded whole, and that it has screened."""

    def __init__(
        self, notes: Notes, screening: Screening, utterances: Utterances, layout: Layout | None
    ) -> None:
        view = screening.view
        self.size = view.size() if view else notes.size()
        # The loader may pin the batch on its way, so the view's own tensor would be a second copy.
        absent: Any = None
        view = view and replace(view, inputs=absent, utterances=utterances)
        self.screening = screening._replace(view=view)
        self.utterances, self.layout = utterances, layout
        self.count = notes.count
        # Only a manifest can tell which cut one with a random id is.
        is_named = not any(each.traces and is_random(each.traces.id) for each in notes.loaded)
        self.loaded = [each.id for each in notes.loaded] if is_named else None
        self.notes = Pickled(pickle.dumps(notes))


class Fetched(NamedTuple):
    """This is a named tuple so that the loader pins the memory of `batch`."""

    batch: Any
    notes: Notes | Sealed
