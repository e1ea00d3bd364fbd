"""What CTC and RNN-T have in common: screening tokens on the device, judging rows on the host."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import compat
from ..device import Values, to_device_of
from .call import Call, RowFault, Rows


def ctc_frames_needed(tokens: Sequence[Any]) -> int:
    """One for each token, and a blank between equal neighbours."""
    return len(tokens) + sum(map(operator.eq, tokens, tokens[1:]))


def unalignable(row: int, frames: int, needed: int, tokens: int | None = None) -> RowFault:
    whose = "its graph needs" if tokens is None else f"its {tokens} tokens need"
    found = f"has {frames} output frames, and {whose} {needed}"
    return RowFault(row, "unalignable", "dropped", found, {"frames": frames, "needed": needed})


def bad_token(row: int, token: int, vocabulary: int) -> RowFault:
    found = f"has token id {token}, outside the vocabulary of {vocabulary}"
    return RowFault(row, "bad-token", "dropped", found, {"token": token})


def rows_with_bad_tokens(targets: Tensor, safe: Tensor, lengths: Tensor) -> Tensor:
    """Where clamping changed a token that counts. Targets are padded, or flat if they are 1-D."""
    if not targets.numel():
        return torch.zeros_like(lengths, dtype=torch.bool)
    wrong = to_device_of(targets != safe, lengths)
    if targets.dim() == 2:
        any_wrong, first = wrong.max(1)
        return any_wrong & (first < lengths)
    return compat.sum_segments(wrong.float(), lengths) > 0


def shielded(tensor: Tensor) -> Tensor:
    """An alias, so that `block_gradient` touches only this use of the tensor."""
    return tensor[...] if tensor.requires_grad else tensor


def block_gradient(call: Call, alias: Tensor, rows: Tensor, axis: int) -> None:
    """Masking a row's loss is not enough: its gradient would be zero times NaN."""

    def block(gradient: Tensor | None) -> None:
        if gradient is not None and not call.known_clean:
            # In place: the loss's backward pass has just made this tensor, for no one else.
            gradient.masked_fill_(rows.view(-1, *[1] * (gradient.dim() - 1 - axis)), 0)

    if alias.requires_grad and alias.grad_fn is not None:
        alias.register_hook(block)


def judge_rows(
    evidence: Values,
    vocabulary: int,
    blank: int,
    needed: Callable[[list[int]], int],
    infinite_left_out: bool,
) -> Rows:
    """`needed` gives the fewest frames that can hold these tokens."""
    losses, targets, frames, lengths = evidence
    rows = Rows([int(n) for n in frames.tolist()], [int(n) for n in lengths.tolist()])
    used = targets[np.arange(targets.shape[1]) < lengths[:, None]] if targets.ndim == 2 else targets
    seen = set(used.tolist())
    plain = not seen or (min(seen) >= 0 and max(seen) < vocabulary and blank not in seen)
    values = losses.tolist()
    if plain and sum(values) < np.inf and min(rows.frames, default=1) > 0:
        return rows
    rows.with_nan = [row for row, loss in enumerate(values) if np.isnan(loss)]
    end = 0
    for row, (loss, had, count) in enumerate(zip(values, rows.frames, rows.token_counts)):
        end += count
        own = targets[row, : max(count, 0)] if targets.ndim == 2 else targets[end - count : end]
        tokens = [int(token) for token in own]
        stray = next((token for token in tokens if not 0 <= token < vocabulary), None)
        if stray is not None:
            rows.faults.append(bad_token(row, stray, vocabulary))
        elif (loss == np.inf or had <= 0) and max(had, 0) < needed(tokens):
            rows.faults.append(unalignable(row, had, needed(tokens), len(tokens)))
        elif loss == np.inf and infinite_left_out:
            found = "has an infinite loss although it has frames enough, so a score is -inf"
            rows.faults.append(RowFault(row, "non-finite-loss", "dropped", found, own=False))
        elif blank in tokens:
            found = f"has the blank id {blank} inside its target"
            rows.faults.append(RowFault(row, "bad-token", "logged", found, own=False))
    return rows
