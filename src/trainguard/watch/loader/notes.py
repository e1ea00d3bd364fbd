"""What travels with a batch from where it was loaded to the training loop."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ... import tree
from ...batch.cuts.names import Provenance, possible_ids
from ...batch.items.contents import Item
from ...batch.items.matching import RowOrder, named_rows, without_layout
from ...batch.layout import Layout
from ...batch.utterances import NO_UTTERANCES, Utterances
from ...explain.batch.salvage import Failure
from ...incidents.findings import Utterance
from ...layouts.view import BatchView
from .screen import Screening


@dataclass(frozen=True)
class Notes:
    provenance: Provenance | None = None
    # How many items were to be loaded, if the batch is made of items.
    count: int | None = None
    # How many more the sampler asked for, which the user has excluded.
    excluded: int = 0
    # What went into a batch that does not show its own cuts, and for each row which it may be.
    items: tuple[Item, ...] = ()
    by_values: Sequence[set[int]] = ()
    # The names of all that loaded, mixed-in noise included.
    loaded: tuple[Utterance, ...] = ()
    failures: tuple[Failure, ...] = ()
    # The first error, for the modes that raise it.
    error: Any = None
    nothing_left: bool = False
    # Cuts that failed in an earlier batch, and only now are known not to have met an outage.
    still_failing: tuple[Failure, ...] = ()
    # An error in the guard's own code, which must not be blamed on the data.
    trouble: str | None = None

    @property
    def is_uneventful(self) -> bool:
        return not (self.failures or self.still_failing or self.nothing_left or self.trouble)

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

    def without_layout(self) -> Utterances:
        if not self.items or self.nothing_left:
            return NO_UTTERANCES
        are_cuts = tree.is_cut(self.items[0].index)
        return Utterances.of(without_layout(self.items, list(self.by_values), are_cuts))


NO_NOTES = Notes()


class Sealed:
    """What a worker sends with a batch that has loaded whole, and that it has screened."""

    def __init__(
        self, notes: Notes, screening: Screening, utterances: Utterances, layout: Layout | None
    ) -> None:
        view = screening.view
        self.size = view.size() if view else len(notes.items) or 1
        # The loader may pin the batch on its way, so the view's own tensor would be a second copy.
        absent: Any = None
        view = view and replace(view, inputs=absent, utterances=utterances)
        self.screening = screening._replace(view=view)
        self.utterances, self.layout = utterances, layout
        self.count, self.excluded = notes.count, notes.excluded
        self.loaded = possible_ids(notes.loaded)
        self._notes = pickle.dumps(notes)

    def open(self) -> Notes:
        return pickle.loads(self._notes)  # type: ignore[no-any-return]


class Fetched(NamedTuple):
    """This is a named tuple so that the loader pins the memory of `batch`."""

    batch: Any
    notes: Notes | Sealed
