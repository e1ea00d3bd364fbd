"""Builds a batch that holds only some utterances of another. The original is never changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import tree
from ..incidents.record import Ruling
from .recognise import HUGGING_FACE, LHOTSE_FEATURES
from .view import View

# What lhotse pads features with: log(1e-10).
_LOG_EPSILON = -23.025850929940457


@dataclass
class Plan:
    # The utterances to keep, in their new order.
    keep: list[int]
    clamp: bool = False
    # Give each utterance a row of its own, which starts with it.
    crop: bool = False
    drop_bare_rows: bool = False
    # Overwrite the values past this size. Only padding can still hold any.
    scrub_above: float | None = None
    # Whether the batch was tight, if its own lengths cannot tell.
    assume_tight: bool = False


def make_plan(view: View, rulings: Sequence[Ruling], max_abs: float, assume_tight: bool) -> Plan:
    """Also sets how many utterances each finding loses."""
    plan = Plan([], assume_tight=assume_tight)
    dropped: set[int] = set()
    for finding, action in rulings:
        if action not in ("repaired", "dropped"):
            continue
        if "rows_without_supervision" in finding.details:
            plan.drop_bare_rows = True
            plan.crop |= bool(finding.rows)
        elif action == "dropped":
            finding.lost = len(set(finding.rows) - dropped)
            dropped.update(finding.rows)
        plan.crop |= finding.code == "span-mismatch"
        plan.clamp |= finding.code == "bad-length"
        if finding.code == "non-finite-input":
            plan.scrub_above = max_abs
    plan.keep = [index for index in range(len(view.lengths)) if index not in dropped]
    if plan.crop and not view.one_to_one:
        # lhotse sorts its rows by length, and k2 and packed RNNs count on it.
        plan.keep.sort(key=lambda i: -min(view.lengths[i], view.width - view.starts[i]))
    return plan


def rebuild(batch: Any, view: View, plan: Plan) -> Any:
    fields, keep = view.fields, plan.keep
    starts = [view.starts[index] for index in keep]
    lengths = [view.lengths[index] for index in keep]
    if plan.clamp or plan.crop:
        lengths = [min(length, view.width - start) for start, length in zip(starts, lengths)]
    rows = [view.rows[index] for index in keep]
    if plan.crop:
        sources, rows = rows, list(range(len(keep)))
        inputs = _cropped(view, sources, starts, lengths)
        starts = [0] * len(keep)
    else:
        bare = [] if plan.drop_bare_rows else view.bare_rows()
        sources = sorted({*rows, *bare} & set(range(view.row_count)))
        renumbered = {row: new for new, row in enumerate(sources)}
        rows = [renumbered.get(row, row) for row in rows]
        end = max(start + length for start, length in zip(starts, lengths))
        width = min(end, view.width) if end > 0 and _arrived_tight(view, plan) else view.width
        inputs = _take(view.inputs.narrow(view.time_axis, 0, width), sources, view.batch_axis)
    if plan.scrub_above is not None:
        bad = ~torch.isfinite(inputs) | (inputs.abs().double() > plan.scrub_above)
        inputs = inputs.masked_fill(bad, _padding_value(view))

    result = _select(batch, sources, view.row_count, skip=fields.per_utterance, root=True)
    if fields.per_utterance is not None:
        group = _select(batch[fields.per_utterance], keep, len(view.lengths), root=True)
        result = tree.with_children(result, {fields.per_utterance: group})
    for path, value in (
        (fields.inputs, inputs),
        (fields.lengths, lengths),
        (fields.starts, starts),
        (fields.rows, rows),
        (fields.targets, _targets(batch, view, keep)),
    ):
        if path is not None and value is not None:
            result = tree.with_value(result, path, _like(tree.get(batch, path), value))
    return result


def _arrived_tight(view: View, plan: Plan) -> bool:
    if view.kind == HUGGING_FACE:
        return False
    if plan.assume_tight and min(view.lengths) <= 0:
        return True
    return any(start + length >= view.width for start, length in zip(view.starts, view.lengths))


def _padding_value(view: View) -> float:
    return _LOG_EPSILON if view.kind == LHOTSE_FEATURES else 0.0


def _cropped(view: View, rows: list[int], starts: list[int], lengths: list[int]) -> Tensor:
    shape = list(view.inputs.shape)
    shape[view.batch_axis], shape[view.time_axis] = len(rows), max(*lengths, 1)
    cropped = view.inputs.new_full(shape, _padding_value(view))
    source, target = view.by_row_and_time(view.inputs), view.by_row_and_time(cropped)
    for new, (row, start, length) in enumerate(zip(rows, starts, lengths)):
        # A fault that the user only logs may still be here.
        if length > 0 and start >= 0 and 0 <= row < view.row_count:
            target[new, :length] = source[row, start : start + length]
    return cropped


def _targets(batch: Any, view: View, keep: list[int]) -> Tensor | None:
    """The new targets, if they need more than a choice of rows."""
    if view.fields.targets is None or not view.token_counts:
        return None
    targets = tree.get(batch, view.fields.targets)
    if not isinstance(targets, Tensor):
        return None
    if targets.dim() == 1:
        parts = targets.split(list(view.token_counts))
        return torch.cat([parts[index] for index in keep])
    if view.kind != HUGGING_FACE and max(view.token_counts) >= targets.shape[1]:
        targets = targets[:, : max(0, *(view.token_counts[index] for index in keep))]
    return _take(targets, keep)


def _select(node: Any, picks: list[int], size: int, skip: Any = None, root: bool = False) -> Any:
    """Filter whatever has `size` entries, at any depth, and keep the rest."""
    if isinstance(node, Tensor):
        fits = node.dim() > 0 and node.shape[0] == size
        return tree.pinned_like(_take(node, picks), node) if fits else node
    if isinstance(node, np.ndarray):
        return node[picks] if node.ndim > 0 and len(node) == size else node
    if tree.is_lhotse(node) and hasattr(node, "from_cuts"):
        cuts = list(node)
        return node.from_cuts([cuts[pick] for pick in picks]) if len(cuts) == size else node
    if not root and type(node) in (list, tuple) and len(node) == size:
        columns = all(isinstance(i, Tensor) and i.shape[:1] == (size,) for i in node)
        # A pair such as (features, lengths) in a batch of two is not a list of rows.
        if not (columns and isinstance(node, tuple)):
            return type(node)(node[pick] for pick in picks)
    items = tree.children(node, root)
    if items is None:
        return node
    skipped = skip is not None and isinstance(node, Mapping)
    return tree.with_children(
        node, {k: _select(v, picks, size) for k, v in items if not (skipped and k == skip)}
    )


def _take(tensor: Tensor, picks: list[int], axis: int = 0) -> Tensor:
    return tensor.index_select(axis, torch.tensor(picks, dtype=torch.long, device=tensor.device))


def _like(old: Any, new: Any) -> Any:
    if isinstance(old, Tensor):
        return tree.pinned_like(new if isinstance(new, Tensor) else old.new_tensor(new), old)
    return np.asarray(new, old.dtype) if isinstance(old, np.ndarray) else type(old)(new)
