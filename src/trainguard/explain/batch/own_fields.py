"""Slices the fields that a user has added to a batch in a known layout, after a drop."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from ... import tree
from ...layouts.view import BatchView
from ...watch.loader.plan import BatchPlan
from ..rows.slicing import Slicer, UnknownOrder
from .companions import companions_of_targets

_SLACK = 2


def own_fields(
    batch: Any,
    view: BatchView,
    keep: list[int],
    plan: BatchPlan,
    timed: Collection[tree.Path],
    is_trimmed: bool,
) -> dict[tree.Path, Any]:
    """Their values for the utterances to `keep`. What is `timed` as the inputs is the caller's."""
    count, fields = len(view.utterances), view.fields
    if count == view.row_count and not view.one_to_one:
        # Nothing shows whether a field follows the rows or the utterances.
        return {}
    slicer = Slicer(batch, count, plan.fields.samples)
    # What the layout mends itself has its rows on the first axis, also if it is square.
    known = {*fields, (fields.per_utterance, "text"), *timed, *zip(view.kind.mends or ())}
    new = {path: tree.get(batch, path) for path in slicer.left_alone() if path not in known}
    if keep == list(range(count)):
        return new
    if view.one_to_one and slicer.would_go_stale(known):
        raise UnknownOrder("a field of integers does not follow the rows")
    beside_targets, frames = companions_of_targets(batch, view), view.utterances.columns.lengths

    def keeps_width(path: tree.Path, lengths: Sequence[int]) -> bool:
        return path in beside_targets or (not is_trimmed and _are_in_step(lengths, frames))

    return new | slicer.changes(keep, known, keeps_width)


def _are_in_step(lengths: Sequence[int], frames: Sequence[int]) -> bool:
    """Whether both measure the audio, at whatever rates. A convolution takes a few frames off."""
    coarse, fine = sorted((lengths, frames), key=max)
    ratio = max(coarse) / max(*fine, 1)
    return all(abs(few - many * ratio) <= _SLACK for few, many in zip(coarse, fine))
