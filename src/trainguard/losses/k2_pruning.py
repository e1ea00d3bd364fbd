"""Stands in for k2's `get_rnnt_prune_ranges`, and explains the rows that need a wider range.

k2 1.24 divides by each row's frames there, and widens the range of all rows to fit the worst.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..explain.loss.refusal import refuse
from ..incidents.findings import Fault
from ..watch.loss.running import current
from .masking import is_requested
from .screened import LossRows

CODE = "prune-range"
NO_TOKENS = "every transcript of the batch is empty, which k2's RNN-T loss rejects."


class Pruning(NamedTuple):
    """What the pruned loss is told of the call that made its ranges."""

    asked: int
    # The rows that would widen the range were kept from it, and so have no path.
    held: bool

    def overfull(self, tokens: Any, frames: Any) -> Any:
        """A frame of a regular RNN-T emits one token fewer than its range is wide."""
        return (frames > 0) & (tokens > frames * (self.asked - 1))

    def explain(self, rows: LossRows, width: int) -> LossRows:
        """Adds the rows that need more than was asked for. The ranges were `width` wide."""
        if rows.tokens is None or not (rows.faults if self.held else width > self.asked):
            return rows
        faults = {fault.at: fault for fault in rows.faults}
        for row, (tokens, frames) in enumerate(zip(map(len, rows.tokens()), rows.frames)):
            other = faults.get(row)
            is_free = other is None or other.code == "unalignable" or other.remedy == "logged"
            if not (is_free and self.overfull(tokens, frames)):
                continue
            needed = (tokens - 1) // frames + 2
            effect = f"widened the prune range from {self.asked} to {needed}"
            if self.held:
                effect = f"needs a prune range of {needed}, not {self.asked}"
            found = f"has {tokens} tokens in {frames} output frames, which {effect}"
            details = {"frames": frames, "range": needed}
            remedy: Any = "dropped" if self.held else "logged"
            faults[row] = Fault(CODE, remedy, found, row, details, own=self.held)
        return rows._replace(faults=list(faults.values()))


def prune_ranges(
    original: Callable[..., Tensor], px_grad: Tensor, py_grad: Tensor, boundary: Any, s_range: int
) -> Tensor:
    call = current(px_grad)
    if call is None or getattr(boundary, "shape", None) != (len(px_grad), 4):
        return original(px_grad, py_grad, boundary, s_range)
    tokens, frames = boundary[:, 2], boundary[:, 3]
    # These rows add nothing to the loss, so they are given a span that asks nothing of the range.
    idle = frames < 1
    left_out = call.scratch.pop("k2 left out", None)
    if left_out is not None and left_out.shape == idle.shape:
        idle = idle | left_out
    if px_grad.shape[-1] == py_grad.shape[-1]:
        # The modified and the constrained RNN-T emit at most one token a frame.
        idle = idle | (tokens > frames)
    else:
        call.plan.batches.checker.loss_needs_tokens = True
        if px_grad.shape[1] == 0:
            refuse(call, "bad-loss-input", NO_TOKENS)
        pruning = call.scratch["k2 pruning"] = Pruning(s_range, is_requested(call, CODE))
        idle = idle | pruning.overfull(tokens, frames) if pruning.held else idle
    ends = torch.stack([tokens.masked_fill(idle, 0), frames.clamp(min=1)], 1)
    return original(px_grad, py_grad, torch.cat([boundary[:, :2], ends], 1), s_range)
