"""Stands in for NeMo's `RNNTLoss`, which is the front of its RNN-T, TDT and multi-blank losses.

A fused joint computes it for a few rows at a time, and reduces them all at once. So the rows are
noted in `forward`, and screened in `reduce`. The prediction network has met each token before that.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..device import to_device_of
from ..patching import Patch
from ..watch.loss.running import current
from .masking import leave_out
from .rows import INFINITE_CODES, causes_of, explain_rows
from .screened import DECODER_SLACK, Screened

_ROWS = "_trainguard_rows"


class _Rows(NamedTuple):
    targets: Tensor
    frames: Tensor
    classes: int


def patches() -> list[Patch]:
    kind = sys.modules["nemo.collections.asr.losses.rnnt"].RNNTLoss
    return [Patch(kind, "forward", _forward), Patch(kind, "reduce", _reduce)]


def _forward(original: Callable[..., Tensor], loss: Any, *args: Any, **given: Any) -> Tensor:
    scores = given.get("log_probs")
    # NeMo's type checks insist on keywords.
    if args or scores is None or current(scores) is None:
        return original(loss, *args, **given)
    frames, reduction = given["input_lengths"], loss.reduction
    try:
        loss.reduction = None
        # The kernels read out of bounds for a row with no frames.
        raw = original(loss, **{**given, "input_lengths": frames.clamp(min=1)})
    finally:
        loss.reduction = reduction
    raw = raw.masked_fill(to_device_of(frames <= 0, raw), float("inf"))
    setattr(raw, _ROWS, _Rows(given["targets"], frames, scores.shape[-1]))
    return raw if reduction is None else loss.reduce(raw, given["target_lengths"].long())


def _reduce(original: Callable[..., Tensor], loss: Any, losses: Any, target_lengths: Any) -> Tensor:
    is_fused = isinstance(losses, list)
    parts, lengths = (losses, target_lengths) if is_fused else ([losses], [target_lengths])
    call = current(parts[0]) if all(hasattr(each, _ROWS) for each in parts) else None
    if call is None:
        return original(loss, losses, target_lengths)
    rows: list[_Rows] = [getattr(each, _ROWS) for each in parts]
    width = max(each.targets.shape[1] for each in rows)
    padded = [torch.constant_pad_nd(r.targets, (0, width - r.targets.shape[1])) for r in rows]
    raw, targets, counts = torch.cat(parts), torch.cat(padded), torch.cat(lengths)
    frames = torch.cat([each.frames for each in rows])
    infinite = raw.isposinf()
    screened = Screened(
        raw,
        None,
        infinite,
        INFINITE_CODES,
        lambda: causes_of(infinite, to_device_of(frames <= 0, raw)),
        [raw, targets, counts, frames],
        partial(explain_rows, rows[0].classes, loss._blank, lambda tokens: 1, slack=DECODER_SLACK),
        reduction=lambda: {None: "none", "sum": "sum"}.get(loss.reduction, "mean"),
        reduce=lambda each: original(loss, each, counts),
    )
    return leave_out(call, screened)
