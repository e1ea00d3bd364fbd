"""Stands in for k2's `DenseFsaVec`, `intersect_dense` and `CtcLoss`."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..device import Values, read_lists, to_device_of
from ..explain.loss.refusal import refuse
from ..incidents.findings import Fault
from ..incidents.text import count, some
from ..patching import Patch
from ..watch.loss.call import Call
from ..watch.loss.running import current
from . import gain
from .k2_graphs import graph_count, looped_tokens, shortest_path, stray_labels
from .masking import leave_out, observe
from .rows import bad_token, unalignable
from .screened import BadRows, LossRows, Screened

_signature = functools.cache(inspect.signature)
# Only the segments lead from k2's sorted rows back to the batch, and k2 does not keep them.
_segments: weakref.WeakKeyDictionary[Any, LossRows] = weakref.WeakKeyDictionary()


class _Lattices(NamedTuple):
    """What `intersect_dense` hands to the `CtcLoss` that called it."""

    # The first has a number for each segment, which is NaN if the segment's scores hold one.
    numbers: list[Tensor]
    explain: Callable[[Values], LossRows]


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
    rows = LossRows([n for _, _, n in segments], segments=[(r, start) for r, start, _ in segments])

    def refuse_segments(bad: list[int]) -> None:
        if bad:
            found = (
                f"k2 was given the segment {some(segments[i] for i in bad)} (row, start, frames), "
                f"for an output of {size} rows and {width} frames, with "
                f"allow_truncate={allow_truncate}."
            )
            refuse(call, "bad-loss-input", found, rows, bad)

    limit = width + allow_truncate
    refuse_segments(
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
        refuse_segments([index for index, frames in enumerate(rows.frames) if frames == 0])
        raise
    _segments[dense] = rows


def _intersect(signature: inspect.Signature, original: Callable[..., Any], *args: Any) -> Any:
    given = signature.bind(None, *args).arguments
    graphs, dense = given["a_fsas"], given["b_fsas"]
    call = current(dense.scores)
    if call is None:
        return original(*args)
    frames = dense.duration.tolist()
    rows = _segments.get(dense) or LossRows(frames, segments=[])
    pairs = _pair_up(call, rows, frames, graph_count(graphs), given.get("a_to_b_map"))
    vocabulary = dense.scores.shape[1] - 1
    # `_ctc_loss` sets this once it has made the labels safe. It may then leave rows out.
    stray: dict[int, int] | None = call.scratch.pop("k2 ctc", None)
    scored_by_user = stray is None
    if stray is None and (stray := stray_labels(graphs, vocabulary)):
        ids = some(stray.values())
        found = f"a k2 graph has token id {ids}, outside the vocabulary of {vocabulary}."
        bad = [segment for graph, segment in pairs if graph in stray]
        refuse(call, "bad-token", found, rows, bad, own=True)

    result = original(*args)
    states = given["out_fsa"][0].arcs.row_splits(1)
    if len(states) - 1 < len(pairs):
        call.plan.reporter.log.once(
            "shared graph",
            f"k2's intersect_dense scored only the first of {len(pairs)} segments with its one "
            "graph. Repeat the graph for each segment, or use intersect_dense_pruned.",
        )
    # Each segment ends in one frame of k2's own, and column 0 is k2's own as well.
    ends = torch.tensor([0, *frames]).add(1).cumsum(0).sub(1).to(dense.scores.device)
    nan_frames = dense.scores.detach()[:, 1:].amax(1).isnan()
    nan_so_far = torch.constant_pad_nd(nan_frames.cumsum(0), (1, 0))[ends]
    poisoned = nan_so_far[1:] > nan_so_far[:-1]
    by_segment = torch.zeros_like(poisoned, dtype=torch.float32).masked_fill(poisoned, float("nan"))
    # Only the arcs are kept, since a graph's scores may be part of the autograd graph.
    explain = functools.partial(
        _explain, rows, pairs, graphs.arcs, stray or {}, vocabulary, scored_by_user
    )
    if scored_by_user:
        observe(call, dense.scores, [by_segment, states], explain)
    else:
        call.scratch["k2 lattices"] = _Lattices([by_segment, states], explain)
    return result


def _explain(
    rows: LossRows,
    pairs: list[tuple[int, int]],
    arcs: Any,
    stray: dict[int, int],
    vocabulary: int,
    scored_by_user: bool,
    values: Values,
) -> LossRows:
    by_segment, states, *losses = values
    with_nan = [segment for segment, value in enumerate(by_segment) if value != value]
    faults = []
    for (graph, segment), first, last in zip(pairs, states, states[1:]):
        if graph in stray:
            faults.append(bad_token(segment, stray[graph], vocabulary))
        elif first == last and segment not in with_nan:
            fault = _why_no_path(segment, rows.frames[segment], shortest_path(arcs, graph))
            faults.append(fault._replace(remedy="logged") if scored_by_user else fault)
    return rows._replace(faults=faults, with_nan=with_nan, losses=losses[0] if losses else ())


def _pair_up(
    call: Call, rows: LossRows, frames: list[int], graphs: int, a_to_b_map: Tensor | None
) -> list[tuple[int, int]]:
    """The graph and the segment of each lattice. Refuses what would crash k2."""
    segments = len(frames)
    given = f"k2 was given {count(graphs, 'graph')} for {count(segments, 'segment')}"
    if a_to_b_map is None:
        pairs = [(index if graphs > 1 else 0, index) for index in range(segments)]
        if graphs not in (1, segments):
            refuse(call, "bad-loss-input", f"{given}. It needs one each, or one for all.")
    else:
        pairs = list(enumerate(a_to_b_map.tolist()))
        if len(pairs) != graphs or not all(0 <= segment < segments for _, segment in pairs):
            found = f"{given}, which a_to_b_map [{some(s for _, s in pairs)}] does not pair up."
            refuse(call, "bad-loss-input", found)
    order = [segment for _, segment in pairs if 0 <= segment < segments]
    late = [b for a, b in zip(order, order[1:]) if frames[b] > frames[a]]
    if late:
        found = (
            f"k2 needs its segments sorted by decreasing length, and they are unsorted: "
            f"{some(frames, 10)} frames."
        )
        refuse(call, "bad-loss-input", found, rows, late)
    return pairs


def _why_no_path(segment: int, frames: int, needed: int | None) -> Fault:
    if needed is None:
        return Fault("no-path", "dropped", "has a graph with no path to its final state", segment)
    if frames < needed:
        return unalignable(segment, frames, needed)
    found = f"has a graph with no path of {frames} frames and a finite score"
    return Fault("no-path", "dropped", found, segment, own=False)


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
    numbers, explain = call.scratch.pop("k2 lattices")
    if call.is_measured and not stray and graph_count(graphs) == len(dense.duration):
        targets, counts = looped_tokens(graphs)
        if len(targets):
            gain.measure(call, dense.scores, _gain, dense.duration, targets, counts)
    size, bad_tokens = len(losses), None
    if stray:
        bad_tokens = _flags(list(stray), losses)

    def causes() -> list[BadRows]:
        # Only a search of the graph tells the causes apart, and k2 waits for the device anyway.
        faults = [
            fault for fault in explain(read_lists(numbers)).faults if fault.code != "bad-token"
        ]
        return [BadRows(fault.code, _flags([fault.at], losses), fault.own) for fault in faults]

    infinite = losses.isposinf() & ~numbers[0][:size].isnan()
    screened = Screened(
        losses / given["target_lengths"] if module.reduction == "mean" else losses,
        bad_tokens,
        infinite,
        ("unalignable", "no-path"),
        causes,
        [*numbers, losses],
        explain,
        reduction=lambda: module.reduction,
        segments=_segments.get(dense, LossRows((), segments=[])).segments,
    )
    kept = leave_out(call, screened)
    if module.reduction == "none":
        return kept
    return kept.sum() if module.reduction == "sum" else kept.mean()


def _gain(scores: Tensor, on_host: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
    """`scores` hold one segment after another, each with a last frame and a column of k2's own."""
    frames, sizes = to_device_of(on_host, scores), (on_host + 1).tolist()
    padded = torch.nn.utils.rnn.pad_sequence(list(scores[:, 1:].float().split(sizes)))

    def loss_of(tokens: Tensor) -> Tensor:
        given = on_host.clamp(min=1).tolist(), counts.tolist(), 0, 0
        # `torch.ctc_loss` has a stand-in, which would take this for a loss of the user's.
        return torch.ops.aten.ctc_loss(padded, tokens, *given)  # type: ignore[no-any-return]

    return gain.of_ctc(padded, targets, frames, counts, 0, loss_of(targets), loss_of)


def _flags(rows: list[int], losses: Tensor) -> Tensor:
    return torch.tensor([row in rows for row in range(len(losses))], device=losses.device)
