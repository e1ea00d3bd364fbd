"""Mends the result of an evaluation call, so that a lost row adds to no number in it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import tree
from ...batch.gaps import nearest_rows
from ...watch.loss.results import find_losses, with_loss
from ..batch.select import take

# The label that torch and Hugging Face ignore.
NO_TOKEN = -100
_NUMBERS = (int, float, type(None))
_SUBSAMPLING = (1, 2, 3, 4, 6, 8)
_FRAME_KEYS = "frame", "length"
_ROW_KEYS = "row", "utterance", "utts", "size", "samples", "count", "total", "num"
_WORD_KEYS = "word", "char", "token", "len", "total"


def with_blanks(
    node: Any,
    gaps: Sequence[int],
    rows: int,
    is_filled: bool,
    root: bool = True,
    with_means: bool = False,
) -> Any:
    """Whatever has an entry for each row gets `rows` of them, with NaN, -100 or `None` at `gaps`.

    It has none for the gaps so far, unless it `is_filled`. A training loop may keep statistics of
    what it gets, so `with_means` puts the other rows' mean there, or else a neighbour's entry.
    """
    has = rows if is_filled else rows - len(gaps)
    picks = list(range(rows)) if is_filled else nearest_rows(gaps, has)
    if isinstance(node, Tensor):
        if node.shape[:1] != (has,):
            return node
        is_gap = torch.tensor([row in gaps for row in range(rows)], device=node.device)
        is_gap = is_gap.view(-1, *[1] * (node.dim() - 1))
        if with_means and node.is_floating_point():
            return torch.where(is_gap, node.detach().mean(0).to(node.dtype), take(node, picks))
        if with_means:
            return take(node, picks)
        blank = math.nan if node.is_floating_point() else NO_TOKEN if node.is_signed() else 0
        return take(node, picks).masked_fill(is_gap, blank)
    if type(node) is list and len(node) == has and not tree.tensors(node):
        return [
            None if row in gaps and not with_means else node[pick] for row, pick in enumerate(picks)
        ]
    for key, child in list(tree.children(node, root) or ()):
        if (new := with_blanks(child, gaps, rows, is_filled, False, with_means)) is not child:
            node = with_loss(node, (key,), new)
    return node


def shapes_of(result: Any) -> dict[tree.Path, torch.Size]:
    return {path: each.shape for path, each in tree.find_tensors(result) if not each.is_nested}


def with_shapes(result: Any, shapes: Mapping[tree.Path, torch.Size]) -> tree.Located:
    """The tensors of a result that have the shape which they had in another."""
    found = tree.find_tensors(result)
    return [(path, t) for path, t in found if not t.is_nested and shapes.get(path) == t.shape]


def may_follow(shape: Sequence[int], rows: int) -> bool:
    """Whether a tensor may have an axis of rows. Time may come first, or share that axis."""
    return bool(shape) and (rows in shape[:2] or not shape[0] % rows)


def without_share(
    result: Any, lengths: Sequence[int], frames: Sequence[int], rows: Collection[int]
) -> Any:
    """Takes these rows out of the count that the loss will be divided by, as icefall's `frames`.

    `lengths` are those of the inputs and `frames` those of the loss, in one order.
    """
    for path, value, column in _counts(result, lengths, frames):
        result = with_loss(result, path, value - sum(column[row] for row in rows))
    return result


def of_dummy(result: Any, lengths: Sequence[int], rows: int, mean: float | None) -> Any:
    """For a batch that only takes a lost one's turn. `mean` is that of the other batches."""
    tallies = [pair for pair in tree.find_tensors(result) if _is_tally(pair[1], rows)]
    vectors = [each for _, each in tallies if each.dim() == 1 and each.is_floating_point()]
    has_count = bool(_counts(result, lengths or [1] * rows, ()))
    has_count = has_count or any(bool((each[1:] == rows).any()) for each in vectors)
    if has_count or _counts_words(result):
        totals = [*numbers_beside(result), *tallies]
    else:
        totals = [pair for pair in tallies if not pair[1].is_floating_point()]
    for path, value in totals:
        zero = torch.zeros_like(value) if isinstance(value, Tensor) else type(value)(0)
        result = with_loss(result, path, zero)
    # With no count to divide by, the loop averages over batches, and zero would flatter it.
    mean = 0.0 if has_count else mean
    for path, loss in find_losses(result) if mean is not None else ():
        if not _is_tally(loss, rows):
            result = with_loss(result, path, loss.nan_to_num(0, 0, 0) * 0 + (mean or 0.0))
    return result


def _is_tally(tensor: Tensor, rows: int) -> bool:
    """Several totals in one tensor, as for `all_reduce` or in a confusion matrix."""
    return bool(rows) and tensor.numel() > 1 and tensor.dim() < 3 and rows not in tensor.shape


def _counts_words(result: Any) -> bool:
    """An error rate's counts: whole numbers that are named so, or two that come side by side."""
    numbers = numbers_beside(result)
    keys = [path[-1] for path, each in numbers if not torch.as_tensor(each).is_floating_point()]
    is_named = any(word in str(key).lower() for key in keys for word in _WORD_KEYS)
    return is_named or sum(isinstance(key, int) for key in keys) > 1


def is_only_totals(result: Any) -> bool:
    """Whether it is a loss and single numbers, with nothing for each row."""

    def is_total(node: Any) -> bool:
        if isinstance(node, (tuple, Mapping)):
            return all(is_total(child) for _, child in tree.children(node) or ())
        return node.numel() == 1 if isinstance(node, Tensor) else isinstance(node, _NUMBERS)

    return bool(find_losses(result)) and is_total(result)


def _counts(
    result: Any, lengths: Sequence[int], frames: Sequence[int]
) -> list[tuple[tree.Path, Any, Sequence[int]]]:
    """The numbers beside the loss that both their value and their name show to be sums of rows."""
    numbers = list(numbers_beside(result))
    of_frames = [frames, *([length // rate for length in lengths] for rate in _SUBSAMPLING)]
    for keys, columns in ((_FRAME_KEYS, of_frames), (_ROW_KEYS, [[1] * len(lengths or frames)])):
        found = {
            path: (path, value, column)
            for path, value in numbers
            for column in reversed(columns)
            if column and value == sum(column)
            if any(key in str(path[-1]).lower() for key in keys)
            or (isinstance(path[-1], int) and (len(numbers) == 1 or type(value) is int))
            or path[-1] == "n"
        }
        if found:
            return list(found.values())
    return []


def numbers_beside(result: Any) -> Iterator[tuple[tree.Path, Any]]:
    losses = [path for path, _ in find_losses(result)]
    for key, child in tree.children(result, root=True) or ():
        inside = child.items() if isinstance(child, dict) else ()
        for path, value in (((key,), child), *(((key, name), each) for name, each in inside)):
            is_scalar = isinstance(value, Tensor) and not value.dim()
            if (is_scalar or type(value) in (int, float)) and path not in losses:
                yield path, value
