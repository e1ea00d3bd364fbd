"""Gives each row of a batch the name of its item, but only with proof."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ...incidents.findings import Utterance
from ...layouts.view import BatchView, frames_of
from .contents import Item

# The windows of a feature extractor make a length differ from a fixed share of the samples.
_LENGTH_SLACK = 3
# A collate function may add so many special tokens.
_MOST_ADDED = 2
# A batch shows that its rows are in place if a shuffle would look so less often than this.
_BY_CHANCE = 1e-3
Candidates = list[set[int]]


class Unmatched(NamedTuple):
    """For a row that several items could be."""

    items: tuple[Item, ...]
    # A few of the row's values.
    samples: Any


class RowOrder:
    """Learns whether the collate function of one loader keeps the order of the items."""

    def __init__(self) -> None:
        self._has_kept = self._has_moved = False

    def settle(self, candidates: Candidates, *keys: list[int]) -> Candidates:
        """Rows that nothing else tells apart are in place if rows that could move never have.

        `keys` are the numbers by which the rows may have been sorted.
        """
        self._has_moved |= any(row not in each for row, each in enumerate(candidates))
        if not self._has_kept and not self._has_moved:
            by_chance = prod(len(each) / len(candidates) for each in candidates)
            is_sorted = any(k in (sorted(k), sorted(k)[::-1]) and len(set(k)) > 1 for k in keys)
            self._has_kept = by_chance < _BY_CHANCE and not is_sorted
        keeps = self._has_kept and not self._has_moved
        return [{row} for row in range(len(candidates))] if keeps else candidates


def named_rows(
    view: BatchView, items: Sequence[Item], by_values: Candidates, order: RowOrder
) -> list[Utterance]:
    rows, everything = view.utterances, set(range(len(items)))
    candidates = by_values if len(by_values) == len(rows) else [everything] * len(rows)
    if len(rows) == len(items):
        lengths = [each.length for each in rows]
        if any(len(each) != 1 for each in candidates):
            for more in (*_by_transcripts(rows, items), by_lengths(lengths, items)):
                candidates = [a & b for a, b in zip(candidates, more)] if more else candidates
        candidates = order.settle(candidates, lengths, [each.token_count or 0 for each in rows])
    names = [{items[at].name.id for at in each} for each in candidates]
    # An item that more rows claim than the sampler asked for proves none of them.
    claims = Counter(next(iter(each)) for each in names if len(each) == 1)
    doubted = claims - Counter(item.name.id for item in items) if len(items) > 1 else Counter()
    joined = _joined(view, items, by_values) if len(by_values) == len(rows) > 1 else ()
    frames, named = None, []
    for index, (row, own, places) in enumerate(zip(rows, names, candidates)):
        if len(own) == 1 and not doubted.keys() & own and index not in joined:
            name = items[min(places)].name
            # An item may be a whole batch, and quarantining it would cost its good rows too.
            named.append(row.named_as(_row_of(name, index) if rows[1:] and not items[1:] else name))
            continue
        frames = frames or (frames_of(view) if view.inputs.is_cpu else {})
        among = tuple(items[at] for at in sorted(places if len(own) > 1 else everything))
        named.append(row._replace(among=Unmatched(among, _samples(frames.get(index)))))
    return named


def _joined(view: BatchView, items: Sequence[Item], by_values: Candidates) -> list[int]:
    """The rows that begin with an item's values, and are long enough to hold another item too."""
    lengths = view.utterances.columns.lengths
    # Lengths that are all alike may count the padding.
    if view.lengths_guessed or min(lengths) == max(lengths):
        return []
    own = [max(i.shape, default=0) if i.time_axis is None else i.shape[i.time_axis] for i in items]
    shortest = min(filter(None, own), default=1)
    return [
        row
        for row, places in enumerate(by_values)
        if lengths[row] >= shortest + max(map(own.__getitem__, places), default=0)
    ]


def _row_of(item: Utterance, row: int) -> Utterance:
    return Utterance(f"{item.id} row {row}", positional=True)


def _by_transcripts(rows: Sequence[Utterance], items: Sequence[Item]) -> Iterator[Candidates]:
    shown: list[Any] = [each.transcript for each in rows]
    shown = [tuple(each) if isinstance(each, list) else each for each in shown]
    if not all(isinstance(each, (str, tuple)) for each in shown):
        return
    for key in dict.fromkeys(key for item in items for key in item.texts):
        own = [item.texts.get(key, ()) for item in items]
        # Whisper's collator cuts the first token off.
        same = pairs(shown, own) or pairs(shown, [each[1:] for each in own])
        yield same
        if not same and isinstance(own[0], str) and isinstance(shown[0], tuple):
            added, counts = min(map(len, shown)) - min(map(len, own)), list(map(len, shown))
            if 0 <= added <= _MOST_ADDED:
                yield pairs(counts, [len(each) + added for each in own])


def pairs(shown: Sequence[Any], own: Sequence[Any]) -> Candidates:
    """It is empty unless the rows, in some order, show exactly what the items held."""
    if Counter(shown) != Counter(own):
        return []
    places = places_by_value(own)
    return [places[each] for each in shown]


def places_by_value(values: Sequence[Any]) -> dict[Any, set[int]]:
    places: dict[Any, set[int]] = {}
    for at, each in enumerate(values):
        places.setdefault(each, set()).add(at)
    return places


def by_lengths(shown: Sequence[int], items: Sequence[Item]) -> Candidates:
    lengths = np.array(shown, float)
    sizes = np.array([prod(item.shape) for item in items], float)
    expected = sizes * lengths.max() / max(sizes.max(), 1)
    if np.abs(np.sort(expected) - np.sort(lengths)).max() > _LENGTH_SLACK:
        return []
    # If one rate gives every length exactly, the order of the sizes tells each item's length.
    by_rank = np.sort(lengths)[np.argsort(np.argsort(sizes))]
    line = np.interp(sizes, [sizes.min(), sizes.max()], [lengths.min(), lengths.max()])
    is_exact = np.abs(line - by_rank).max() < 1 and len(set(zip(sizes, by_rank))) == len(set(sizes))
    if is_exact and len(set(lengths)) > 2:
        near = lengths[:, None] == by_rank
    else:
        near = np.abs(lengths[:, None] - expected) <= _LENGTH_SLACK
    return [set(np.flatnonzero(each).tolist()) for each in near]


def _samples(frames: Any) -> Any:
    """They are from the first half, which the padding of a batch cannot have changed."""
    if frames is None or not frames.size:
        return np.empty(0)
    picked = frames[[0, len(frames) // 8, len(frames) // 4, len(frames) // 2]]
    return picked.reshape(4, -1)[:, :4].astype(float).flatten()


def by_loading_alone(row: Utterance, view_of: Callable[[Item], BatchView | None]) -> Utterance:
    """After a fault: the row with the name of the one item that, collated alone, is like it."""
    items, samples = row.among
    alone = [(item, view_of(item)) for item in {each.name.id: each for each in items}.values()]
    views = [(item, view) for item, view in alone if view and len(view.utterances) == 1]
    if len(views) < len(alone):
        return row

    def same_values(view: BatchView) -> bool:
        own = _samples(frames_of(view).get(0))
        return own.shape == samples.shape and np.allclose(own, samples, 1e-4, 1e-6, equal_nan=True)

    if row.transcript is not None:
        views = [pair for pair in views if pair[1].utterances[0].transcript == row.transcript]
    if len(views) > 1 or row.transcript is None:
        # Lengths alone prove nothing here, since a dataset may crop or stretch at random.
        views = [pair for pair in views if same_values(pair[1])]
    if len(views) > 1:
        views = [pair for pair in views if pair[1].utterances[0].length == row.length]
    if len(views) != 1:
        return row
    name = views[0][0].name
    return row.named_as(name._replace(key=row.key))
