"""Stands in for the operator behind torchaudio's `rnnt_loss` and `RNNTLoss`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..callers import caller_variable
from ..device import to_device_of
from ..explain.loss.refusal import refuse
from ..patching import Patch
from ..watch.loss.call import Call
from ..watch.loss.running import current
from . import gain
from .masking import leave_out
from .rows import INFINITE_CODES, causes_of, explain_rows, rows_with_bad_tokens
from .screened import DECODER_SLACK, LossRows, Screened

_MOST_CUDA_LOGITS = 2**31
# The gain takes a pass over a row's logits, which are the largest tensor of the step.
_ROWS_MEASURED = 8


def patches() -> list[Patch]:
    # The patch lies below the public function, because users and RNNTLoss import that by name.
    function = getattr(sys.modules["torchaudio.functional.functional"], "RnntLoss", None)
    if function is not None:
        return [Patch(function, "apply", _rnnt_loss)]
    return [Patch(torch.ops.torchaudio, "rnnt_loss", _rnnt_loss, op="torchaudio::rnnt_loss")]


def _rnnt_loss(
    original: Callable[..., Any],
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = current(logits)
    ranks = [tensor.dim() for tensor in (logits, targets, logit_lengths, target_lengths)]
    if call is None or ranks != [4, 2, 1, 1]:
        return original(logits, targets, logit_lengths, target_lengths, blank, *args, **kwargs)
    if logits.is_cuda and logits.numel() >= _MOST_CUDA_LOGITS:
        call.plan.reporter.log.once(
            "rnnt size",
            f"The logits {tuple(logits.shape)} hold over 2^31 values, where torchaudio's "
            "rnnt_loss is reported to fail on CUDA. Use smaller batches.",
        )
    vocabulary = logits.shape[3]
    # The kernel checks neither ids nor the lower end of lengths.
    safe = targets.clamp(0, vocabulary - 1)
    frames, lengths = logit_lengths.clamp(min=1), target_lengths.clamp(min=0)
    try:
        result = original(logits, safe, frames, lengths, blank, *args, **kwargs)
    except RuntimeError:
        if trimmed := _trimmed_after_drop(call, logits, targets, frames, lengths):
            return _rnnt_loss(
                original, *trimmed, logit_lengths, target_lengths, blank, *args, **kwargs
            )
        _refuse_untrimmed(call, logits, targets, logit_lengths, target_lengths)
        raise
    raw = result[0] if isinstance(result, tuple) else result
    no_frames = to_device_of(logit_lengths <= 0, raw)
    raw = raw.masked_fill(no_frames, float("inf"))
    infinite = raw.isposinf()
    if call.is_measured and targets.numel():
        gain.measure(call, logits, _gain, safe, frames, lengths, blank, raw)
    screened = Screened(
        raw,
        rows_with_bad_tokens(targets, safe, to_device_of(target_lengths, raw)),
        infinite,
        INFINITE_CODES,
        partial(causes_of, infinite, no_frames),
        [raw, targets, target_lengths, logit_lengths],
        partial(explain_rows, vocabulary, blank, lambda tokens: 1, slack=DECODER_SLACK),
        reduction=lambda: caller_variable("reduction", "torchaudio"),
    )
    # The gradient is not masked, since that would be a pass over the largest tensor of the step.
    # With clamped ids and lengths, it is finite in the rows that are left out.
    costs = leave_out(call, screened)
    return (costs, *result[1:]) if isinstance(result, tuple) else costs


def _gain(
    logits: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int, own: Tensor
) -> Tensor:
    """It runs the recursion itself, since torchaudio's would need a copy of the logits."""
    count = min(len(logits), _ROWS_MEASURED)
    frames, lengths = (to_device_of(each[:count], logits).long() for each in (frames, lengths))
    next_tokens = torch.constant_pad_nd(targets.long(), (0, 1))
    pairs = torch.stack([torch.full_like(next_tokens, blank), next_tokens], 2)
    times = gain.reversed_frames(frames, logits.shape[1])
    lattices = [
        (row.gather(2, pair.expand(len(row), -1, -1)) - row.logsumexp(2, True)).float()[order]
        for row, pair, order in zip(logits, pairs, times)
    ]
    stays, emits = torch.stack(lattices).permute(3, 2, 0, 1)
    # For each count of tokens and each frame: the score of all the blanks before that frame.
    waited = stays.cumsum(2) - stays
    scores = [waited[0]]
    for emit, wait in zip(emits, waited[1:]):
        scores.append((scores[-1] + emit - wait).logcumsumexp(1) + wait)
    ends = (torch.stack(scores) + stays)[
        lengths, torch.arange(count, device=logits.device), frames - 1
    ]
    return gain.columns(own[:count], -ends, gain.if_reversible(lengths))


def _trimmed_after_drop(
    call: Call, logits: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The operator takes no spare padding, and a dropped row may have been the longest."""
    if not (call.is_remade or call.is_trial or call.repairs) or not len(logits):
        return None
    width, tokens = int(frames.max()), int(lengths.max())
    trimmed = logits[:, :width, : tokens + 1], targets[:, :tokens]
    is_smaller = trimmed[0].shape != logits.shape or trimmed[1].shape != targets.shape
    return (trimmed[0].contiguous(), trimmed[1].contiguous()) if is_smaller else None


def _refuse_untrimmed(
    call: Call, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor
) -> None:
    frames, lengths = logit_lengths.tolist(), target_lengths.tolist()
    size, width, positions, _ = logits.shape
    if not size == len(targets) == len(frames) == len(lengths) or not size:
        return
    longest = (max(frames), max(lengths) + 1, max(lengths))
    if longest == (width, positions, targets.shape[1]):
        return
    past = [row for row in range(size) if frames[row] > width or lengths[row] >= positions]
    refuse(
        call,
        "bad-loss-input",
        f"torchaudio's rnnt_loss needs exactly trimmed padding: the logits are "
        f"{tuple(logits.shape)} and the targets {tuple(targets.shape)}, but the longest lengths "
        f"are {longest[0]} frames and {longest[2]} tokens.",
        LossRows(frames),
        past,
    )
