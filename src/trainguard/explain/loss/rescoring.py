"""Gives an evaluation call the numbers of a batch that never held the rows which its loss left out.

The function may divide by a count of its own, and only a run without those rows shows the result.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from ... import tree
from ...compat.compiling import compilation_paused
from ...effects.habits import Before
from ...failures import unless_fatal
from ...parallel.collectives import CollectiveRefused
from ...watch.loss.call import Call
from ...watch.loss.results import find_losses, with_loss
from ...watch.loss.running import BackwardInRerun
from ..rerun import trial, why_not_again
from ..rows.call_ways import without_rows
from .scores import numbers_beside, shapes_of, with_shapes


def rescored(call: Call, result: Any, rows: Collection[int]) -> Any | None:
    """What it returns for each row stays as it is. `None` says that no rerun was possible."""
    if call.is_filled or not call.plan.policy.settings.locate or why_not_again(call):
        return None
    rerun = unless_fatal(_run_without, call, rows)
    if rerun is None:
        return None
    other, meters = rerun
    numbers = dict(_scalars(other))
    if numbers.keys() != dict(_scalars(result)).keys():
        return None
    if not all(torch.isfinite(loss).all() for _, loss in find_losses(other)):
        return None
    for path, value in (*numbers.items(), *_tallies(other, result)):
        result = with_loss(result, path, value)
    if meters is not None:
        meters.restore_totals(len(call.batches[0].utterances))
    return result


def _run_without(call: Call, rows: Collection[int]) -> tuple[Any, Before | None] | None:
    """The result, and any meters as that run leaves them. `None` if no run gets to its end."""
    results: list[Any] = []
    for smaller in islice(without_rows(call, rows), 1):
        smaller.is_rescoring = True
        with (
            suppress(CollectiveRefused, BackwardInRerun),
            compilation_paused(),
            trial(smaller, on_result=results.append),
        ):
            return results[0], None if call.before is None else call.before.as_now()
    return None


def _tallies(smaller: Any, whole: Any) -> tree.Located:
    """What keeps its shape without a row is a total, as a confusion matrix is."""
    return [pair for pair in with_shapes(smaller, shapes_of(whole)) if pair[1].numel() > 1]


def _scalars(result: Any) -> list[tuple[Any, Any]]:
    if isinstance(result, float):
        return [((), result)]
    losses = [(path, loss) for path, loss in find_losses(result) if loss.numel() == 1]
    # A list of numbers, or what stands beside a loss for each row, is about all the rows.
    has_totals = losses or not (find_losses(result) or isinstance(result, list))
    return [*losses, *numbers_beside(result)] if has_totals else []
