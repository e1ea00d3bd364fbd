"""The cuts that a lhotse sampler asks for: one `CutSet`, or from `ZipSampler` a tuple of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...tree import is_cut_set


def is_zipped(index: Any) -> bool:
    return isinstance(index, tuple) and bool(index) and all(map(is_cut_set, index))


def cuts_in(index: Any) -> list[Any] | None:
    """`None` if `index` is not made of cuts."""
    if is_cut_set(index):
        return list(index)
    return [cut for cuts in index for cut in cuts] if is_zipped(index) else None


def with_cuts(index: Any, cuts: Sequence[Any]) -> Any:
    """`cuts` has one entry for each of `cuts_in(index)`, and `None` leaves that one out."""
    entries = iter(cuts)

    def rebuilt(old: Any) -> Any:
        return old.from_cuts([new for _, new in zip(old, entries) if new is not None])

    return tuple(map(rebuilt, index)) if is_zipped(index) else rebuilt(index)
