"""Leaves the bad rows out of a loss, on the device, before the host knows whether there are any."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..device import Values, to_device_of
from ..explain.loss.naming import expected_order
from ..watch import training
from ..watch.loss.call import Call
from ..watch.training import Purpose
from .screened import BadRows, LossRows, RowLosses, Screened


def leave_out(call: Call, screened: Screened, inputs: Sequence[tuple[Tensor, int]] = ()) -> Tensor:
    """The losses with the bad rows left out. `inputs` are the loss's, with their batch axes."""
    losses, policy = screened.losses, call.plan.policy
    purpose = training.of_loss(call.expected, call.batches, losses, screened.reduction)
    left_out = skipping = None
    for code, rows, _ in _bad_rows(call, screened, purpose):
        if policy.intervenes(code):
            left_out = rows if left_out is None else left_out | rows
        if policy.skips(code):
            skipping = rows if skipping is None else skipping | rows
    masked = left_out
    if screened.zero_infinity:
        masked = screened.infinite if masked is None else masked | screened.infinite
    if masked is not None:
        losses = losses.masked_fill(masked, 0)
        for tensor, axis in inputs:
            if tensor.grad_fn is not None:
                call.masks.append(tensor.register_hook(partial(mask_gradient, masked, axis)))
    unwanted = _unwanted(call, losses, screened) if call.unwanted else None
    if unwanted is not None and purpose is not Purpose.SCORING:
        losses = losses.masked_fill(unwanted, 0)
    if purpose is Purpose.SCORING and left_out is not None:
        # Zero would be the best possible score.
        losses = losses.masked_fill(left_out, float("inf"))
    elif purpose is Purpose.VALIDATION:
        gone = [unwanted, None if screened.zero_infinity else left_out]
        losses = _as_of_the_rest(losses, [each for each in gone if each is not None], screened)
    result = losses if screened.reduce is None else screened.reduce(losses)
    plain = screened.explain, purpose, screened.zero_infinity
    call.row_losses.append(RowLosses(*plain, screened.numbers, left_out, skipping, result, inputs))
    return result


def observe(
    call: Call, scores: Tensor, numbers: list[Tensor], explain: Callable[[Values], LossRows]
) -> None:
    """For a lattice that the user scores, and so is reported on and never altered."""
    purpose = Purpose.TRAINING if training.gets_gradient(scores) else Purpose.SCORING
    call.row_losses.append(RowLosses(explain, purpose, False, numbers))


def is_requested(call: Call, code: str) -> bool:
    """For rows that a stand-in leaves out only if the user has asked, by their code."""
    return call.plan.policy.is_requested(code)


def is_kept_out(call: Call, code: str) -> bool:
    return call.plan.policy.intervenes(code)


def _bad_rows(call: Call, screened: Screened, purpose: Purpose) -> list[BadRows]:
    policy, codes = call.plan.policy, screened.codes
    tokens = [] if screened.bad_tokens is None else [BadRows("bad-token", screened.bad_tokens)]
    if purpose is Purpose.SCORING:
        return tokens
    if screened.zero_infinity and not any(map(policy.skips, codes)):
        return tokens
    treatments = set(zip(map(policy.intervenes, codes), map(policy.skips, codes)))
    if purpose is Purpose.TRAINING and len(treatments) == 1:
        return [*tokens, BadRows(codes[0], screened.infinite)]
    return [*tokens, *(b for b in screened.causes() if b.own or purpose is Purpose.TRAINING)]


def _unwanted(call: Call, losses: Tensor, screened: Screened) -> Tensor | None:
    unwanted = set(map(id, call.unwanted))
    rows = expected_order(call.batches[0].utterances, len(losses), screened.segments)
    if not rows:
        return None
    call.has_left_out_unwanted = True
    return to_device_of(torch.tensor([id(each) in unwanted for each in rows]), losses)


def _as_of_the_rest(losses: Tensor, masks: list[Tensor], screened: Screened) -> Tensor:
    """A row that is gone must not count as a perfect one, in a mean or as the whole batch."""
    if not masks:
        return losses
    gone = masks[0] | masks[-1]
    if screened.reduction() == "mean":
        # With no row gone the factor is exactly one.
        every = torch.ones_like(losses)
        losses = losses * (every.sum() / every.masked_fill(gone, 0).sum().clamp(min=1))
    return losses.masked_fill(gone.all(), float("inf"))


def mask_gradient(rows: Tensor, axis: int, gradient: Tensor | None) -> None:
    """Masking a row's loss is not enough, since its gradient would be zero times NaN."""
    if gradient is not None:
        # The loss's backward pass has just made this tensor, so it can be changed in place.
        gradient.masked_fill_(rows.view(-1, *[1] * (gradient.dim() - 1 - axis)), 0)
