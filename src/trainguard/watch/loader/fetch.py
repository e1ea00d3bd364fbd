"""Runs where the dataset runs, in a worker or not: loads a batch, and notes where it came from."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from operator import getitem
from typing import Any

import torch
from torch.utils.data import Dataset, get_worker_info

from ... import tree
from ...batch.cuts.names import name_of, speech_tracks
from ...batch.cuts.noise import is_out_of_range
from ...batch.cuts.sampled import cuts_in, is_zipped, with_cuts
from ...batch.gaps import places_left
from ...batch.items import contents
from ...batch.items.contents import Item
from ...batch.speechbrain import reset_pipelines
from ...compat.loaders import portable_error
from ...explain.batch.salvage import (
    Failure,
    LoadError,
    Salvager,
    attempt,
    load_error,
    redrawing,
    salvage_zipped,
)
from ...failures import unless_fatal
from ...incidents.evidence import Evidence
from ...incidents.findings import Utterance
from ...incidents.text import describe_error
from ...layouts import read_view
from ...randomness import RandomState
from ...tree import is_cut, is_cut_set
from .cuts import CutLoader
from .exclusion import Doubts, Request, held_by
from .notes import NO_NOTES, Fetched, Held, Loading, Notes, Sealed
from .options import FetchOptions
from .screen import has_nan, in_range, inputs_in_range, screen

# A bad draw that is rare enough to train with hardly comes so often in a row.
_DRAWS = 8


class Fetcher(Dataset[Fetched]):
    """Stands in for a dataset and its collate function. An index is a whole batch."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], batched: bool, options: FetchOptions
    ) -> None:
        """With no `dataset`, an index is a list of items that are loaded already."""
        self.dataset = dataset
        self._collate, self._batched, self._options = collate, batched, options
        self._salvager = Salvager(None if dataset is None else self._name_after_failure)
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
            out = self._cuts_at_fault(cuts, doubts)
        elif cuts is None and self.dataset is not None and self._options.exclude.ids:
            out = self._items_at_fault(items)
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

    def load_alone(self, index: Any) -> Any:
        """The batch of one item or cut. It raises whatever the dataset raises.

        A NaN that a random draw has brought proves nothing of the item, so it is drawn again.
        """
        draws = (self._load_some(True, [index]).batch for _ in range(1 + _DRAWS))
        first = next(draws)
        is_suspect = not is_cut(index) and self._is_spoilt(first)
        if is_suspect and unless_fatal(self.is_sound_at_some_draw, index):
            return next(filterfalse(self._is_spoilt, draws), None)
        return first

    def is_out_of_range(self, index: Any) -> bool:
        """Of an item's own array, before any collate function."""
        name, (item,) = self._options.names.by_index(index), self._items_at([index])
        return _is_out_of_range(contents.of_item(index, name, item)[1], self._options.max_abs)

    def is_sound_at_some_draw(self, index: Any) -> bool:
        """Whether the dataset can give this item with no NaN, and so has drawn that at random."""
        if is_cut(index):
            return not all(self._is_spoilt(self.load_alone(index)) for _ in range(_DRAWS))
        name = self._options.names.by_index(index)
        draws = (self._items_at([index])[0] for _ in range(_DRAWS))
        return not all(self._spoils_inputs(i, contents.of_item(index, name, i)[1]) for i in draws)

    def load_together(self, indexes: list[Any]) -> Loading:
        if is_cut(indexes[0]):
            return self._cuts.load(sys.modules["lhotse"].CutSet.from_cuts(indexes))
        return self._load(indexes)

    def _fetch(self, index: Any, items: list[Any], divisible: bool) -> Loading:
        load = partial(self._load_redrawing, divisible)
        read = self._read_redrawing if self._batched and self.dataset is not None else load
        try:
            batch, notes = self._load(index)
        except Exception as error:
            first = load_error(error, items)
            portable = portable_error(error, self._options.raises)
        else:
            has_index = bool(items) and self.dataset is not None and not is_zipped(index)
            # The first of a batch may be one that the dataset has left out.
            good = places_left(notes.gaps, 1)[0]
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

    def _cuts_at_fault(self, cuts: list[Any], doubts: Mapping[str, Doubts]) -> dict[int, Held]:
        out = {}
        for place, cut in enumerate(cuts):
            is_bad = partial(self._cut_is_bad, cut)
            if own := doubts.get(name_of(cut).id):
                out[place] = self._held(own, contents.of_cut(cut), is_bad)
        return {place: held for place, held in out.items() if held}

    def _cut_is_bad(self, cut: Any) -> bool:
        """The dataset may also read another field of the cut, such as a target recording."""
        if any(is_out_of_range(track, self._options.max_abs) for track in speech_tracks(cut)):
            return True
        return unless_fatal(self.is_sound_at_some_draw, cut) is False

    def _items_at_fault(self, indexes: list[Any]) -> dict[int, Held]:
        """What is left out before it is loaded with the others."""
        names, exclude, out = self._options.names, self._options.exclude, {}
        for place, index in enumerate(indexes):
            own = names.by_index(index).id, names.before_loading(index).id
            held = held_by(exclude.doubts(own), partial(self._still_raises, index))
            if held or not exclude.ordered.isdisjoint(own):
                out[place] = held
        return out

    def _still_raises(self, index: Any, evidence: Evidence) -> bool:
        """This saves the search through the whole batch that would follow its error."""
        if evidence.code != "load-error" or not self._batched:
            return False
        with RandomState.capture(()).borrowed():
            return isinstance(attempt(self._items_at, [index]), LoadError)

    def _held(self, doubts: Doubts, item: Item, is_bad: Callable[[], bool]) -> Held:
        """These two kinds of evidence need no layout. The others are checked in the batch."""

        def holds(evidence: Evidence) -> bool:
            if evidence.code == "non-finite-input":
                return is_bad()
            # In evaluation an inf in an unknown layout shows only in the loss.
            if evidence.code == "non-finite-loss" and is_bad():
                return True
            is_judged = evidence.values is None
            return is_judged and evidence.fits(item.as_utterance(), self._options.setup)

        if not doubts:
            return ()
        with RandomState.capture(()).borrowed():
            return held_by(doubts, holds)

    def _spoils_inputs(self, item: Any, array: Any) -> bool:
        """The inputs may be made from another of the item's arrays than its largest."""
        if _is_out_of_range(array, self._options.max_abs):
            return True
        batch = unless_fatal(lambda: self._collate([copy.deepcopy(item)]))
        return has_nan(item) if batch is None else self._is_spoilt(batch)

    def _is_spoilt(self, batch: Any) -> bool:
        view = read_view(batch, self._options.layout)
        if view is None or view.malformed:
            return has_nan(batch)
        return not inputs_in_range(batch, view, self._options.max_abs)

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

    def _name_after_failure(self, index: Any) -> Utterance:
        """An item that failed only in the collate function can still show its own id."""
        names = self._options.names
        with suppress(Exception):
            if self._batched:
                return names.after_loading([index], self._items_at([index]))[0]
        return names.before_loading(index)

    def _load_some(self, divisible: bool, items: Sequence[Any]) -> Loading:
        if not self._batched and is_cut(items[0]):
            return self._cuts.load_without_noise(sys.modules["lhotse"].CutSet.from_cuts(items))
        return self._load(list(items) if divisible else items[0])

    def _load_redrawing(self, divisible: bool, items: Sequence[Any]) -> Loading:
        if self.dataset is None or not self._batched:
            return redrawing(partial(self._load_some, divisible), items)
        # The collate function may draw too, and may have taken the last draw's items apart.
        return redrawing(lambda own: self._collate_items(own, self._read_redrawing(own)), [*items])

    def _read_redrawing(self, indexes: Sequence[Any]) -> Any:
        """Each item draws again by itself, since a whole batch may rarely draw well at once."""
        if not indexes[1:]:
            return redrawing(self._items_at, list(indexes))
        # `__getitems__` may pad its items together, and so is asked for all of them first.
        if (loaded := unless_fatal(self._items_at, list(indexes))) is not None:
            return loaded
        parts = [redrawing(self._items_at, [each]) for each in indexes]
        are_items = all(isinstance(part, list) and len(part) == 1 for part in parts)
        return [part[0] for part in parts] if are_items else self._items_at(list(indexes))

    def _load(self, index: Any) -> Loading:
        if self.dataset is None:
            return self._collate_items([object() for _ in index], index)
        if self._batched:
            return self._collate_items(list(index), self._items_at(index))
        if is_cut_set(index) or is_zipped(index):
            return self._cuts.load(index)
        names, is_list = self._options.names, isinstance(index, list)
        items = tuple(Item(each, names.before_loading(each)) for each in index) if is_list else ()
        loaded = tuple(each.name for each in items) if is_list else (names.before_loading(index),)
        return Loading(
            self._collate(_read(partial(getitem, self.dataset), index)),
            Notes(items=items, loaded=loaded),
        )

    def _items_at(self, indexes: Any) -> Any:
        dataset = self.dataset
        if getattr(dataset, "__getitems__", None):
            return _read(dataset.__getitems__, indexes)
        return _read(lambda own: [dataset[each] for each in own], indexes)

    def _collate_items(self, indexes: list[Any], loaded: Any) -> Loading:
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
                is_bad = partial(self._spoils_inputs, loaded[place], arrays[place])
                held = self._held(exclude.doubts([item.name.id]), item, is_bad)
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
        if self.dataset is None:
            if any(item.name.is_index for item in items):
                return Loading(batch, notes)
            items = [item._replace(index=None) for item in items]
            known: Iterable[Utterance] = ()
        else:
            known = (*(item.name for item in items), *(names.by_index(i.index) for i in items))
        try:
            by_values = contents.rows_by_values(items, arrays, batch)
        except Exception as error:
            return Loading(batch, replace(notes, trouble=describe_error(error)))
        return Loading(
            batch, replace(notes, items=tuple(items), by_values=by_values, loaded=tuple(known))
        )


def _read(get: Callable[[Any], Any], index: Any) -> Any:
    try:
        return get(index)
    except Exception as error:
        reset_pipelines(error)
        raise


def _picked(index: Any, items: list[Any], divisible: bool, kept: Sequence[int]) -> Any:
    if is_cut_set(index) or is_zipped(index):
        return with_cuts(index, [cut if at in kept else None for at, cut in enumerate(items)])
    return [items[at] for at in kept] if divisible else index


def _is_out_of_range(array: Any, max_abs: float) -> bool:
    return array is not None and not in_range(torch.as_tensor(array), max_abs)


def collate_and_screen(collate: Callable[[Any], Any], options: FetchOptions, made: Any) -> Fetched:
    """The collate function for an iterable dataset that makes whole batches."""
    return sealed_in_worker(collate(made), NO_NOTES, options)


def sealed_in_worker(batch: Any, notes: Notes, options: FetchOptions) -> Fetched:
    """Whatever a worker cannot settle, it leaves to the training process, which has the plan."""
    if get_worker_info() is None or not notes.is_uneventful:
        return Fetched(batch, notes)
    # An error here comes again in the training process, and is reported there.
    with suppress(Exception):
        if not tree.is_on_host(batch):
            return Fetched(batch, notes)
        view = read_view(batch, options.layout, notes.provenance)
        if view is None:
            utterances = notes.without_layout(batch, options.row_order)
        elif view.ambiguous or view.malformed:
            return Fetched(batch, notes)
        else:
            utterances = notes.named(view, options.row_order, options.names.suffix)
        if not (options.exclude and any(map(options.exclude.may_name, utterances or notes.loaded))):
            return Fetched(
                batch, Sealed(notes, screen(batch, view), utterances.sealed(), options.layout)
            )
    return Fetched(batch, notes)
