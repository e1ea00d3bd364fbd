"""Looks inside a k2 graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def shortest_path(arcs: Any, index: int) -> int | None:
    """The fewest frames that reach the final state of one graph; `None` if none do."""
    ragged = arcs.index(0, index)[0] if arcs.num_axes() == 3 else arcs
    following: dict[int, list[tuple[int, int]]] = {}
    for source, target, label in ragged.values()[:, :3].tolist():
        following.setdefault(source, []).append((target, label))
    frontier, seen, frames = {0}, {0}, 0
    while frontier:
        steps = [arc for state in frontier for arc in following.get(state, ())]
        # The arc into the final state has the label -1, and takes no frame.
        if any(label == -1 for _, label in steps):
            return frames
        frontier = {target for target, _ in steps} - seen
        seen |= frontier
        frames += 1
    return None


def stray_labels(graphs: Any, vocabulary: int) -> dict[int, int]:
    """For each graph with a label outside the vocabulary, one such label. This read blocks."""
    labels = graphs.labels
    stray = ((labels < -1) | (labels >= vocabulary)).nonzero().flatten()
    if not len(stray):
        return {}
    if graphs.arcs.num_axes() == 2:
        return {0: int(labels[stray[0]])}
    owners = graphs.arcs.row_ids(1)[graphs.arcs.row_ids(2)[stray].long()]
    return dict(zip(owners.tolist(), labels[stray].tolist()))


def graph_count(graphs: Any) -> int:
    return int(graphs.arcs.dim0()) if graphs.arcs.num_axes() == 3 else 1


def looped_tokens(graphs: Any) -> tuple[Tensor, Tensor]:
    """Flat targets and their lengths. A CTC graph has a loop for each token. This read blocks."""
    arcs = graphs.arcs
    sources, targets, labels = arcs.values()[:, :3].long().T
    loops = ((sources == targets) & (labels > 0)).nonzero().flatten()
    is_one = arcs.num_axes() == 2
    owners = loops * 0 if is_one else arcs.row_ids(1)[arcs.row_ids(2)[loops].long()]
    return labels[loops], torch.bincount(owners, minlength=graph_count(graphs))
