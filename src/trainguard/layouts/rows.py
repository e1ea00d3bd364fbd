"""What the layouts share: reading one utterance from each row, and telling if the sizes fit."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from functools import partial
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batch.cuts.names import Provenance, name_without_sampler
from ..batch.utterances import Columns, Utterances, from_columns
from ..incidents.findings import Utterance
from ..tree import are_cuts, is_cut_set

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Targets(NamedTuple):
    """Empty lists stand for what the batch does not hold."""

    transcripts: Sequence[Any] = ()
    counts: Sequence[int] = ()
    width: int | None = None
    are_texts: bool = False
    # The batch size by each field, under that field's name in a message.
    sizes: tuple[tuple[str, int], ...] = ()
    malformed: str | None = None


def read_targets(targets: Any, target_lengths: Any) -> Targets:
    counts = whole_numbers(target_lengths) or []
    sizes = () if target_lengths is None else (("target lengths", len(counts)),)
    if isinstance(targets, Tensor) and targets.dim() == 1 and target_lengths is not None:
        if sum(counts) != len(targets) or min(counts, default=0) < 0:
            why = f"the target lengths do not add up to its {len(targets)} tokens"
            return Targets(counts=counts, sizes=sizes, malformed=why)
        flat = targets.tolist()
        rows = [flat[end - count : end] for end, count in zip(accumulate(counts), counts)]
        return Targets(rows, counts, sizes=sizes)
    if isinstance(targets, Tensor) and targets.dim() > 0:
        padded = targets.tolist() if counts and is_whole(targets, (2,)) else []
        rows = [row[: max(count, 0)] for row, count in zip(padded, counts)]
        width = targets.shape[1] if targets.dim() > 1 else None
        return Targets(rows, counts, width, sizes=(*sizes, ("targets", len(targets))))
    if not isinstance(targets, (list, tuple)):
        return Targets(counts=counts, sizes=sizes)
    both = (*sizes, ("targets", len(targets)))
    if all(map(isinstance, targets, repeat((str, type(None))))):
        return Targets(list(targets), counts, are_texts=True, sizes=both)
    if target_lengths is None and all(isinstance(target, Sized) for target in targets):
        counts = [len(target) for target in targets]
    ids = [(whole_numbers(target) or [])[:count] or None for target, count in zip(targets, counts)]
    return Targets(ids, counts, sizes=both)


def utterances_in_rows(
    lengths: Sequence[int], targets: Targets, ids: Sequence[str] = (), starts: Sequence[int] = ()
) -> Utterances:
    columns = Columns(lengths, targets.transcripts, targets.counts, starts, labels=ids)
    return from_columns(columns, partial(_named, ids) if ids else None)


def _named(ids: Sequence[str]) -> list[Utterance]:
    return list(map(Utterance, ids))


def ids_in(value: Any) -> list[str]:
    is_ids = isinstance(value, (list, tuple)) and all(map(isinstance, value, repeat(str)))
    return list(value) if is_ids else []


def utterances_of_cuts(
    lengths: Sequence[int], targets: Targets, cuts: Any, provenance: Provenance | None
) -> Utterances:
    """For a batch with one row for each cut. The guard may have taken the cuts out again."""
    own = list(cuts) if isinstance(cuts, (list, tuple)) or is_cut_set(cuts) else []
    own = own if are_cuts(own) else []
    labels = [cut.id for cut in own]
    columns = Columns(lengths, targets.transcripts, targets.counts, labels=labels)
    if provenance is not None:
        return from_columns(columns, partial(tuple, provenance.names))
    return from_columns(columns, lambda: list(map(name_without_sampler, own)), own)


def disagreement(sizes: dict[str, int]) -> str | None:
    if len(set(sizes.values())) == 1:
        return None
    listed = ", ".join(f"{size} {name}" for name, size in sizes.items())
    return f"its fields disagree on the batch size: {listed}"


def could_be_lengths(lengths: Sequence[int], width: int) -> bool:
    """Whether these are the lengths of an axis so wide, even if some of them are wrong."""
    if not lengths or max(lengths) <= width * 1.25:
        return True
    return width in lengths and sum(length > width for length in lengths) * 2 <= len(lengths)


def time_may_be_last(lengths: Sequence[int], inputs: Tensor) -> bool:
    """Whether the lengths fit the last of three axes better than they fit the middle one."""
    _, middle, last = inputs.shape
    longest = max(lengths, default=0)
    if longest <= middle:
        return middle != longest == last
    return sum(length > last for length in lengths) < sum(length > middle for length in lengths)


def whole_numbers(value: Any) -> list[int] | None:
    numbers = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(numbers, (list, tuple)) and set(map(type, numbers)) <= {int}:
        return list(numbers)
    return None


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def is_whole(value: Any, ranks: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.dim() in ranks and value.dtype in _INTEGERS
