"""Stands in for the kernels behind `cross_entropy` and `nll_loss`, to see each row's own loss.

The user's call runs as it is, so its result has the same bits in any precision. The rows' losses
are computed beside it, in parts, and so take no second tensor of the scores' size.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import in_function_transform
from ..compat.compiling import functional_kernels
from ..device import to_device_of
from ..patching import Patch
from ..watch import training
from ..watch.loss.call import Call
from ..watch.loss.decoder import Decoded
from ..watch.loss.running import current
from . import gain, labels
from .indexes import in_range

_NONE, _MEAN, _IGNORED = 0, 1, -100
_PARTS = 4
# A call may hold a second decoder and some auxiliary losses. Beyond that it loops over something.
_MOST_LOSSES = 3


def patches() -> list[Patch]:
    kernels, names = functional_kernels(), ("cross_entropy_loss", "nll_loss_nd")
    return [Patch(kernels, name, _by_class, op=f"aten::{name}") for name in names]


def _by_class(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Both take the scores, the targets, the weights, the reduction and the ignored index."""
    if not (len(args) > 1 and isinstance(args[0], Tensor) and args[0].dim()):
        return original(*args, **kwargs)
    scores, rest = args[0], args[2:]
    reduction = args[3] if len(args) > 3 else kwargs.get("reduction", _MEAN)
    ignored = args[4] if len(args) > 4 else kwargs.get("ignore_index", _IGNORED)
    targets = in_range(args[1], scores.shape[min(scores.dim() - 1, 1)], ignored)
    call = current(scores)
    rows = _rows_of(call, scores, targets) if call is not None and call.reads_decoder else 0
    if call is None or not rows:
        return original(scores, targets, *rest, **kwargs)
    result = original(scores, _wanted(call, targets, rows, ignored), *rest, **kwargs)
    if not call.is_silent:
        with call.plan.reporter.log.survives("score the rows of cross entropy"), torch.no_grad():
            each = _token_losses(original, scores, targets, ignored).reshape(rows, -1)
            targets = targets.reshape(rows, -1)
            if not call.decoded:
                call.probes += labels.probes(call, targets, scores.shape[1], ignored)
            numbers = [targets, each]
            if call.is_measured and rows > 1:
                by_row = scores.unflatten(0, (rows, -1)) if scores.dim() == 2 else scores.mT
                numbers.append(_gain(by_row, targets, each, ignored))
            call.decoded.append(Decoded(numbers, scores.shape[1], ignored, reduction == _NONE))
    return result


def _rows_of(call: Call, scores: Tensor, targets: Any) -> int:
    """How many utterances the targets may be of, or else zero. The host looks for proof later."""
    rows = len(call.batches[0].utterances)
    is_plain = type(targets) is Tensor and type(scores) is Tensor and not scores.is_nested
    if not (is_plain and rows and targets.dtype == torch.long and training.gets_gradient(scores)):
        return 0
    is_flat = targets.dim() == 1 and not len(targets) % rows
    fits = is_flat or (targets.dim() == 2 and len(targets) == rows)
    has_room = len(call.decoded) < _MOST_LOSSES and not in_function_transform()
    return rows if fits and has_room and targets.numel() > rows else 0


def _wanted(call: Call, targets: Tensor, rows: int, ignored: int) -> Tensor:
    """The targets, with the ignored index in the rows that a monitor wants left out."""
    if not (call.unwanted and call.plan.decoder.is_proven):
        return targets
    unwanted, call.has_left_out_unwanted = set(map(id, call.unwanted)), True
    flags = torch.tensor([[id(each) in unwanted] for each in call.batches[0].utterances])
    by_row = targets.reshape(rows, -1).masked_fill(to_device_of(flags, targets), ignored)
    return by_row.reshape(targets.shape)


def _token_losses(
    original: Callable[..., Tensor], scores: Tensor, targets: Tensor, ignored: int
) -> Tensor:
    """They have no label smoothing and no class weights, so a sure token costs nothing."""
    parts = zip(scores.chunk(_PARTS, 2 * (scores.dim() - 2)), targets.chunk(_PARTS, -1))
    return torch.cat([original(*part, None, _NONE, ignored) for part in parts], -1)


def _gain(scores: Tensor, targets: Tensor, losses: Tensor, ignored: int) -> Tensor:
    """Up to the first token in which two rows differ, only their audio tells them apart.

    So it compares the scores of both rows for both of those tokens. `scores` has the classes last.
    """
    counts, width = targets != ignored, targets.shape[1]
    rows, times = (torch.arange(size, device=targets.device) for size in targets.shape)
    # A prompt that is not scored may have another length in each row.
    places = (counts.byte().argmax(1, keepdim=True) + times).clamp(max=width - 1)
    tokens, others = targets.gather(1, places), rows.roll(1)
    first = (tokens != tokens[others]).byte().argmax(1)
    own, other = tokens[rows, first], tokens[others, first]
    is_pair = (own != other) & (own != ignored) & (other != ignored)
    own, other = own * is_pair, other * is_pair
    lead = partial(_lead, scores)
    gained = lead(rows, places[rows, first], own, other)
    gained += lead(others, places[others, first], other, own)
    # The first tokens may be a prompt that nobody has spoken, so the last quarter is the judge.
    is_late = counts & (4 * counts.cumsum(1) > 3 * counts.sum(1, keepdim=True) - 4)
    usual = (losses.float() * is_late).sum(1) / is_late.sum(1)
    return gain.columns(usual, usual + gained / 2, is_pair)


def _lead(scores: Tensor, rows: Tensor, places: Tensor, own: Tensor, other: Tensor) -> Tensor:
    return scores[rows, places, own].float() - scores[rows, places, other].float()
