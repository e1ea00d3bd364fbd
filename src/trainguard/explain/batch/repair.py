"""Builds a batch that holds only some utterances of another. The original is never changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import tree
from ...incidents.findings import Finding
from ...layouts.view import BatchView
from ...watch.loader.plan import BatchPlan
from .companions import (
    Companion,
    companions_of,
    companions_of_targets,
    has_companion_of_width,
    has_subsampled_companion,
)
from .own_fields import own_fields
from .select import like, select, take


class Repair(NamedTuple):
    # The utterances to keep, in their new order. One may come several times.
    keep: list[int]
    clamp: bool = False
    # Give each utterance a row of its own, which starts with it.
    crop: bool = False
    drop_unsupervised: bool = False
    # Overwrite the values past this size. Only the padding can still hold any.
    scrub_above: float | None = None


def plan_repair(view: BatchView, findings: Sequence[Finding], max_abs: float, fill: bool) -> Repair:
    """With `fill`, each dropped utterance is replaced by a copy of its nearest good neighbour."""
    acted = [finding for finding in findings if finding.action in ("repaired", "dropped")]
    pairing = [finding for finding in acted if "rows_without_supervision" in finding.details]
    dropped = {row for f in acted if f.action == "dropped" and f not in pairing for row in f.rows}
    codes = {finding.code for finding in acted}
    crop = "span-mismatch" in codes or any(finding.rows for finding in pairing)
    every = range(len(view.utterances))
    keep = [index for index in every if index not in dropped]
    if fill and keep:
        keep = [min(keep, key=lambda good: abs(good - index)) for index in every]
    if crop and not view.one_to_one:
        # lhotse sorts its rows by length, and k2 and packed RNNs count on it.
        spans = view.utterances
        keep.sort(key=lambda i: -min(spans[i].length, view.width - spans[i].start))
    scrub_above = max_abs if "non-finite-input" in codes else None
    return Repair(keep, "bad-length" in codes, crop, bool(pairing), scrub_above)


def rebuild(batch: Any, view: BatchView, repair: Repair, plan: BatchPlan) -> Any:
    fields, kept = view.fields, [view.utterances[index] for index in repair.keep]
    starts, lengths = [each.start for each in kept], [each.length for each in kept]
    if repair.clamp or repair.crop:
        lengths = [min(length, view.width - start) for start, length in zip(starts, lengths)]
    # `sources` are the old rows that the new batch is made of, and `rows` is its `sequence_idx`.
    sources, rows = [each.row for each in kept], list(range(len(kept)))
    if not repair.crop and not view.one_to_one:
        empty = [] if repair.drop_unsupervised else view.unsupervised_rows()
        old_rows, sources = sources, sorted({*sources, *empty} & set(range(view.row_count)))
        rows = [sources.index(row) if row in sources else row for row in old_rows]

    inputs = Companion(fields.inputs, view.inputs, view.batch_axis, (view.time_axis,))
    timed = [inputs, *companions_of(batch, view, plan.first(view))]
    if repair.crop:
        spans = list(zip(sources, starts, lengths))
        tensors = [_cropped(each, spans, view.kind.padding, each is inputs) for each in timed]
        starts, is_trimmed = [0] * len(kept), True
    else:
        end = max(start + length for start, length in zip(starts, lengths))
        margin = _margin(batch, view, plan)
        width = view.width if margin is None or end <= 0 else min(end + margin, view.width)
        tensors, is_trimmed = [_trimmed(each, sources, width) for each in timed], margin == 0
    if repair.scrub_above is not None:
        bad = ~torch.isfinite(tensors[0]) | (tensors[0].abs().double() > repair.scrub_above)
        tensors[0] = tensors[0].masked_fill(bad, view.kind.padding)

    result = select(batch, sources, view.row_count, skip=fields.per_utterance)
    if fields.per_utterance is not None:
        group = select(batch[fields.per_utterance], repair.keep, len(view.utterances))
        result = tree.with_children(result, {fields.per_utterance: group})
    paths = [each.path for each in timed]
    for own, value in own_fields(batch, view, repair.keep, plan, paths, is_trimmed).items():
        result = tree.with_value(result, own, value)
    for path, value in (
        *zip(paths, tensors),
        (fields.lengths, lengths),
        (fields.starts, starts),
        (fields.rows, rows),
        (fields.targets, _targets(batch, view, repair.keep)),
    ):
        if path is not None and value is not None:
            result = tree.with_value(result, path, like(tree.get(batch, path), value))
    return view.after_repair(result, batch) if view.after_repair else result


def _margin(batch: Any, view: BatchView, plan: BatchPlan) -> int | None:
    """The frames to keep past the longest row, or `None` for all. Recipes may assert the width."""
    if not view.kind.trims or has_subsampled_companion(batch, view):
        return None
    # Lengths that are past the width and fit another axis are those of that one, as for features.
    if view.longest > view.width and view.longest in view.inputs.shape[1:]:
        return None
    # A length of zero may be the longest row's, and then only earlier batches can tell.
    if plan.padded_to_longest and min(each.length for each in view.utterances) <= 0:
        return 0
    margin = max(view.width - max(each.start + each.length for each in view.utterances), 0)
    is_usual = margin == plan.margin() and not has_companion_of_width(batch, view, view.longest)
    return margin if is_usual or not margin else None


def _trimmed(timed: Companion, rows: list[int], width: int) -> Tensor:
    tensor = timed.tensor
    for axis in timed.time_axes:
        tensor = tensor.narrow(axis, 0, width)
    return take(tensor, rows, timed.batch_axis)


def _cropped(
    timed: Companion, spans: list[tuple[int, int, int]], padding: float, is_inputs: bool
) -> Tensor:
    shape, batch_axis = list(timed.tensor.shape), timed.batch_axis
    shape[batch_axis] = len(spans)
    for axis in timed.time_axes:
        shape[axis] = max(1, *(length for _, _, length in spans))
    cropped = timed.tensor.new_full(shape, padding if is_inputs else 0)
    for new, (row, start, length) in enumerate(spans):
        # A fault that the user only logs may still be here.
        if length <= 0 or start < 0 or not 0 <= row < timed.tensor.shape[batch_axis]:
            continue
        source, whole = timed.tensor.narrow(batch_axis, row, 1), cropped.narrow(batch_axis, new, 1)
        target = whole
        for axis in timed.time_axes:
            source, target = source.narrow(axis, start, length), target.narrow(axis, 0, length)
        if timed.is_mask and not is_inputs:
            # A mask marks padding by the opposite of what it holds inside an utterance.
            whole.fill_(source.flatten()[0] == 0)
        target.copy_(source)
    return cropped


def _targets(batch: Any, view: BatchView, keep: list[int]) -> Tensor | None:
    """The new targets, if they need more than a choice of rows."""
    counts = [each.token_count for each in view.utterances if each.token_count is not None]
    targets = None if view.fields.targets is None else tree.get(batch, view.fields.targets)
    if not counts or not isinstance(targets, Tensor):
        return None
    if targets.dim() == 1:
        parts = targets.split(counts)
        return torch.cat([parts[index] for index in keep])
    width = targets.shape[1]
    if view.kind.trims and max(counts) >= width and not companions_of_targets(batch, view):
        targets = targets[:, : max(0, *(counts[index] for index in keep))]
    return take(targets, keep)
