"""Measures whether a loss depends on the audio, on scores that are already there.

Each row's scores are given tokens, or an order of frames, that cannot fit them. A model that
ignores its input loses nothing by that. The numbers go to the host with the loss.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..device import to_device_of
from ..watch import training
from ..watch.loss.call import Call

# Even a deaf model tells the edges of an utterance from the rest, so an eighth at each end stays.
_EDGE = 8
# Fewer tokens than this may fit their own audio backwards as well as forwards.
_FEWEST_TO_REVERSE = 4


def measure(call: Call, scores: Tensor, compute: Callable[..., Tensor], *args: Any) -> None:
    """For a call that `is_measured`. `compute` gives `columns` from the detached scores."""
    if not call.is_trial and training.gets_gradient(scores):
        with call.plan.reporter.log.survives("measure the audio gain"), torch.no_grad():
            call.measured.append(compute(scores.detach(), *args))


def columns(own: Tensor, other: Tensor, tokens: Tensor, *frames_and_blanks: Tensor) -> Tensor:
    """A row with no `tokens`, or with a loss that is not finite, counts for nothing."""
    return torch.stack([each.float() for each in (own, other, tokens, *frames_and_blanks)])


def reversed_frames(frames: Tensor, width: int) -> Tensor:
    """(rows, width) frames that play the inside of each row backwards."""
    ends = frames.clamp(0, width)[:, None].long()
    times = torch.arange(width, device=frames.device)
    edge = ends.div(_EDGE, rounding_mode="floor").clamp(min=1)
    return torch.where((times >= edge) & (times < ends - edge), ends - 1 - times, times)


def if_reversible(tokens: Tensor) -> Tensor:
    return tokens * (tokens >= _FEWEST_TO_REVERSE)


def of_ctc(
    scores: Tensor,
    targets: Tensor,
    frames: Tensor,
    lengths: Tensor,
    blank: int,
    own: Tensor,
    loss_of: Callable[[Tensor], Tensor],
) -> Tensor:
    """`scores` are (time, rows, tokens). `loss_of` scores other targets of the same lengths."""
    is_inside = torch.arange(len(scores), device=scores.device)[:, None] < frames
    blanks = ((scores.argmax(2) == blank) & is_inside).sum(0)
    foreign, is_whole = _foreign_tokens(to_device_of(targets, scores), lengths.long())
    tokens = lengths * is_whole if len(lengths) > 1 else if_reversible(lengths)
    return columns(own, loss_of(foreign), tokens, frames, blanks)


def _foreign_tokens(targets: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each row gets the start and the end of the next longer row. A lone row is reversed inside.

    It also says which rows have a partner that is long enough, as the longest may not.
    """
    count, places = len(lengths), torch.arange(targets.numel(), device=targets.device)
    ranked = lengths.argsort()
    partners = torch.cat([ranked[1:], ranked[-2:][:1]])[ranked.argsort()]
    sizes = lengths if targets.dim() == 1 else torch.full_like(lengths, targets.shape[1])
    ends = sizes.cumsum(0)
    starts, rows = ends - sizes, torch.searchsorted(ends, places, right=True).clamp(max=count - 1)
    others, at, own = partners[rows], places - starts[rows], lengths[rows]
    if count == 1:
        at = torch.where((at > 0) & (at < own - 1), own - 1 - at, at)
    at = torch.where(2 * at < own, at, at - own + lengths[others])
    foreign = targets.flatten()[(starts[others] + at).clamp(0, len(places) - 1)]
    return foreign.view(targets.shape), lengths[partners] >= lengths
