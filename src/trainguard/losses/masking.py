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
    purpose = training.of_loss(call.expected, losses, screened.per_row)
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
    if purpose is Purpose.TRAINING:
        losses = _without_unwanted(call, losses, screened) if call.unwanted else losses
    elif left_out is not None:
        # Zero would be the best possible score.
        if purpose is Purpose.SCORING:
            losses = losses.masked_fill(left_out, float("inf"))
        elif not screened.zero_infinity:
            losses = losses.masked_fill(left_out.all(), float("inf"))
    result = losses if screened.reduce is None else screened.reduce(losses)
    plain = screened.explain, purpose, screened.zero_infinity
    call.row_losses.append(RowLosses(*plain, screened.numbers, left_out, skipping, result))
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


def _without_unwanted(call: Call, losses: Tensor, screened: Screened) -> Tensor:
    unwanted = set(map(id, call.unwanted))
    rows = expected_order(call.batches[0].utterances, len(losses), screened.segments)
    if not rows:
        return losses
    call.has_left_out_unwanted = True
    flags = torch.tensor([id(each) in unwanted for each in rows])
    return losses.masked_fill(to_device_of(flags, losses), 0)


def mask_gradient(rows: Tensor, axis: int, gradient: Tensor | None) -> None:
    """Masking a row's loss is not enough, since its gradient would be zero times NaN."""
    if gradient is not None:
        # The loss's backward pass has just made this tensor, so it can be changed in place.
        gradient.masked_fill_(rows.view(-1, *[1] * (gradient.dim() - 1 - axis)), 0)
