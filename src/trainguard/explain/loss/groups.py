"""Finds a reshape that counted on the rows which the guard has taken out of a batch.

`embeddings.view(speakers, 4, -1)` raises no error if the values that are left happen to divide.
Each new row then holds parts of two utterances, and the loss would train on that. Likewise,
`embeddings.view(-1, 2, width)` would pair each later row with a stranger.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Any

from torch import Tensor

from ... import tree
from ...batch.nemo import has_fused_joint
from ...compat.autograd import cut_of_first_axis, shapes_of_view, size_before_slice
from ...incidents.findings import Finding
from ...watch.loss.call import Call
from ...watch.step.passes import graph_nodes

NEEDS_WHOLE_BATCHES = "Your function needs batches of full size, so a bad row costs its batch."
_REGROUPED = "the function groups the rows by their places, which have moved"
# An axis with more entries than this for each row is one of frames, as in a packed sequence.
_MOST_COPIES = 4


def cut_across(call: Call, losses: Sequence[Tensor]) -> list[Finding]:
    tensors = [each for value in call.kept.values() for each in tree.tensors(value) if each.dim()]
    row_counts = set(map(len, tensors))
    rows = len(call.batches[0].utterances) or len(max(tensors, key=Tensor.numel, default=()))
    # Where the loader has dropped rows too, the places of all that are gone are not known.
    gaps = call.places[0] if call.places and not call.is_remade else None
    nodes = [n for n in graph_nodes(loss.grad_fn for loss in losses) if _may_have_rows(n, rows)]
    if _takes_halves(nodes, rows) and not any(map(has_fused_joint, call.all_modules())):
        return _skipped(_REGROUPED)
    for node in nodes:
        before, after = shapes_of_view(node) or ((), ())
        if before and before[0] in row_counts and _mixes_rows(before[0], after):
            return _skipped(f"a reshape from {before} to {after} cuts across those that are left")
        if _regroups(node, before, after, rows, gaps):
            return _skipped(_REGROUPED)
    return []


def _may_have_rows(node: Any, rows: int) -> bool:
    """A weight, or a stretch of packed frames, may be as long as the batch by chance."""
    source = node.next_functions[0][0] if node.next_functions else None
    is_of_frames = size_before_slice(source) > _MOST_COPIES * rows
    return not (is_of_frames or hasattr(source, "variable") or _ends_linear(node, source))


def _ends_linear(node: Any, source: Any) -> bool:
    """A linear layer folds the leading axes into one, and this view unfolds them again."""
    kind = "" if source is None else source.name()
    if kind == "AddmmBackward0" and (folding := source.next_functions[1][0]) is not None:
        folded, unfolded = shapes_of_view(folding), shapes_of_view(node)
        return bool(folded and unfolded and tuple(folded[0][:-1]) == tuple(unfolded[1][:-1]))
    return kind == "MmBackward0" and node.name() == "UnsafeViewBackward0"


def _takes_halves(nodes: Sequence[Any], rows: int) -> bool:
    """A decoder over sorted rows takes half of them too, but as one of many beginnings."""
    cuts = filter(None, map(cut_of_first_axis, nodes))
    return rows > 2 and {end for length, end, _ in cuts if length == rows > end} == {rows / 2}


def _skipped(why: str) -> list[Finding]:
    found = f"the guard had taken rows out of this batch, and {why}."
    return [Finding("bad-shape", found, "skipped", fix=NEEDS_WHOLE_BATCHES)]


def _regroups(
    node: Any, before: Sequence[int], after: Sequence[int], rows: int, gaps: Sequence[int] | None
) -> bool:
    """Groups of neighbours survive the loss of whole groups."""
    length, _, size = cut_of_first_axis(node) or (before[0] if before else 0, 0, 1)
    if length != rows:
        return False
    size = next((rows // n for n in accumulate(after, mul) if 1 < n < rows), size)
    if size == 1:
        return False
    return gaps is None or len(gaps) != size * len({place // size for place in gaps})


def _mixes_rows(rows: int, shape: Sequence[int]) -> bool:
    """A sound reshape joins whole rows or splits each alike, at every one of its axes."""
    return rows > 0 and any(n and rows % n and n % rows for n in accumulate(shape, mul))
