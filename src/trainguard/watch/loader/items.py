"""Runs where a dataset of items runs: reads and collates them, and notes which each row is."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ...batch.items import contents
from ...batch.speechbrain import reset_pipelines
from ...explain.batch.salvage import (
    LoadError,
    attempt,
    redrawing,
)
from ...explain.batch.spoilt import is_spoilt_array, is_spoilt_batch
from ...failures import unless_fatal
from ...incidents.evidence import Evidence
from ...incidents.findings import Utterance
from ...incidents.text import describe_error
from ...randomness import draws_undone
from .exclusion import held_by, held_in_item
from .notes import NO_NOTES, Held, Loading, Notes
from .options import FetchOptions
from .screen import has_nan


class ItemLoader:
    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], batched: bool, options: FetchOptions
    ) -> None:
        self._dataset, self._collate = dataset, collate
        self._batched, self._options = batched, options

    def read(self, indexes: Any) -> Any:
        dataset = self._dataset
        if getattr(dataset, "__getitems__", None):
            return reading(dataset.__getitems__, indexes)
        return reading(lambda own: [dataset[each] for each in own], indexes)

    def read_redrawing(self, indexes: Sequence[Any]) -> Any:
        """Each item draws again by itself, since a whole batch may rarely draw well at once."""
        if not indexes[1:]:
            return redrawing(self.read, list(indexes))
        # `__getitems__` may pad its items together, and so is asked for all of them first.
        if (loaded := unless_fatal(self.read, list(indexes))) is not None:
            return loaded
        parts = [redrawing(self.read, [each]) for each in indexes]
        are_items = all(isinstance(part, list) and len(part) == 1 for part in parts)
        return [part[0] for part in parts] if are_items else self.read(list(indexes))

    def collate(self, indexes: list[Any], loaded: Any) -> Loading:
        # `__getitems__` may return the whole batch in any form.
        if not isinstance(loaded, list) or len(loaded) != len(indexes):
            return Loading(self._collate(loaded), Notes())
        names, exclude = self._options.names, self._options.exclude
        try:
            named = zip(indexes, names.after_loading(indexes, loaded), loaded)
            # The collate function may take the items apart, so they are looked at before it.
            described = [contents.of_item(*each) for each in named]
            items = contents.with_time_axis([item for item, _ in described])
            arrays, out = [array for _, array in described], {}
            for place, item in enumerate(items if exclude.ids else ()):
                is_bad = partial(self.spoils_inputs, loaded[place], arrays[place])
                held = held_in_item(
                    exclude.doubts([item.name.id]), item, is_bad, self._options.setup
                )
                if held or item.name.id in exclude.ordered:
                    out[place] = held
        except Exception as error:
            return Loading(self._collate(loaded), Notes(trouble=describe_error(error)))
        notes = NO_NOTES.without(out) if out else NO_NOTES
        kept = [place for place in range(len(loaded)) if place not in out]
        if out and not kept:
            return Loading(None, replace(notes, nothing_left=True))
        batch = self._collate([loaded[place] for place in kept])
        # A dataset gives `None` for an item that its collate function is to leave out.
        kept = [place for place in kept if loaded[place] is not None] or kept
        items, arrays = [items[at] for at in kept], [arrays[at] for at in kept]
        if self._dataset is None:
            if any(item.name.is_index for item in items):
                return Loading(batch, notes)
            items = [item._replace(index=None) for item in items]
            known: Iterable[Utterance] = (item.name for item in items)
        else:
            known = (*(item.name for item in items), *(names.by_index(i.index) for i in items))
        try:
            by_values = contents.rows_by_values(items, arrays, batch)
        except Exception as error:
            return Loading(batch, replace(notes, trouble=describe_error(error)))
        return Loading(
            batch, replace(notes, items=tuple(items), by_values=by_values, loaded=tuple(known))
        )

    def at_fault(self, indexes: list[Any]) -> dict[int, Held]:
        """What is left out before it is loaded with the others."""
        names, exclude, out = self._options.names, self._options.exclude, {}
        for place, index in enumerate(indexes):
            own = names.by_index(index).id, names.before_loading(index).id
            held = held_by(exclude.doubts(own), partial(self._still_raises, index))
            if held or not exclude.ordered.isdisjoint(own):
                out[place] = held
        return out

    def spoils_inputs(self, item: Any, array: Any) -> bool:
        """The inputs may be made from another of the item's arrays than its largest."""
        if is_spoilt_array(array, self._options):
            return True
        batch = unless_fatal(lambda: self._collate([copy.deepcopy(item)]))
        return has_nan(item) if batch is None else is_spoilt_batch(batch, self._options)

    def name_after_failure(self, index: Any) -> Utterance:
        """An item that failed only in the collate function can still show its own id."""
        names = self._options.names
        with suppress(Exception):
            if self._batched:
                return names.after_loading([index], self.read([index]))[0]
        return names.before_loading(index)

    def _still_raises(self, index: Any, evidence: Evidence) -> bool:
        """This saves the search through the whole batch that would follow its error."""
        if evidence.code != "load-error" or not self._batched:
            return False
        with draws_undone(()):
            return isinstance(attempt(self.read, [index]), LoadError)


def reading(get: Callable[[Any], Any], index: Any) -> Any:
    try:
        return get(index)
    except Exception as error:
        reset_pipelines(error)
        raise
