"""Stands in for `torch.ctc_loss`, which `F.ctc_loss` and `nn.CTCLoss` both end in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...device import Values, to_device_of
from ..call import Rows, Term, current
from ..patches import Patch
from ..rows import (
    block_gradient,
    ctc_frames_needed,
    judge_rows,
    rows_with_bad_tokens,
    shielded,
)

_NONE, _MEAN, _SUM = 0, 1, 2


def patches() -> list[Patch]:
    return [Patch(torch, "ctc_loss", _ctc_loss, op="aten::ctc_loss")]


def _ctc_loss(
    original: Callable[..., Tensor],
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    call = current(log_probs)
    if call is None or not _is_well_formed(log_probs, targets, input_lengths, target_lengths):
        return original(
            log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity
        )
    batched = log_probs.dim() == 3
    alias = shielded(log_probs if batched else log_probs.unsqueeze(1))
    vocabulary = alias.shape[2]
    if targets.element_size() < 4:
        targets = targets.long()
    # The kernel checks no id, and torch 1.13 reads out of bounds for a row with no frames.
    safe = targets.clamp(0, vocabulary - 1)
    at_least_one: Any
    if isinstance(input_lengths, Tensor):
        at_least_one = input_lengths.clamp(min=1)
    else:
        at_least_one = [max(length, 1) for length in input_lengths]
    raw = original(alias, safe, at_least_one, target_lengths, blank, _NONE, False)

    frames, lengths = _as_vector(input_lengths, raw), _as_vector(target_lengths, raw)
    hopeless = raw.isposinf() | (frames <= 0)
    bad = {"bad-token": rows_with_bad_tokens(targets, safe, lengths)}
    if not zero_infinity or call.reporter.settings.mode_for("unalignable") == "skip":
        bad["unalignable"] = hopeless
    left_out = call.rows_to_leave_out(bad)
    if zero_infinity:
        left_out = hopeless if left_out is None else left_out | hopeless
    losses = raw
    if left_out is not None:
        losses = losses.masked_fill(left_out, 0)
        block_gradient(call, alias, left_out, axis=1)
    infinite_left_out = zero_infinity or call.reporter.settings.intervenes("unalignable")
    if not infinite_left_out:
        # The kernel was given a frame that the row does not have.
        losses = losses.masked_fill((frames <= 0) & (lengths > 0), float("inf"))

    def judge(values: Values) -> Rows:
        return judge_rows(values, vocabulary, blank, ctc_frames_needed, infinite_left_out)

    call.terms.append(
        Term([raw, targets, frames, lengths], judge, raw.requires_grad, zero_infinity)
    )
    # The same operations as torch's own, so that a clean batch gives the same bits.
    if reduction == _MEAN:
        return (losses / lengths.clamp(min=1)).mean()
    if reduction == _SUM:
        return losses.sum()
    return losses if batched else losses.squeeze(0)


def _as_vector(lengths: Any, losses: Tensor) -> Tensor:
    tensor = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
    return to_device_of(tensor if tensor.dim() == 1 else tensor.flatten(), losses)


def _is_well_formed(
    log_probs: Tensor, targets: Any, input_lengths: Any, target_lengths: Any
) -> bool:
    """Otherwise torch's own error says it best."""
    return (
        log_probs.dim() in (2, 3)
        and log_probs.numel() > 0
        and isinstance(targets, Tensor)
        and targets.dim() in (1, 2)
        and all(isinstance(each, (Tensor, list, tuple)) for each in (input_lengths, target_lengths))
    )
