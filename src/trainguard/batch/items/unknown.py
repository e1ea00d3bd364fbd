"""Gives the rows of a batch in an unknown layout the names of their items, but only with proof."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from ... import tree
from ...incidents.findings import Utterance
from .contents import Item, fields_of
from .matching import Candidates, RowOrder, by_lengths, pairs, places_by_value

_STRIDES = 2, 4


def without_layout(
    batch: Any, items: Sequence[Item], by_values: Candidates, order: RowOrder
) -> list[Utterance]:
    """Row -1 says that the order of the rows is not known. Only cuts are given without one."""
    places, lengths = _one_each(by_values, items), list[int]()
    if not places:
        candidates, lengths = _by_fields(batch, items, order)
        places = _one_each(candidates, items)
    if places:
        return [items[at].as_utterance(row) for row, at in enumerate(places)]
    cuts = [item.as_utterance(-1) for item in items if tree.is_cut(item.index)]
    return cuts or (_but_for_ties(candidates, lengths, items) if lengths else [])


def _but_for_ties(
    candidates: Candidates, lengths: list[int], items: Sequence[Item]
) -> list[Utterance]:
    """A row that several items could be goes by its place, and has the length of its rank."""
    claims = Counter(at for each in candidates for at in each)
    own = [item.as_utterance() for item in items]
    by_rank = sorted(each.length for each in own)
    size_of = dict(zip(sorted(lengths), by_rank))
    return [
        own[min(each)]._replace(row=row)
        if len(each) == 1 == claims[min(each)]
        else Utterance("", row, length=size_of[lengths[row]])
        for row, each in enumerate(candidates)
    ]


def _one_each(candidates: Candidates, items: Sequence[Item]) -> list[int]:
    places = [min(each) for each in candidates if len(each) == 1]
    return places if sorted(places) == list(range(len(items))) else []


def _by_fields(batch: Any, items: Sequence[Item], order: RowOrder) -> tuple[Candidates, list[int]]:
    """For a collate function that computes or normalises the inputs, so that no value shows.

    It also returns the rows' lengths, if they fit the items.
    """
    count = len(items)
    tensors = [t for _, t in tree.find_tensors(batch) if t.is_cpu and not t.is_nested]
    inputs = max(filter(Tensor.is_floating_point, tensors), key=Tensor.numel, default=None)
    if inputs is None or count not in inputs.shape[:2]:
        return [], []
    whole = [t for t in tensors if t.shape[:1] == (count,) and not t.is_floating_point()]
    vectors = [each.tolist() for each in whole if each.dim() == 1]
    vectors += [list(value) for _, value in fields_of(batch) if _is_column(value, count, int)]
    widths = {t.shape[-1] for t in tensors if t is not inputs and t.dim()} - {count}
    counts = [each for each in vectors if widths.intersection((max(each), sum(each)))]
    lengths = _lengths_among(vectors, inputs, counts)
    tokens = [list(map(tuple, each.tolist())) for each in whole if each.dim() == 2]
    texts = [value for _, value in fields_of(batch) if _is_column(value, count, str)]
    by_size = by_lengths(lengths, items) if lengths else []
    shown = list(
        filter(None, [by_size, *_by_texts(tokens, texts, counts if by_size else [], items)])
    )
    candidates = [set.intersection(*each) for each in zip(*shown)]
    if not (candidates and all(candidates)):
        return [], []
    return order.settle(candidates, lengths), lengths if by_size else []


def _lengths_among(vectors: list[list[int]], inputs: Tensor, counts: list[list[int]]) -> list[int]:
    """Only a vector that reaches an axis of the inputs is known to hold their lengths.

    It may be divided by the model's stride, if others are seen to be the `counts` of the tokens.
    """
    vectors = [each for each in vectors if max(each) > len(each)]
    strided = {size // stride for size in inputs.shape for stride in _STRIDES} if counts else ()
    exact = (each for each in vectors if max(each) in inputs.shape)
    divided = (each for each in vectors if max(each) in strided and each not in counts)
    return next(chain(exact, divided), [])


def _is_column(value: Any, count: int, kind: type) -> bool:
    has_rows = isinstance(value, (list, tuple)) and len(value) == count
    return has_rows and all(isinstance(each, kind) for each in value)


def _by_texts(
    tokens: list[list[tuple[int, ...]]],
    texts: list[Sequence[str]],
    counts: list[list[int]],
    items: Sequence[Item],
) -> Iterator[Candidates]:
    for key in dict.fromkeys(key for item in items for key in item.texts):
        own = [item.texts.get(key, ()) for item in items]
        if isinstance(own[0], str):
            yield from (pairs(column, own) for column in texts)
            # A tokenizer may give one token for each letter.
            yield from (pairs(each, list(map(len, own))) for each in counts if each[2:])
        else:
            yield from (_by_beginnings(rows, own) for rows in tokens)


def _by_beginnings(rows: list[tuple[int, ...]], own: Sequence[Any]) -> Candidates:
    """Padded rows show no count, so a row may be any item with whose tokens it begins."""
    places, counts = places_by_value(own), set(map(len, own))
    found = [set[int]().union(*(places.get(row[:n], ()) for n in counts)) for row in rows]
    return found if all(found) and len(set[int]().union(*found)) == len(own) else []
