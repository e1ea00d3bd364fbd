"""Tells the other ranks which evaluation rows are lost, within a `Trainer`'s own gathers.

A lost row is sent as the lowest value of its type. With `eval_use_gather_object`, a gather gives a
list of rows in place of a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..explain.loss.scores import with_blanks

Gather = Callable[[Any], Any]


def gather_losses(
    gather: Gather, losses: Tensor, gaps: Sequence[int], rows: int, are_shares: bool
) -> tuple[Any, Any]:
    """The trainer repeats a batch's loss for each row. Returns those of the good rows, and which.

    The ranks' losses `are_shares` of one mean if each was divided by the labels of all.
    """
    every = range(len(losses))
    lost = every if gaps and len(gaps) == rows else [row for row in gaps if row in every]
    gathered = gather(_marked(losses, lost))
    good = _are_good(gathered, _mark(losses))
    if good.all():
        return gathered, good
    if not isinstance(gathered, Tensor):
        return list(compress(gathered, good)), good
    kept = gathered[np.flatnonzero(good)]
    if are_shares and len(kept):
        # A rank's share has shrunk with its rows already, so it must not weigh less as well.
        shares = torch.stack([each.max() for each in gathered.split(len(losses))])
        kept = torch.full_like(kept, float(shares[shares != _mark(losses)].mean()))
    return kept, good


def can_mark(value: Any, rows: int) -> bool:
    """A narrow integer may hold the mark as a value of its own."""
    has_rows = isinstance(value, Tensor) and value.shape[:1] == (rows,) and value.numel() > 0
    return has_rows and (value.is_floating_point() or value.dtype in (torch.int32, torch.int64))


def gather_rows(gather: Gather, value: Tensor, gaps: Sequence[int]) -> tuple[Any, Any]:
    """The rows of all ranks, with a blank for each lost one, and which are good."""
    gathered = gather(_marked(value, gaps))
    good = _are_good(gathered, _mark(value))
    lost = np.flatnonzero(~good).tolist()
    if isinstance(gathered, Tensor):
        return with_blanks(gathered, lost, len(good), True) if lost else gathered, good
    for row in lost:
        gathered[row] = with_blanks(gathered[row][None], [0], 1, True)[0]
    return gathered, good


def _mark(like: Tensor) -> float:
    return -torch.inf if like.is_floating_point() else torch.iinfo(like.dtype).min


def _marked(value: Tensor, rows: Sequence[int]) -> Tensor:
    places = torch.tensor(rows, dtype=torch.long, device=value.device) if rows else None
    return value if places is None else value.index_fill(0, places, _mark(value))


def _are_good(gathered: Any, mark: float) -> Any:
    if isinstance(gathered, Tensor):
        return (gathered.reshape(len(gathered), -1).amax(1) != mark).cpu().numpy()
    return np.array([bool(each.max() != mark) for each in gathered])
