"""The part of a batch's screen that needs no plan and no setting, and so can run in a worker."""

from __future__ import annotations

import math
from itertools import compress, repeat
from operator import add, ne
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import tree
from ...compat.versions import TORCH_2
from ...device import as_array, read_lists
from ...layouts.view import BatchView

# A field of labels, such as a pitch track, is at least so many times smaller than the inputs.
_SMALL = 2
_ARRAY_TYPES = tuple(map(np.dtype, ("f2", "f4", "f8", "c8", "c16")))


class Screening(NamedTuple):
    # It is `None` for an unknown layout, which is screened only for NaN.
    view: BatchView | None
    # Nothing is amiss, unless a limit or an earlier batch says so.
    regular: bool
    # The lowest and the highest of the inputs, if they have any.
    extremes: tuple[float, float] | None = None
    # The largest size of any value, in the further inputs too.
    reach: float = 0.0


def screen(batch: Any, view: BatchView | None) -> Screening:
    if view is None:
        return Screening(None, not has_nan(batch))
    if view.malformed:
        return Screening(view, False)
    extremes = view.summary[:2] if view.summary else extremes_of(view.inputs)
    if extremes is None or not math.isfinite(extremes[1] - extremes[0]):
        return Screening(view, False, extremes)
    reach = max(-extremes[0], extremes[1])
    for path in view.other_inputs:
        # On a device this would take a second read, and the loader has seen it on the host.
        other = tree.get(batch, path)
        low, high = (other.is_cpu and extremes_of(other)) or (0.0, 0.0)
        reach = max(reach, -low, high) if math.isfinite(high - low) else math.inf
    return Screening(view, _is_regular(view), extremes, reach)


def extremes_of(inputs: Tensor) -> tuple[float, float] | None:
    if not inputs.numel() or inputs.is_complex():
        return None
    inputs = inputs.detach() if inputs.requires_grad else inputs
    # aminmax is the fastest way, but it copies a tensor that is not contiguous. torch 1.13 has
    # none for float16.
    is_fast = inputs.is_contiguous() and (TORCH_2 or inputs.dtype != torch.float16)
    low, high = torch.aminmax(inputs) if is_fast else (inputs.amin(), inputs.amax())
    return low.item(), high.item()


def in_range(values: Tensor, max_abs: float) -> bool:
    return all(math.isfinite(each) and abs(each) <= max_abs for each in extremes_of(values) or ())


def inputs_in_range(batch: Any, view: BatchView, max_abs: float) -> bool:
    """With the further inputs, such as the clean speech beside the noisy."""
    others = (tree.get(batch, path) for path in view.other_inputs)
    return all(in_range(each, max_abs) for each in (view.inputs, *others))


def has_nan(batch: Any, or_inf: bool = False, or_padding: bool = False) -> bool:
    """For an unknown batch, in which inf may be a mask, and NaN in a small field "no label"."""
    floats = []
    for leaf in tree.leaves(batch):
        if type(leaf) is np.ndarray and leaf.dtype in _ARRAY_TYPES:
            # torch takes no array that is read-only or runs backwards, so such a one is copied.
            leaf = torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
        is_float = isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())
        floats += [leaf] if is_float and leaf.numel() and not leaf.is_sparse else []
    largest = max(map(Tensor.numel, floats), default=0)
    floats = [
        torch.view_as_real(each.resolve_conj()) if each.is_complex() else each
        for each in floats
        if each.numel() * _SMALL > largest
    ]
    peaks = read_lists([tensor.detach().amax() for tensor in floats])
    if or_inf and math.inf in peaks:
        return True
    with_nan = list(compress(floats, map(math.isnan, peaks)))
    return bool(with_nan) and (or_padding or not all(map(_is_padded_with_nan, with_nan)))


def _is_padded_with_nan(tensor: Tensor) -> bool:
    """Whole frames at the ends of rows. If the loss does not mask them, it shows that itself."""
    for axis in range(1, tensor.dim()):
        nan = tensor.isnan().movedim(axis, 1).reshape(len(tensor), tensor.shape[axis], -1)
        frames = nan.all(2)
        is_whole = torch.equal(frames, nan.any(2)) and not frames[:, 0].any()
        if is_whole and bool((frames[:, :-1] <= frames[:, 1:]).all()):
            return True
    return False


def _is_regular(view: BatchView) -> bool:
    """Each row holds one utterance, which lies within it, is not constant and has a transcript."""
    lengths, transcripts, counts, starts, _, _ = view.utterances.columns
    if not (lengths and view.one_to_one and min(lengths) > 0 and min(starts, default=0) >= 0):
        return False
    ends = list(map(add, starts, lengths)) if starts else lengths
    if max(ends) > view.inputs.shape[view.time_axis]:
        return False
    if view.has_texts:
        if not (
            all(map(isinstance, transcripts, repeat(str))) and all(map(str.strip, transcripts))
        ):
            return False
    elif counts and not 0 < min(counts) <= max(counts) <= _most_tokens(view):
        return False
    return _all_vary(view, starts or [0] * len(ends), ends)


def _most_tokens(view: BatchView) -> float:
    return math.inf if view.token_width is None else view.token_width


def _all_vary(view: BatchView, starts: Any, ends: Any) -> bool:
    """Two values of an utterance that differ show that it is not constant."""
    if view.summary is not None:
        return not any(map(view.summary.looks_constant, range(len(ends)), starts, ends))
    data = as_array(view.by_row_and_time(view.inputs))
    rows, rest = range(len(ends)), [repeat(0)] * (data.ndim - 2)
    middles = [(start + end) // 2 for start, end in zip(starts, ends)]
    differ = list(
        map(ne, map(data.item, rows, starts, *rest), map(data.item, rows, middles, *rest))
    )
    if all(differ):
        return True
    # Audio often begins and goes on with digital silence, so those rows are looked at whole.
    spans = (data[row, starts[row] : ends[row]] for row in rows if not differ[row])
    return all(len(frames) < 2 or (frames != frames[0]).any() for frames in spans)
