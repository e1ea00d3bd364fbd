"""The ways to make a batch of some rows of another whose layout is not known, the best first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ... import tree
from ...batch.utterances import NO_UTTERANCES, Utterances
from ...compat.tensors import same_values
from ...failures import unless_fatal
from ...incidents.findings import Utterance
from ...layouts.huggingface import has_row_without_clip
from ...watch.batch_info import BatchInfo, CallBatch
from ...watch.loader.checked import Checked
from ...watch.loader.fields import RowFields, count_rows
from ...watch.loader.screen import has_nan
from .slicing import Slicer


class Way(NamedTuple):
    # One for each row, in the order that `pick` goes by.
    names: Sequence[Utterance]
    pick: Callable[[list[int]], Checked]
    # If not, they are items, which the collate function may sort and the dataset may change.
    is_by_row: bool = True


def ways_for_arguments(
    given: dict[tree.Path, Any], batch: CallBatch, fields: RowFields
) -> Iterator[Way]:
    """For tensors that come one by one, or beside the batch. They all lose their rows at once."""
    held = batch.utterances if batch.in_order else NO_UTTERANCES
    return ways_for(given, batch.info, held, fields, may_collate=False)


def ways_for(
    batch: Any,
    info: BatchInfo,
    held: Sequence[Utterance],
    fields: RowFields,
    may_collate: bool = True,
    is_intact: bool = True,
) -> Iterator[Way]:
    """`held` are the batch's utterances, if its items have shown which row each is.

    It `is_intact` if it is known to be as its loader gave it.
    """
    items = info.items() if may_collate and info.items is not None else None
    items = items.among(held) if items is not None and info.lost else items
    rows = len(held) or count_rows(batch)
    if (
        items is not None
        and len(items.names) > 1
        # A file that failed to load, or a row that another function dropped, leaves it whole.
        and (not info.lost or len(items.names) == rows)
        and (is_intact or unless_fatal(_loads_alike, items, batch))
    ):
        keyed = _with_keys(items.names, held)
        yield Way(keyed, partial(_collated_again, items, held, batch), False)
        is_intact = True
    in_order = [each.row for each in held] == list(range(len(held)))
    slicer = Slicer(batch, rows, fields.samples)
    tensors = (
        pair for pair in tree.find_tensors(batch) if pair[1].dim() > 1 or _is_in_list(pair[0])
    )
    floats = [(t.is_floating_point(), t.numel(), path) for path, t in tensors]
    # The inputs must be among what is sliced. They are the largest floats, or else tokens.
    largest = max(floats, key=lambda each: each[:2], default=(False, 0, ()))[2]
    if slicer.rows < 2 or not slicer.covers(largest) or has_row_without_clip(batch):
        return
    if slicer.would_go_stale():
        return
    # The loop may have sorted the rows, and then only the batch's own ids can name them.
    in_order &= is_intact or slicer.ids() == [each.id for each in held]
    names = list(held) if held and in_order else _names_by_row(slicer, info, is_intact)

    def pick(keep: list[int]) -> Checked:
        kept = [names[row]._replace(row=at) for at, row in enumerate(keep)]
        return Checked(slicer.pick(keep), Utterances.of(kept if held and in_order else ()))

    yield Way(names, pick)


def collated_to_size(
    good: Checked, info: BatchInfo, fields: RowFields, rows: int
) -> Checked | None:
    """So many rows of a good batch's items. One of text alone may make no batch by itself."""
    way = next(ways_for(good.batch, info, good.utterances, fields), None)
    has = len(way.names) if way and not way.is_by_row else 0
    picks = ([(first + row) % has for row in range(rows)] for first in range(has))
    made = (unless_fatal(way.pick, each) for each in picks) if way else ()
    return next((each for each in made if each and not has_nan(each.batch)), None)


def _is_in_list(path: tree.Path) -> bool:
    return len(path) > 1 and isinstance(path[-1], int)


def _names_by_row(slicer: Slicer, info: BatchInfo, is_intact: bool) -> list[Utterance]:
    ids = slicer.ids()
    if ids:
        return [Utterance(name, row) for row, name in enumerate(ids)]
    words = f"{info.name} row {{}}" if not info.lost else "row {} of what is left of the batch"
    words = words if is_intact else "row {} of the loss function's batch"
    return [
        Utterance(words.format(r), r, positional=True, proven=is_intact and not info.lost)
        for r in range(slicer.rows)
    ]


def _loads_alike(items: Any, batch: Any) -> bool:
    """If not, the loop may have changed the batch, and a new one would lack that change."""
    return are_alike(_collated_again(items, (), batch, list(range(len(items.names)))).batch, batch)


def are_alike(new: Any, batch: Any) -> bool:
    ours, theirs = tree.tensors(new), tree.tensors(batch)
    same = (a.shape == b.shape and same_values(a, b) for a, b in zip(ours, theirs))
    return len(ours) == len(theirs) and all(same)


def _collated_again(items: Any, held: Sequence[Utterance], like: Any, keep: list[int]) -> Checked:
    loaded = items.load(keep)
    if {type(loaded.batch), type(like)} == {list, tuple}:
        # A loop moves a tuple in a list comprehension.
        loaded = loaded._replace(batch=type(like)(loaded.batch))
    old, new = ({_field_of(at) for at, _ in tree.find_tensors(b)} for b in (like, loaded.batch))
    # Some of the items may give fewer fields than all do, as rows of text alone give no audio.
    is_part = new < old and len(set(keep)) < len(items.names)
    if type(loaded.batch) is not type(like) or not (old <= new or is_part):
        raise LookupError("the loop has changed this batch")
    named = Utterances.of(_with_keys(loaded.utterances, held))
    return Checked(placed_like(loaded.batch, like), named)


def placed_like(batch: Any, like: Any) -> Any:
    """A batch may have been pinned, moved or cast, and one that replaces it goes the same way."""
    old = dict(tree.find_tensors(like))
    for path, tensor in list(tree.find_tensors(batch)):
        moved: Tensor = tensor.to(old[path].device, old[path].dtype) if path in old else tensor
        batch = tree.with_value(batch, path, tree.pinned_like(moved, old.get(path, moved)))
    return batch


def _with_keys(named: Sequence[Utterance], held: Sequence[Utterance]) -> list[Utterance]:
    """By its key, a row that two functions drop is lost once."""
    keys = {each.id: each.key for each in held}
    return [each._replace(key=keys.get(each.id)) for each in named]


def _field_of(path: tree.Path) -> tree.Path:
    """A list with an entry for each row has fewer of them now, so places in it do not count."""
    return tuple(key for key in path if not isinstance(key, int))
