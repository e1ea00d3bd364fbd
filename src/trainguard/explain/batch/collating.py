"""Collates some rows of a batch in a known layout again, for the fields that its user has added.

Only the user's own code knows what such a field holds without a row, as with the indexes of the
rows that have a translation.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ...batch.items.contents import Item
from ...batch.utterances import Utterances
from ...failures import unless_fatal
from ...layouts import read_view
from ...layouts.view import BatchView
from ...watch.loader.checked import Checked
from ...watch.loader.feed import Feed
from ...watch.loader.fields import has_own_fields
from ...watch.loader.notes import Notes, Pickled
from ..rows.ways import placed_like


class Collator:
    """It keeps neither the loader nor the batch."""

    def __init__(self, feed: Feed, notes: Notes | Pickled) -> None:
        self._feed, self._notes = weakref.ref(feed), notes

    def rows(self, batch: Any, view: BatchView, keep: Sequence[int]) -> Checked | None:
        """In the order that the collate function gives them."""
        feed = self._feed()
        if feed and view.one_to_one and (feed.plan.has_own_fields or has_own_fields(batch, view)):
            # A dataset may open its files only in a worker, and a collator may refuse one item.
            return unless_fatal(self._collated, feed, batch, view, keep)
        return None

    def _collated(self, feed: Feed, like: Any, view: BatchView, keep: Sequence[int]) -> Checked:
        old, ids = {u.id: u for u in view.utterances}, [view.utterances[row].id for row in keep]
        if len(old) < len(view.utterances):
            raise LookupError("the rows cannot be told apart")
        items = self._by_name if self._by_name.keys() >= set(ids) else self._by_own_id
        batch, notes = feed.load_again([items[each] for each in ids])
        new = feed.parts.batches.read(batch, feed.plan, notes.provenance)
        rows = new and not new.malformed and notes.named(new, feed.row_order, feed.names.suffix)
        if not rows or sorted(each.id for each in rows) != sorted(ids):
            raise LookupError("the collate function has made other rows")
        named = (each.named_as(old[each.id]) for each in rows)
        return Checked(placed_like(batch, like), Utterances.of(named, rows.columns))

    @cached_property
    def _items(self) -> list[Item]:
        notes = self._notes.open()
        return [item for item in notes.items or notes.cuts if item.index is not None]

    @cached_property
    def _by_name(self) -> dict[str, Item]:
        return {item.name.id: item for item in self._items}

    @cached_property
    def _by_own_id(self) -> dict[str, Item]:
        """A batch may show ids that its items do not."""
        feed = self._feed()
        if feed is None or not self._items:
            return {}
        layout = feed.parts.reporter.policy.settings.layout
        views = (read_view(each, layout) for each in feed.each_alone(self._items))
        return {view.utterances[0].id: item for view, item in zip(views, self._items) if view}
