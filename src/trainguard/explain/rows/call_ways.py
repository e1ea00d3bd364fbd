"""The ways to take rows out of a call: from one of its batches, or from all its arguments."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain, cycle, islice, product
from typing import Any, NamedTuple

from ... import tree
from ...failures import unless_fatal
from ...incidents.findings import Utterance
from ...watch.loader.fields import RowFields
from ...watch.loss.call import Call
from ..loss.kept import (
    can_drop_rows,
    collates_alike,
    has_doubtful_rows,
    plan_of,
    with_batch,
    with_each_first,
    with_first_batch_of,
    with_rows,
)
from .search import parts_of
from .ways import Way, ways_for, ways_for_arguments

_MOST_PARTS = 8


class CallWay(NamedTuple):
    # Its first batch is the one that loses rows.
    call: Call
    names: Sequence[Utterance]
    pick: Any
    is_by_row: bool


def has_rows(call: Call) -> bool:
    """Whether some rows could be taken out of it. If not, no trial is of any use."""
    return any(len(way.names) > 1 for way in ways_of(call))


def without_rows(call: Call, rows: Collection[int]) -> Iterator[Call]:
    """The call without these rows. A way that takes them out of every argument comes first."""
    for _, names, pick, is_by_row in reversed(list(ways_of(call))):
        held = call.batches[0].utterances
        ids = [each.id for each in names]
        if is_by_row and len(names) == len(held):
            yield pick([row for row in range(len(names)) if row not in rows])
        elif len(set(ids)) == len(held) and set(ids) == {each.id for each in held}:
            yield pick([ids.index(each.id) for row, each in enumerate(held) if row not in rows])


def ways_of(call: Call) -> Iterator[CallWay]:
    return chain.from_iterable(map(ways_of_first, with_each_first(call)))


def ways_of_first(call: Call) -> Iterator[CallWay]:
    (batch, *others), plan = call.batches, call.plan
    if (batch.rivals and not batch.in_order) or has_doubtful_rows(call):
        return
    if can_drop_rows(call):
        pick = partial(with_rows, call, may_collate=collates_alike(call))
        yield CallWay(call, batch.utterances, pick, True)
    elif batch.path is not None:
        node, fields = call.kept.get(batch.path), plan_of(call, batch).fields
        is_intact = call.is_intact or batch.is_whole
        for way in ways_for(node, batch.info, batch.utterances, fields, is_intact=is_intact):
            yield CallWay(call, way.names, _in_call(call, way), way.is_by_row)
    if not others and any(
        tree.find_tensors(v) for path, v in call.kept.each() if path != (batch.path or ())[:2]
    ):
        yield from _of_arguments(call, plan.fields)


def with_parts_of_others(call: Call) -> Iterator[Call]:
    """In each batch but the first, a half or a quarter of the rows takes the place of all."""
    others = list(with_each_first(call))[1:]
    ways = [way for each in others for way in islice(ways_of_first(each), 1)]
    parts = [[rows for rows in parts_of(len(way.names)) if rows] for way in ways]
    # Halves come first, since one of them lacks a batch's only bad row.
    every = chain(product(*(each[:2] for each in parts)), zip(*(each[2:] for each in parts)))
    for choice in islice(every, _MOST_PARTS if ways else 0):
        part = call
        for way, rows in zip(ways, choice):
            made = unless_fatal(way.pick, list(islice(cycle(rows), len(way.names))))
            part = with_first_batch_of(part, made) if made else part
        yield part


def _in_call(call: Call, way: Way) -> Any:
    return lambda keep: with_batch(call, way.pick(keep))


def _of_arguments(call: Call, fields: RowFields) -> Iterator[CallWay]:
    # A dict that the function fills for its caller has rows only from the first run.
    state = call.before.saved.items() if call.before else ()
    filled = {path[0] for path, each in state if not path[1:] and each.kind == "table"}
    batch, given = call.batches[0], {p: v for p, v in call.kept.each() if p not in filled}

    def pick(way: Way, keep: list[int]) -> Call:
        checked, other = way.pick(keep), call.again()
        other.kept = other.kept.with_values(checked.batch)
        other.batches, other.unwanted = (batch._replace(utterances=checked.utterances),), ()
        return other

    for way in ways_for_arguments(given, batch, fields):
        yield CallWay(call, way.names, lambda keep, way=way: pick(way, keep), True)
