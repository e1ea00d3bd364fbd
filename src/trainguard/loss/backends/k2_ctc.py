"""Stands in for k2's `DenseFsaVec`, `intersect_dense` and `CtcLoss`."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...device import Values
from ...incidents.text import count, some
from ..blame import utterances_of
from ..call import Call, RowFault, Rows, Term, current
from ..patches import Patch
from ..rows import bad_token, unalignable
from .k2_graphs import graph_count, shortest_path, stray_labels

_signature = functools.cache(inspect.signature)
# Only the segments lead from k2's sorted rows back to the batch, and k2 does not keep them.
_segments: weakref.WeakKeyDictionary[Any, Rows] = weakref.WeakKeyDictionary()


def patches() -> list[Patch]:
    k2 = sys.modules["k2"]
    # Every reference to intersect_dense, however it was imported, ends in this function.
    intersect = sys.modules["k2.autograd"]._IntersectDenseFunction
    return [
        Patch(k2.DenseFsaVec, "__init__", _dense),
        Patch(intersect, "apply", functools.partial(_intersect, _signature(intersect.forward))),
        Patch(k2.CtcLoss, "forward", _ctc_loss),
    ]


def _dense(
    original: Callable[..., None],
    dense: Any,
    log_probs: Tensor,
    supervision_segments: Tensor,
    allow_truncate: int = 0,
) -> None:
    call = current(log_probs)
    if call is None or log_probs.dim() != 3 or supervision_segments.shape[1:] != (3,):
        return original(dense, log_probs, supervision_segments, allow_truncate)
    segments = supervision_segments.tolist()
    size, width, _ = log_probs.shape
    rows = Rows(
        [frames for _, _, frames in segments],
        segments=[(row, start) for row, start, _ in segments],
        output_rows=size,
    )

    def refuse(bad: list[int]) -> None:
        if bad:
            found = (
                f"k2 was given the segment {some(segments[i] for i in bad)} (row, start, frames), "
                f"for an output of {size} rows and {width} frames, with "
                f"allow_truncate={allow_truncate}."
            )
            call.refuse("bad-loss-input", found, _utterances(call, rows, bad))

    limit = width + allow_truncate
    refuse(
        [
            index
            for index, (row, start, frames) in enumerate(segments)
            if not (0 <= row < size and 0 <= start < width and 0 <= frames <= limit - start)
        ]
    )
    try:
        original(dense, log_probs, supervision_segments, allow_truncate)
    except AssertionError:
        # Only older versions of k2 object to these.
        refuse([index for index, frames in enumerate(rows.frames) if frames == 0])
        raise
    _segments[dense] = rows


def _intersect(signature: inspect.Signature, original: Callable[..., Any], *args: Any) -> Any:
    given = signature.bind(None, *args).arguments
    graphs, dense = given["a_fsas"], given["b_fsas"]
    call = current(dense.scores)
    if call is None:
        return original(*args)
    frames = dense.duration.tolist()
    rows = _segments.get(dense) or Rows(frames, segments=[], output_rows=-1)
    pairs = _pair_up(call, rows, frames, graph_count(graphs), given.get("a_to_b_map"))
    vocabulary = dense.scores.shape[1] - 1
    # Set by `_ctc_loss`, which has made the labels safe and may leave rows out.
    stray: dict[int, int] | None = call.scratch.pop("k2 ctc", None)
    own_loss = stray is None
    if stray is None and (stray := stray_labels(graphs, vocabulary)):
        ids = some(stray.values())
        found = f"a k2 graph has token id {ids}, outside the vocabulary of {vocabulary}."
        bad = [segment for graph, segment in pairs if graph in stray]
        call.refuse("bad-token", found, _utterances(call, rows, bad), own=True)

    result = original(*args)
    states = given["out_fsa"][0].arcs.row_splits(1)
    if len(states) - 1 < len(pairs):
        call.reporter.log.once(
            "shared graph",
            f"k2's intersect_dense scored only the first of {len(pairs)} segments with its one "
            "graph. Repeat the graph for each segment, or use intersect_dense_pruned.",
        )
    # Each segment ends in one frame of k2's own, and column 0 is k2's own as well.
    ends = torch.tensor([0, *frames]).add(1).cumsum(0).sub(1).to(dense.scores.device)
    nan_frames = dense.scores.detach()[:, 1:].amax(1).isnan()
    nan_so_far = torch.constant_pad_nd(nan_frames.cumsum(0), (1, 0))[ends]
    poisoned = nan_so_far[1:] > nan_so_far[:-1]
    call.scratch["k2 poisoned"] = poisoned

    def judge(values: Values) -> Rows:
        with_nan = [segment for segment, flag in enumerate(values[1].tolist()) if flag]
        faults = []
        for (graph, segment), first, last in zip(pairs, values[0], values[0][1:]):
            if stray and graph in stray:
                faults.append(bad_token(segment, stray[graph], vocabulary))
            elif first == last and segment not in with_nan:
                fault = _why_no_path(segment, frames[segment], shortest_path(graphs, graph))
                faults.append(fault._replace(remedy="logged") if own_loss else fault)
        return replace(rows, faults=faults, with_nan=with_nan)

    call.terms.append(Term([states, poisoned], judge, dense.scores.requires_grad))
    return result


def _pair_up(
    call: Call, rows: Rows, frames: list[int], graphs: int, a_to_b_map: Tensor | None
) -> list[tuple[int, int]]:
    """The graph and the segment of each lattice. Refuses what would crash k2."""
    segments = len(frames)
    given = f"k2 was given {count(graphs, 'graph')} for {count(segments, 'segment')}"
    if a_to_b_map is None:
        pairs = [(index if graphs > 1 else 0, index) for index in range(segments)]
        if graphs not in (1, segments):
            call.refuse("bad-loss-input", f"{given}. It needs one each, or one for all.", None)
    else:
        pairs = list(enumerate(a_to_b_map.tolist()))
        if len(pairs) != graphs or not all(0 <= segment < segments for _, segment in pairs):
            found = f"{given}, which a_to_b_map [{some(s for _, s in pairs)}] does not pair up."
            call.refuse("bad-loss-input", found, None)
    order = [segment for _, segment in pairs if 0 <= segment < segments]
    late = [b for a, b in zip(order, order[1:]) if frames[b] > frames[a]]
    if late:
        found = (
            f"k2 needs its segments sorted by decreasing length, and they are unsorted: "
            f"{some(frames, 10)} frames."
        )
        call.refuse("bad-loss-input", found, _utterances(call, rows, late))
    return pairs


def _why_no_path(segment: int, frames: int, needed: int | None) -> RowFault:
    if needed is None:
        return RowFault(
            segment, "no-path", "dropped", "has a graph with no path to its final state"
        )
    if frames < needed:
        return unalignable(segment, frames, needed)
    found = f"has a graph with no path of {frames} frames and a finite score"
    return RowFault(segment, "no-path", "dropped", found, own=False)


def _ctc_loss(original: Callable[..., Tensor], module: Any, *args: Any, **kwargs: Any) -> Tensor:
    given = dict(_signature(original).bind(module, *args, **kwargs).arguments)
    graphs, dense = given["decoding_graph"], given["dense_fsa_vec"]
    call = current(dense.scores)
    if call is None:
        return original(module, *args, **kwargs)
    vocabulary = dense.scores.shape[1] - 1
    stray = stray_labels(graphs, vocabulary)
    if stray:
        labels = graphs.labels
        safe = given["decoding_graph"] = graphs.clone()
        safe.labels = labels.masked_fill((labels < -1) | (labels >= vocabulary), vocabulary - 1)
    by_row = given["self"] = copy.copy(module)
    by_row.reduction = "none"
    call.scratch["k2 ctc"] = stray
    try:
        losses = original(**given)
    finally:
        call.scratch.pop("k2 ctc", None)
    pathless = losses.isposinf() & ~call.scratch.pop("k2 poisoned")[: len(losses)]
    # Which of the two it is shows only in the graph, so one that may be repaired decides.
    code = "unalignable" if call.reporter.settings.intervenes("unalignable") else "no-path"
    bad = {code: pathless}
    if stray:
        flags = [(row if graph_count(graphs) > 1 else 0) in stray for row in range(len(losses))]
        bad["bad-token"] = torch.tensor(flags, device=losses.device)
    left_out = call.rows_to_leave_out(bad)
    if module.reduction == "mean":
        losses /= given["target_lengths"]
    if left_out is not None:
        losses = losses.masked_fill(left_out, 0)
    if module.reduction == "none":
        return losses
    return losses.sum() if module.reduction == "sum" else losses.mean()


def _utterances(call: Call, rows: Rows, segments: list[int]) -> list[int] | None:
    known = utterances_of(rows, call.ticket)
    return known and sorted({known[segment] for segment in segments})
