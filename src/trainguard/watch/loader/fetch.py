"""Runs where the dataset runs, in a worker or not: loads a batch, and notes where it came from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any

from torch.utils.data import Dataset

from ...batch.cuts.names import name_of
from ...batch.cuts.sampled import as_sampled, cuts_in, is_paired, is_zipped, with_cuts
from ...batch.gaps import places_left
from ...batch.items import contents
from ...batch.items.contents import Item
from ...batch.nemo import FailedItem, NamedItem, read_again
from ...compat.loaders import portable_error
from ...explain.batch.alone import Alone
from ...explain.batch.salvage import (
    Failure,
    Load,
    LoadError,
    Salvager,
    attempt,
    load_error,
    redrawing,
    salvage_zipped,
)
from ...tree import is_cut_set
from .cuts import CutLoader
from .exclusion import Doubts, Request, held_by, held_in_item
from .items import ItemLoader, reading
from .notes import Fetched, Held, Loading, Notes
from .options import FetchOptions
from .sealing import sealed_in_worker


class Fetcher(Dataset[Fetched]):
    """Stands in for a dataset and its collate function. An index is a whole batch."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], batched: bool, options: FetchOptions
    ) -> None:
        """With no `dataset`, an index is a list of items that are loaded already."""
        self.dataset = dataset
        self._collate, self._batched, self._options = collate, batched, options
        self._items = ItemLoader(dataset, collate, batched, options)
        self._salvager = Salvager(None if dataset is None else self._items.name_after_failure)
        self._cuts = CutLoader(dataset, collate, options)

    def __getitem__(self, request: Any) -> Fetched:
        return sealed_in_worker(*self.load(request), self._options)

    def load(self, request: Any) -> Loading:
        index, before, doubts = request if isinstance(request, Request) else Request(request)
        index = list(index) if isinstance(index, Iterator) else index
        cuts = None if self._batched else cuts_in(index)
        divisible = self._batched or cuts is not None or isinstance(index, list)
        items = list(index) if cuts is None and divisible else cuts or [index] * (cuts is None)
        out: dict[int, Held] = {}
        if cuts is not None and doubts:
            out = self._cuts_at_fault(index, cuts, doubts)
        elif cuts is None and self.dataset is not None and self._options.exclude.ids:
            out = self._items.at_fault(items)
        if out:
            before, kept = before.without(out), [at for at in range(len(items)) if at not in out]
            index, items = _picked(index, items, divisible, kept), [items[at] for at in kept]
        if before.excluded and not items:
            return Loading(None, replace(before, nothing_left=True))
        batch, notes = self._fetch(index, items, divisible)
        # A sampler's own reader may have skipped files, which count as asked for.
        notes = (
            replace(notes, failures=before.failures + notes.failures) if before.failures else notes
        )
        asked = len(items) + len(before.failures)
        if self._options.exclude.ids and (notes.failures or notes.still_failing):
            notes = self._without_known_failures(notes, doubts)
        notes = replace(notes, count=asked - notes.excluded if divisible else None)
        return Loading(batch, before.then(notes) if before.excluded else notes)

    def alone(self) -> Alone:
        return Alone(partial(self._load_redrawing, True), self._items, self._options)

    def load_together(self, indexes: list[Any]) -> Loading:
        sampled = as_sampled(indexes)
        return self._load(indexes) if sampled is None else self._cuts.load(sampled)

    def _fetch(self, index: Any, items: list[Any], divisible: bool) -> Loading:
        load = partial(self._load_redrawing, divisible)
        has_items = self._batched and self.dataset is not None
        read: Load = self._items.read_redrawing if has_items else load
        try:
            batch, notes = self._load(index)
        except Exception as error:
            first = load_error(error, items)
            portable = portable_error(error, self._options.raises)
        else:
            has_index = bool(items) and self.dataset is not None and not is_zipped(index)
            # The first of a batch may be one that the dataset has left out.
            good = places_left(notes.gaps, 1)[0]
            if items and isinstance(items[0], NamedItem):
                has_index, read = True, read_again
            failing = self._salvager.loaded(items[good], read) if has_index and items[good:] else ()
            return Loading(
                batch, replace(notes, still_failing=tuple(failing)) if failing else notes
            )
        if is_zipped(index):
            kept, result, failures = salvage_zipped(index, self._load, first)
        else:
            kept, result, failures = self._salvager.salvage(items, load, read, first)
        if is_cut_set(index) and not isinstance(result, LoadError):
            # Noise is drawn at random, so it was left out while the speech was being judged.
            again = attempt(lambda _: self._load(_picked(index, items, True, kept)), items)
            result = result if isinstance(again, LoadError) else again
            if isinstance(again, LoadError):
                failures += [
                    Failure(None, f"a batch loads only without noise: {again.text}", lost=0)
                ]
        batch, notes = (None, Notes(nothing_left=True)) if isinstance(result, LoadError) else result
        failures += notes.failures
        failures = failures or [Failure(None, f"a batch failed to load once: {first.text}", lost=0)]
        before = Notes(gaps=tuple(at for at in range(len(items)) if at not in kept))
        return Loading(batch, before.then(replace(notes, failures=tuple(failures), error=portable)))

    def _cuts_at_fault(
        self, index: Any, cuts: list[Any], doubts: Mapping[str, Doubts]
    ) -> dict[int, Held]:
        out, sides = {}, zip(*index) if is_paired(index) else zip(cuts)
        for place, (cut, *targets) in enumerate(sides):
            is_bad = partial(self.alone().is_bad_cut, cut, *targets)
            if own := doubts.get(name_of(cut).id):
                out[place] = held_in_item(own, contents.of_cut(cut), is_bad, self._options.setup)
        return {place: held for place, held in out.items() if held}

    def _without_known_failures(self, notes: Notes, doubts: Mapping[str, Doubts]) -> Notes:
        """What is quarantined for failing, and has failed again, is excluded and not lost."""

        def held(failure: Failure) -> Held:
            name = "" if failure.name is None or failure.is_noise else failure.name.id
            own = doubts.get(name) or self._options.exclude.doubts([name])
            return held_by(own, lambda evidence: evidence.code == failure.code)

        known = [each for each in notes.failures if held(each)]
        return replace(
            notes,
            failures=tuple(each for each in notes.failures if not held(each)),
            still_failing=tuple(each for each in notes.still_failing if not held(each)),
            excluded=notes.excluded + len(known),
            held=(*notes.held, *(case for each in known for case in held(each))),
        )

    def _load_some(self, divisible: bool, items: Sequence[Any]) -> Loading:
        if not self._batched and (sampled := as_sampled(items)) is not None:
            return self._cuts.load_without_noise(sampled)
        items = [each.again() if isinstance(each, FailedItem) else each for each in items]
        return self._load(items if divisible else items[0])

    def _load_redrawing(self, divisible: bool, items: Sequence[Any]) -> Loading:
        if self.dataset is None or not self._batched:
            return redrawing(partial(self._load_some, divisible), items)
        # The collate function may draw too, and may have taken the last draw's items apart.
        return redrawing(
            lambda own: self._items.collate(own, self._items.read_redrawing(own)), [*items]
        )

    def _load(self, index: Any) -> Loading:
        if self.dataset is None:
            return self._items.collate([object() for _ in index], index)
        if self._batched:
            return self._items.collate(list(index), self._items.read(index))
        if is_cut_set(index) or is_zipped(index):
            return self._cuts.load(index)
        names, is_list = self._options.names, isinstance(index, list)
        items = tuple(Item(each, names.before_loading(each)) for each in index) if is_list else ()
        loaded = tuple(each.name for each in items) if is_list else (names.before_loading(index),)
        return Loading(
            self._collate(reading(partial(getitem, self.dataset), index)),
            Notes(items=items, loaded=loaded),
        )


def _picked(index: Any, items: list[Any], divisible: bool, kept: Sequence[int]) -> Any:
    if is_cut_set(index) or is_zipped(index):
        return with_cuts(index, [cut if at in kept else None for at, cut in enumerate(items)])
    return [items[at] for at in kept] if divisible else index
