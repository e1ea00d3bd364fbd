"""What CTC and RNN-T share: screening tokens on the device, and explaining rows on the host."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, islice, repeat
from typing import Any

from torch import Tensor

from ..compat.tensors import sum_segments
from ..device import Values, to_device_of
from ..incidents.findings import Fault
from .screened import CTC_SLACK, BadRows, LossRows

# A row's loss is infinite for want of frames, or else because the model gave it a score of -inf.
INFINITE_CODES = ("unalignable", "non-finite-loss")


def ctc_frames_needed(tokens: Sequence[Any]) -> int:
    """One for each token, and a blank between equal neighbours."""
    return len(tokens) + sum(map(operator.eq, tokens, tokens[1:]))


def unalignable(row: int, frames: int, needed: int, tokens: int | None = None) -> Fault:
    whose = "its graph needs" if tokens is None else f"its {tokens} tokens need"
    found = f"has {frames} output frames, and {whose} {needed}"
    return Fault("unalignable", "dropped", found, row, {"frames": frames, "needed": needed})


def bad_token(row: int, token: int, vocabulary: int) -> Fault:
    found = f"has token id {token}, outside the vocabulary of {vocabulary}"
    return Fault("bad-token", "dropped", found, row, {"token": token})


def causes_of(infinite: Tensor, too_short: Tensor) -> list[BadRows]:
    return [
        BadRows("unalignable", infinite & too_short),
        BadRows("non-finite-loss", infinite & ~too_short, own=False),
    ]


def rows_with_bad_tokens(targets: Tensor, safe: Tensor, lengths: Tensor) -> Tensor | None:
    """Where clamping changed a token that counts. Targets are padded, or flat if they are 1-D."""
    if not targets.numel():
        return None
    wrong = to_device_of(targets != safe, lengths)
    if targets.dim() == 2:
        any_wrong, first = wrong.max(1)
        return any_wrong & (first < lengths)
    return sum_segments(wrong.float(), lengths) > 0


def shielded(tensor: Tensor) -> Tensor:
    """An alias, so that masking its gradient touches only this use of the tensor."""
    return tensor[...] if tensor.requires_grad else tensor


def explain_rows(
    vocabulary: int,
    blank: int,
    needed: Callable[[Sequence[int]], int],
    values: Values,
    known_frames: list[int] | None = None,
    slack: float = CTC_SLACK,
) -> LossRows:
    """`needed` gives the fewest frames that can hold some tokens.

    `values` are the losses, the targets, their lengths and, unless they are known, the frames.
    """
    each, targets, lengths = values[:3]
    had = list(map(int, values[3])) if known_frames is None else known_frames
    tokens_of = partial(_tokens, targets, lengths)
    if targets and isinstance(targets[0], list):
        seen = set().union(*map(islice, targets, map(max, map(int, lengths), repeat(0))))
    else:
        seen = set(targets)
    plain = not seen or (min(seen) >= 0 and max(seen) < vocabulary and blank not in seen)
    if plain and sum(each) < math.inf:
        return LossRows(had, tokens_of, (), (), None, each, lengths, vocabulary, slack)
    faults = []
    for row, (loss, tokens) in enumerate(zip(each, tokens_of())):
        stray = next((token for token in tokens if not 0 <= token < vocabulary), None)
        if stray is not None:
            faults.append(bad_token(row, stray, vocabulary))
        elif loss == math.inf and max(had[row], 0) < needed(tokens):
            faults.append(unalignable(row, had[row], needed(tokens), len(tokens)))
        elif loss == math.inf:
            found = "has an infinite loss although it has frames enough, so a score is -inf"
            faults.append(Fault("non-finite-loss", "dropped", found, row, own=False))
        elif blank in tokens:
            found = f"has the blank id {blank} inside its target"
            faults.append(Fault("bad-token", "logged", found, row, {"blank": blank}, own=False))
    with_nan = [row for row, loss in enumerate(each) if math.isnan(loss)]
    return LossRows(had, tokens_of, faults, with_nan, None, each, lengths, vocabulary, slack)


def _tokens(targets: list[Any], lengths: list[Any]) -> list[list[int]]:
    counts = [max(int(n), 0) for n in lengths]
    if targets and isinstance(targets[0], list):
        return [list(map(int, row[:count])) for row, count in zip(targets, counts)]
    ids = list(map(int, targets))
    return [ids[end - count : end] for end, count in zip(accumulate(counts), counts)]
