"""Asks the items of a faulty batch which of them is the cause, by loading each again alone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from ...incidents.findings import Utterance
from ...layouts import read_view
from ...layouts.view import BatchView
from ...watch.loader.checked import Origin
from ...watch.loader.feed import Feed
from ...watch.loader.notes import Notes, Pickled
from ...watch.loader.screen import has_nan, inputs_in_range
from .alone import Alone


class LoadedItems(Origin):
    def __init__(self, feed: Feed, notes: Notes | Pickled) -> None:
        self._feed, self._notes = feed, notes.open()
        self.items = self._notes.items

    def to_collate_again(self) -> Callable[[], Any]:
        return self._feed.items_of(self._notes)

    def with_nan(self) -> list[Utterance]:
        pairs = zip(self.items, self._feed.each_alone(self.items))
        return [item.name for item, batch in pairs if has_nan(batch)]

    def sound_again(self, named: Sequence[Utterance]) -> set[str]:
        # A row that has no name yet is sound if every item that it could be is.
        could_be = {each.id: self._could_be(each) for each in named}
        ids = set().union(*could_be.values())
        items = [item for item in self.items if item.name.id in ids and item.index is not None]
        answers = self._feed.each_alone(items, Alone.is_sound_at_some_draw) if items else ()
        sound = {item.name.id for item, is_sound in zip(items, answers) if is_sound}
        return {row for row, own in could_be.items() if own and own <= sound}

    def _could_be(self, row: Utterance) -> set[str]:
        if not (row.among or row.positional):
            return {row.id}
        return {item.name.id for item in (row.among.items if row.among else self.items)}

    def sources_of_nan(self, rows: Sequence[Utterance]) -> dict[int, Utterance] | None:
        # Rows that show their items' own values were not mixed.
        if not self.items[1:] or (self._notes.by_values and not rows[1:]):
            return None
        policy, names, are_bad = self._feed.parts.reporter.policy, [], []
        for item, batch in zip(self.items, self._feed.each_alone(self.items)):
            view = None if batch is None else read_view(batch, policy.settings.layout)
            if view is None or view.malformed or len(view.utterances) != 1:
                return None
            # A batch's own ids come before the names of its items.
            own = view.utterances[0]
            names.append(own if own.id and not own.is_index else item.name)
            are_bad.append(not inputs_in_range(batch, view, policy.limits.max_abs))
        if not any(are_bad) and not rows[1:]:
            return None
        if not any(are_bad):
            # The collate function may have drawn another crop, which misses the bad frames.
            are_bad = self._feed.each_alone(self.items, Alone.has_spoilt_array)
        sources = {at: name for at, name in enumerate(names) if are_bad[at]}
        sound = {each.id for each in names} - {each.id for each in sources.values()}
        is_spread = len(rows) > len(sources) or any(each.id in sound for each in rows)
        return sources if is_spread else None

    def without(self, places: Collection[int]) -> tuple[Any, BatchView, Origin] | None:
        feed, policy = self._feed, self._feed.parts.reporter.policy
        rest = [item for at, item in enumerate(self.items) if at not in places]
        batch, notes = feed.load_again(rest)
        view = feed.parts.batches.read(batch, feed.plan, notes.provenance)
        if view is None or view.malformed or len(view.utterances) != len(rest):
            return None
        view.utterances = notes.named(view, feed.row_order, feed.names.suffix)
        is_sound = inputs_in_range(batch, view, policy.limits.max_abs)
        return (batch, view, LoadedItems(feed, notes)) if is_sound else None
