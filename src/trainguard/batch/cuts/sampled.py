"""The cuts that a lhotse sampler asks for: one `CutSet`, or a tuple of them.

The sets of `ZipSampler` have nothing to do with each other. Those of a paired sampler hold a source
and its target at each place, so there the pair is the utterance, and goes by its first cut.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from ...tree import is_cut, is_cut_set


class Pairs(tuple[Any, ...]):
    """Sets of cuts that are paired whatever their ids, or the cuts at one place of such sets."""


def is_zipped(index: Any) -> bool:
    return isinstance(index, tuple) and bool(index) and all(map(is_cut_set, index))


def is_paired(index: Any) -> bool:
    if not is_zipped(index):
        return False
    return isinstance(index, Pairs) or len({tuple(cut.id for cut in cuts) for cuts in index}) == 1


def cuts_in(index: Any) -> list[Any] | None:
    """`None` if `index` is not made of cuts."""
    if is_cut_set(index):
        return list(index)
    if not is_zipped(index):
        return None
    return [cut for cuts in (index[:1] if is_paired(index) else index) for cut in cuts]


def with_cuts(index: Any, cuts: Sequence[Any]) -> Any:
    """`cuts` has one entry for each of `cuts_in(index)`, and `None` leaves that one out."""
    entries = iter(cuts)

    def rebuilt(old: Any) -> Any:
        return old.from_cuts([new for _, new in zip(old, entries) if new is not None])

    def partners(old: Any) -> Any:
        return old.from_cuts([own for own, new in zip(old, cuts) if new is not None])

    if is_paired(index):
        return Pairs((rebuilt(index[0]), *map(partners, index[1:])))
    return tuple(map(rebuilt, index)) if is_zipped(index) else rebuilt(index)


def as_sampled(items: Sequence[Any]) -> Any:
    """What a sampler gives for these cuts, or pairs of cuts. It is `None` for any other items."""
    first = items[0]
    if is_cut(first):
        return sys.modules["lhotse"].CutSet.from_cuts(items)
    return Pairs(map(as_sampled, zip(*items))) if isinstance(first, Pairs) else None
