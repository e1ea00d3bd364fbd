"""Stands in for the two stages of every k2 RNN-T loss: its log-probs, then its recursion.

Both are looked up inside k2's own module, so it does not matter how the user imported the loss,
and k2 still does the reduction itself.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..callers import caller_variable
from ..device import Values
from ..explain.loss.refusal import refuse
from ..patching import CodePatch, Patch
from ..watch.loss.call import Call
from ..watch.loss.running import current
from . import gain
from .k2_pruning import CODE, NO_TOKENS, Pruning, prune_ranges
from .masking import leave_out
from .rows import INFINITE_CODES, causes_of, explain_rows, rows_with_bad_tokens, shielded
from .screened import DECODER_SLACK, BadRows, LossRows, Screened

_FIRST_STAGES = ("", "_smoothed", "_pruned", "_joint")
_signature = cache(inspect.signature)


class _FirstStage(NamedTuple):
    symbols: Tensor
    safe: Tensor
    vocabulary: int
    blank: int
    # The most tokens that one frame can emit, if there is a limit.
    per_frame: int | None
    # The targets were cut to this width, because this k2 takes no more tokens than frames.
    cut_to: int | None
    pruning: Pruning | None
    # Its lattice has scores only along the likely paths.
    is_pruned: bool


def patches() -> list[Patch]:
    module = sys.modules["k2.rnnt_loss"]
    first = [Patch(module, f"get_rnnt_logprobs{kind}", _log_probs) for kind in _FIRST_STAGES]
    if hasattr(module, "get_hat_logprobs_pruned"):
        first.append(Patch(module, "get_hat_logprobs_pruned", _hat_log_probs))
    ranges = CodePatch(module.get_rnnt_prune_ranges, prune_ranges)
    return [*first, ranges, Patch(module, "mutual_information_recursion", _recursion)]


@cache
def _rejects_empty_batches() -> bool:
    """k2 1.23 does, and 1.24 does not."""
    log_probs, scores = sys.modules["k2"].get_rnnt_logprobs, torch.zeros(1, 1, 2)
    try:
        log_probs(scores, scores, torch.zeros(1, 0, dtype=torch.long), 0)
    except (AssertionError, RuntimeError):
        return True
    return False


def _hat_log_probs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its modified type asserts that the padded targets are no wider than the padded frames."""

    def without_assertion(**given: Any) -> Any:
        width = given["logits"].shape[1]
        if given.get("rnnt_type") != "modified" or given["symbols"].shape[1] <= width:
            return original(**given)
        # The regular type gives the same numbers, and one more frame.
        px, py = original(**{**given, "rnnt_type": "regular", "boundary": None})
        return px[:, :, :width], py

    given = _signature(original).bind(*args, **kwargs).arguments
    return _first_stage(without_assertion, original, dict(given))


def _log_probs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = _signature(original).bind(*args, **kwargs).arguments
    return _first_stage(original, original, dict(given))


def _first_stage(
    run: Callable[..., Any], original: Callable[..., Any], given: dict[str, Any]
) -> Any:
    scores: Any = given.get("am", given.get("logits"))
    call = current(scores)
    if call is None or given["symbols"].dim() != 2 or scores.dim() < 3:
        return original(**given)
    if _rejects_empty_batches():
        call.plan.batches.checker.loss_needs_tokens = True
    regular = given.get("rnnt_type", "regular") == "regular" and not given.get("modified")
    symbols, width, vocabulary = given["symbols"], scores.shape[1], scores.shape[-1]
    safe = given["symbols"] = symbols.clamp(0, vocabulary - 1)
    if given.get("boundary") is not None:
        # This stage uses the boundary as an index. The recursion gets it unchanged, and checks it.
        boundary = given["boundary"] = given["boundary"].clamp(0, width)
        if not regular and boundary.shape[1:] == (4,):
            # k2 1.24 asserts here that each row has a frame for each token.
            boundary[:, 2].clamp_(max=boundary[:, 3])
    cut_to = None
    try:
        result = run(**given)
    except AssertionError:
        if symbols.shape[1] == 0:
            refuse(call, "bad-loss-input", NO_TOKENS)
        if symbols.shape[1] <= width:
            raise
        cut_to = width
        result = run(**_cut(given, width))
    pruning = call.scratch.get("k2 pruning") if regular and "ranges" in given else None
    per_frame = given["ranges"].shape[2] - 1 if "ranges" in given else None
    call.scratch["k2 rnnt"] = _FirstStage(
        symbols,
        safe,
        vocabulary,
        given["termination_symbol"],
        per_frame if regular else 1,
        cut_to,
        pruning,
        "ranges" in given,
    )
    return result


def _cut(given: dict[str, Any], width: int) -> dict[str, Any]:
    """Only rows with more tokens than the batch has frames lose any, and they are left out."""
    cut = {**given, "symbols": given["symbols"][:, :width]}
    if "lm" in given:
        cut["lm"] = given["lm"][:, : width + 1]
    elif "ranges" in given:
        ranges = given["ranges"]
        cut["ranges"] = ranges - (ranges[:, :, -1:] - width).clamp(min=0)
    else:
        cut["logits"] = given["logits"][:, :, : width + 1]
    return cut


def _recursion(
    original: Callable[..., Any],
    px: Tensor,
    py: Tensor,
    boundary: Tensor | None = None,
    return_grad: bool = False,
) -> Any:
    call = current(px)
    first: _FirstStage | None = call.scratch.pop("k2 rnnt", None) if call else None
    if call is None or first is None:
        return original(px=px, py=py, boundary=boundary, return_grad=return_grad)
    size, width, cut_to = len(px), py.shape[2], first.cut_to
    if boundary is None:
        whole = [0, 0, first.symbols.shape[1], width]
        boundary = torch.tensor([whole] * size, device=px.device)
    passed = boundary
    if cut_to is not None:
        passed = boundary.clone()
        passed[:, 2].clamp_(max=cut_to)
    px, py = shielded(px), shielded(py)
    try:
        result = original(px=px, py=py, boundary=passed, return_grad=return_grad)
    except AssertionError:
        _refuse_boundary(call, boundary, first.symbols.shape[1], width)
        raise
    scores = result[0] if return_grad else result
    lengths, frames = boundary[:, 2], boundary[:, 3]
    # k2's recursion can turn NaN into -inf, which would pass for an unalignable row.
    poisoned = scores.isneginf() & py.detach().amax((1, 2)).isnan()
    losses = -scores
    if cut_to is not None:
        losses = losses.masked_fill(lengths > cut_to, float("inf"))
    raw = losses.detach().masked_fill(poisoned, float("nan"))
    infinite, per_frame = raw.isposinf(), first.per_frame
    if call.is_measured and not first.is_pruned:
        gain.measure(call, px, _gain, py, passed, original, raw)

    def too_short() -> Tensor:
        short = frames * per_frame < lengths.clamp(min=1) if per_frame else frames < 1
        return short if cut_to is None else short | (lengths > cut_to)

    def causes() -> list[BadRows]:
        if first.pruning is None or not first.pruning.held:
            return causes_of(infinite, too_short())
        overfull = first.pruning.overfull(lengths, frames)
        return [BadRows(CODE, infinite & overfull), *causes_of(infinite & ~overfull, too_short())]

    held = first.pruning is not None and first.pruning.held
    screened = Screened(
        losses,
        rows_with_bad_tokens(first.symbols, first.safe, lengths),
        infinite,
        (*INFINITE_CODES, CODE) if held else INFINITE_CODES,
        causes,
        [raw, first.symbols, lengths, frames],
        partial(_explain, *first[2:-1]),
        reduction=lambda: caller_variable("reduction", "k2"),
    )
    scores = -leave_out(call, screened, [(px, 0), (py, 0)])
    if not return_grad:
        return scores
    call.scratch["k2 left out"] = call.row_losses[-1].left_out
    return scores, result[1]


def _gain(
    px: Tensor, py: Tensor, boundary: Tensor, recursion: Callable[..., Tensor], own: Tensor
) -> Tensor:
    def backwards(scores: Tensor) -> Tensor:
        times = gain.reversed_frames(boundary[:, 3], scores.shape[2])
        return scores.gather(2, times[:, None].expand_as(scores))

    other = -recursion(px=backwards(px), py=backwards(py), boundary=boundary)
    return gain.columns(own, other, gain.if_reversible(boundary[:, 2]))


def _explain(
    vocabulary: int,
    blank: int,
    per_frame: int | None,
    cut_to: int | None,
    pruning: Pruning | None,
    values: Values,
) -> LossRows:
    rows = explain_rows(
        vocabulary, blank, partial(_needed, per_frame, cut_to), values, slack=DECODER_SLACK
    )
    return rows if pruning is None or per_frame is None else pruning.explain(rows, per_frame + 1)


def _needed(per_frame: int | None, cut_to: int | None, tokens: Sequence[int]) -> int:
    if cut_to is not None and len(tokens) > cut_to:
        return len(tokens)
    return max(math.ceil(len(tokens) / per_frame) if per_frame else 1, 1)


def _refuse_boundary(call: Call, boundary: Tensor, tokens: int, width: int) -> None:
    if boundary.dim() != 2 or boundary.shape[1] != 4:
        return
    ends = boundary.tolist()
    bad = [
        row
        for row, (first, start, last, end) in enumerate(ends)
        if not (0 <= first <= last <= tokens and 0 <= start <= end <= width)
    ]
    if bad:
        refuse(
            call,
            "bad-loss-input",
            f"row {bad[0]} of k2's boundary is {ends[bad[0]]}, outside the {tokens} tokens and "
            f"{width} frames of the batch.",
            LossRows([each[3] for each in ends]),
            bad,
        )
