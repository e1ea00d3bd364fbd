"""What a loss call may train. It is decided on the host's arrays or on the device's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.autograd import unseen_by_checkpointing
from ...device import Flag, any_nan, any_of, any_row, fails_or, negate, to_device_of
from ..model.statistics import statistics_are_finite
from .call import Call


class LossNumbers(NamedTuple):
    # The value of each loss that the function returned.
    losses: Sequence[Any]
    # The largest value in each group of BatchNorm statistics.
    statistics: Sequence[Any]
    # For each loss that trains: a number for each row, and flags for the rows that were left out.
    rows: Sequence[Any]
    left_out: Sequence[Any]
    # Flags for the rows that cost the whole batch.
    skipping: Sequence[Any]


class Decision(NamedTuple):
    # The loss is replaced by zero, and adds no gradient.
    skip: Flag
    restore_statistics: Flag
    # The guard zeroed some or all of the gradient.
    grad_masked: Flag


TRAIN, SKIP = Decision(False, False, False), Decision(True, True, True)


def decide_loss(numbers: LossNumbers, call: Call) -> Decision:
    policy, training = call.plan.policy, call.training
    finite: Flag = True
    if policy.intervenes("non-finite-buffer"):
        finite = statistics_are_finite(numbers.statistics)
    reasons: list[Flag] = []
    # Zero would become the best validation loss, so evaluation skips nothing.
    if training and policy.intervenes("non-finite-loss"):
        # Zero times a number differs from zero only if that number is NaN or infinite.
        reasons += [loss * 0 != 0 for loss in numbers.losses]
        # The user may have masked a NaN row, whose gradient is NaN all the same.
        reasons += map(any_nan, numbers.rows)
    if training and not call.ran_backward:
        reasons += map(any_row, numbers.skipping)
        reasons += [negate(finite)] if policy.skips("non-finite-buffer") else []
    skip = any_of(reasons)
    masked = any_of([skip, *map(any_row, numbers.left_out)])
    return Decision(skip, fails_or(finite, skip), masked)


def zeroed(loss: Tensor, skip: Flag) -> Tensor:
    """The zero stays on the real graph, since DDP and GradScaler need its backward pass."""
    with torch.enable_grad(), unseen_by_checkpointing():
        if not isinstance(skip, Tensor):
            return loss.masked_fill(torch.ones_like(loss, dtype=torch.bool), 0)
        return loss.masked_fill(to_device_of(skip.squeeze() if skip.dim() else skip, loss), 0)
