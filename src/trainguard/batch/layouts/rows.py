"""What the layouts share: reading one utterance from each row, and telling if the sizes fit."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...incidents.findings import Utterance
from ...tree import is_cut, is_cut_set
from ..cuts.names import Provenance, name_without_sampler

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
    if all(target is None or isinstance(target, str) for target in targets):
        return Targets(targets, counts, are_texts=True, sizes=both)
    if target_lengths is None and all(isinstance(target, Sized) for target in targets):
        counts = [len(target) for target in targets]
    ids = [(whole_numbers(target) or [])[:count] or None for target, count in zip(targets, counts)]
    return Targets(ids, counts, sizes=both)


def utterances_in_rows(
    lengths: Sequence[int],
    targets: Targets,
    names: Sequence[Utterance] = (),
    starts: Sequence[int] = (),
) -> tuple[Utterance, ...]:
    """One for each length. Fields of another size, which make the batch malformed, are left out."""

    def column(values: Sequence[Any], default: Any) -> Any:
        return values if len(values) == len(lengths) else repeat(default)

    columns = column(starts, 0), lengths, column(targets.transcripts, None)
    spans = enumerate(zip(*columns, column(targets.counts, None)))
    return with_names([Utterance("", row, *span) for row, span in spans], names)


def names_from_ids(ids: Any) -> list[Utterance]:
    if isinstance(ids, (list, tuple)) and all(isinstance(each, str) for each in ids):
        return [Utterance(each, label=each) for each in ids]
    return []


def names_from_cuts(cuts: Any, provenance: Provenance | None) -> list[Utterance]:
    """For a batch with one row for each cut. The guard may have taken the cuts out again."""
    own = list(cuts) if is_cut_set(cuts) or isinstance(cuts, (list, tuple)) else []
    own = own if all(map(is_cut, own)) else []
    names = list(provenance.names if provenance else map(name_without_sampler, own))
    return [name._replace(label=cut.id) for name, cut in zip(names, own)] or names


def with_names(spans: Sequence[Utterance], names: Sequence[Utterance]) -> tuple[Utterance, ...]:
    return tuple(map(Utterance.named_as, spans, names) if len(names) == len(spans) else spans)


def disagreement(sizes: dict[str, int]) -> str | None:
    if len(set(sizes.values())) == 1:
        return None
    listed = ", ".join(f"{size} {name}" for name, size in sizes.items())
    return f"its fields disagree on the batch size: {listed}"


def could_be_lengths(lengths: Sequence[int], width: int) -> bool:
    """Whether these are the lengths of an axis so wide, even if some of them are wrong."""
    past = [length for length in lengths if length > width]
    if not past or max(past) <= width * 1.25:
        return True
    return width in lengths and len(past) * 2 <= len(lengths)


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
