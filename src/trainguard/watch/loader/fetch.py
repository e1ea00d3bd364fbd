"""Runs where the dataset runs, in a worker or not: loads a batch, and notes where it came from."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch.utils.data import Dataset, get_worker_info

from ... import compat, tree
from ...batch.cuts.names import Provenance, match_texts, name_of, name_of_track, trace_supervisions
from ...batch.cuts.noise import mixers_of, noise_replaced, noise_without
from ...batch.items import contents
from ...batch.items.contents import Item
from ...batch.items.matching import RowOrder
from ...batch.items.names import ItemNames
from ...batch.layout import Layout
from ...explain.batch.salvage import LoadError, Salvager, load_error
from ...incidents.findings import Utterance
from ...incidents.text import describe_error
from ...layouts import read_view
from ...layouts.lhotse import is_lhotse_batch
from ...layouts.rows import whole_numbers
from ...tree import is_cut, is_cut_set
from .exclusion import Request, may_be_among
from .notes import NO_NOTES, Fetched, Notes, Sealed
from .screen import screen

_RETURN_CUTS = ("K2SpeechRecognitionDataset", "SpeechSynthesisDataset")


class FetchOptions(NamedTuple):
    max_abs: float
    # The dataset's error will be raised again, so it must keep its own traceback.
    raises: bool
    exclude: frozenset[str]
    names: ItemNames
    layout: Layout | None
    # Each worker learns on its own copy.
    row_order: RowOrder


class Loading(NamedTuple):
    batch: Any
    notes: Notes


class Fetcher(Dataset[Fetched]):
    """Stands in for a dataset and its collate function. An index is a whole batch."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], batched: bool, options: FetchOptions
    ) -> None:
        """With no `dataset`, an index is a list of items that are loaded already."""
        self.dataset = dataset
        self._collate, self._batched, self._options = collate, batched, options
        self._salvager = Salvager(None if dataset is None else self._name_after_failure)
        # Many recipes carry their own copy of lhotse's classes, so they are recognised by name.
        self._asks_for_cuts = any(kind.__name__ in _RETURN_CUTS for kind in type(dataset).__mro__)

    def __getitem__(self, request: Any) -> Fetched:
        return sealed_in_worker(*self.load(request), self._options)

    def load(self, request: Any) -> Loading:
        index, excluded = request if isinstance(request, Request) else (request, 0)
        index = list(index) if isinstance(index, Iterator) else index
        divisible = self._batched or is_cut_set(index) or isinstance(index, list)
        if self._options.exclude and self.dataset is not None and not is_cut_set(index):
            asked = list(index) if divisible else [index]
            kept = [each for each in asked if not self._is_excluded(each)]
            excluded = len(asked) - len(kept)
            if excluded:
                index, divisible = kept, True
        if excluded and not len(index):
            return Loading(None, Notes(nothing_left=True, excluded=excluded))
        with noise_replaced(
            self._allowed_noise if self._options.exclude and is_cut_set(index) else []
        ):
            batch, notes = self._fetch(index, divisible)
        return (
            Loading(batch, replace(notes, excluded=notes.excluded + excluded))
            if excluded
            else Loading(batch, notes)
        )

    def load_alone(self, index: Any) -> Any:
        """The batch of one item or cut. It raises whatever the dataset raises."""
        cut_set = sys.modules["lhotse"].CutSet if is_cut(index) else None
        return self._load_items(cut_set, True, [index]).batch

    def _fetch(self, index: Any, divisible: bool) -> Loading:
        load = partial(self._load_items, type(index) if is_cut_set(index) else None, divisible)
        items = list(index) if divisible else [index]
        try:
            batch, notes = self._load(index)
        except Exception as error:
            first = load_error(error, items)
            portable = compat.portable_error(error, self._options.raises)
        else:
            count = len(items) - notes.excluded if divisible else None
            has_index = bool(items) and self.dataset is not None
            failing = tuple(self._salvager.loaded(items[0], load)) if has_index else ()
            return Loading(batch, replace(notes, count=count, still_failing=failing))
        result, failures = self._salvager.salvage(items, load, first, self._mixers(index))
        batch, notes = (None, Notes(nothing_left=True)) if isinstance(result, LoadError) else result
        count = len(items) - notes.excluded if divisible else None
        return Loading(batch, replace(notes, count=count, failures=tuple(failures), error=portable))

    def _is_excluded(self, index: Any) -> bool:
        names, exclude = self._options.names, self._options.exclude
        return names.by_index(index).id in exclude or names.before_loading(index).id in exclude

    def _name_after_failure(self, index: Any) -> Utterance:
        """An item that failed only in the collate function can still show its own id."""
        names = self._options.names
        with suppress(Exception):
            if self._batched:
                return names.after_loading([index], self._items_at([index]))[0]
        return names.before_loading(index)

    def _mixers(self, index: Any) -> list[Any]:
        return self._all_mixers if is_cut_set(index) else []

    @cached_property
    def _all_mixers(self) -> list[Any]:
        return mixers_of(self.dataset)

    @cached_property
    def _allowed_noise(self) -> list[tuple[Any, Any]]:
        return noise_without(self._all_mixers, self._options.exclude)

    def _load_items(self, cut_set: Any, divisible: bool, items: Sequence[Any]) -> Loading:
        if cut_set is not None:
            return self._load(cut_set.from_cuts(items))
        return self._load(list(items) if divisible else items[0])

    def _load(self, index: Any) -> Loading:
        if self.dataset is None:
            return self._collate_items([object() for _ in index], index)
        if self._batched:
            return self._collate_items(list(index), self._items_at(index))
        if is_cut_set(index):
            return self._load_cuts(index)
        names, is_list = self._options.names, isinstance(index, list)
        items = tuple(Item(each, names.before_loading(each)) for each in index) if is_list else ()
        loaded = tuple(each.name for each in items) if is_list else (names.before_loading(index),)
        return Loading(self._collate(self.dataset[index]), Notes(items=items, loaded=loaded))

    def _items_at(self, indexes: Any) -> Any:
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indexes)
        return [self.dataset[each] for each in indexes]

    def _collate_items(self, indexes: list[Any], loaded: Any) -> Loading:
        # `__getitems__` may return the whole batch in any form.
        if not isinstance(loaded, list) or len(loaded) != len(indexes):
            return Loading(self._collate(loaded), Notes())
        names, exclude = self._options.names, self._options.exclude
        try:
            named = zip(indexes, names.after_loading(indexes, loaded), loaded)
            kept = [each for each in named if each[1].id not in exclude]
            # The collate function may take the items apart, so they are looked at before it.
            described = [contents.of_item(*each) for each in kept]
        except Exception as error:
            return Loading(self._collate(loaded), Notes(trouble=describe_error(error)))
        notes = Notes(excluded=len(loaded) - len(kept))
        if notes.excluded and not kept:
            return Loading(None, replace(notes, nothing_left=True))
        batch = self._collate([item for _, _, item in kept])
        items, arrays = [item for item, _ in described], [array for _, array in described]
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

    def _load_cuts(self, sampled: Any) -> Loading:
        batch, cuts = self._with_cuts(sampled)
        try:
            notes = self._describe(batch, cuts, sampled)
        except Exception as error:
            notes = Notes(trouble=describe_error(error))
        return Loading(self._collate(batch), notes)

    def _with_cuts(self, sampled: Any) -> tuple[Any, Any]:
        """The batch as the dataset makes it, and the cut of each supervision if it can be had."""
        dataset = self.dataset
        if not self._asks_for_cuts or getattr(dataset, "return_cuts", None) is not False:
            batch = dataset[sampled]
            return batch, _holder_of_cuts(batch).get("cut", _holder_of_cuts(batch).get("cuts"))
        try:
            dataset.return_cuts = True
            batch = dataset[sampled]
        except Exception as error:
            # A subclass may fail on the extra field, and that is no fault of the data.
            if not _is_raised_after_lhotse(error):
                raise
        else:
            return batch, _holder_of_cuts(batch).pop("cut", None)
        finally:
            dataset.return_cuts = False
        batch = dataset[sampled]
        self._asks_for_cuts = False
        return batch, None

    def _describe(self, batch: Any, cuts: Any, sampled: Any) -> Notes:
        if not is_lhotse_batch(batch):
            loaded = tuple(map(name_of, sampled))
            own = list(cuts) if is_cut_set(cuts) or isinstance(cuts, (list, tuple)) else []
            if own and all(map(is_cut, own)):
                names = trace_supervisions(own, range(len(own)), sampled).names
                items = tuple(contents.of_cut(c)._replace(name=n) for c, n in zip(own, names))
                by_values = [{row} for row in range(len(own))]
                return Notes(Provenance(names), items=items, by_values=by_values, loaded=loaded)
            return Notes(items=tuple(map(contents.of_cut, sampled)), loaded=loaded)
        texts = batch["supervisions"]["text"]
        rows = whole_numbers(batch["supervisions"].get("sequence_idx"))
        if rows and isinstance(cuts, (list, tuple)) and all(map(is_cut, cuts)):
            provenance = trace_supervisions(cuts, rows, sampled)
        else:
            provenance = match_texts(texts, sampled, bool(self._mixers(sampled)))
        noise = [name_of_track(t) for mix in provenance.mixes.values() for t in mix.noise]
        # Cuts are slow to pickle, so a worker sends them only if they will be looked into.
        if provenance.mixes and batch["inputs"].abs().max() <= self._options.max_abs:
            provenance = provenance._replace(mixes={})
        named = all(name.id for name in provenance.names)
        speech = provenance.names if named else map(name_of, sampled)
        return Notes(provenance, loaded=(*speech, *noise))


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
            utterances = notes.without_layout()
        elif view.ambiguous or view.malformed:
            return Fetched(batch, notes)
        else:
            utterances = notes.named(view, options.row_order, options.names.suffix)
        if not (options.exclude and any(may_be_among(options.exclude, u) for u in utterances)):
            return Fetched(
                batch, Sealed(notes, screen(batch, view), utterances.sealed(), options.layout)
            )
    return Fetched(batch, notes)


def _holder_of_cuts(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, dict):
        return {}
    supervisions = batch.get("supervisions")
    return supervisions if isinstance(supervisions, dict) and "cut" in supervisions else batch


def _is_raised_after_lhotse(error: Exception) -> bool:
    """Whether no frame of the traceback is lhotse's, so that its loading had succeeded."""
    frames = traceback.walk_tb(error.__traceback__)
    return not any(str(f.f_globals.get("__name__")).startswith("lhotse.") for f, _ in frames)
