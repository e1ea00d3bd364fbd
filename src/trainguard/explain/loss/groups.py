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
from ...compat.autograd import cut_of_first_axis, shapes_of_view
from ...incidents.findings import Finding
from ...watch.loss.call import Call
from ...watch.step.passes import graph_nodes

NEEDS_WHOLE_BATCHES = "Your function needs batches of full size, so a bad row costs its batch."


def cut_across(call: Call, losses: Sequence[Tensor]) -> list[Finding]:
    tensors = [each for value in call.kept.values() for each in tree.tensors(value) if each.dim()]
    row_counts = set(map(len, tensors))
    rows = len(call.batches[0].utterances) or len(max(tensors, key=Tensor.numel, default=()))
    # Where the loader has dropped rows too, the places of all that are gone are not known.
    gaps = call.places[0] if call.places and not call.is_remade else None
    for node in graph_nodes(loss.grad_fn for loss in losses):
        before, after = shapes_of_view(node) or ((), ())
        if before and before[0] in row_counts and _mixes_rows(before[0], after):
            return _skipped(f"a reshape from {before} to {after} cuts across those that are left")
        if _regroups(node, before, after, rows, gaps):
            return _skipped("the function groups the rows by their places, which have moved")
    return []


def _skipped(why: str) -> list[Finding]:
    found = f"the guard had taken rows out of this batch, and {why}."
    return [Finding("bad-shape", found, "skipped", fix=NEEDS_WHOLE_BATCHES)]


def _regroups(
    node: Any, before: Sequence[int], after: Sequence[int], rows: int, gaps: Sequence[int] | None
) -> bool:
    """Groups of neighbours survive the loss of whole groups, and a batch's two halves do not."""
    length, end, size = cut_of_first_axis(node) or (before[0] if before else 0, 0, 1)
    if length != rows:
        return False
    size = next((rows // n for n in accumulate(after, mul) if 1 < n < rows), size)
    if size == 1:
        return 2 * end == rows > 2
    return gaps is None or len(gaps) != size * len({place // size for place in gaps})


def _mixes_rows(rows: int, shape: Sequence[int]) -> bool:
    """A sound reshape joins whole rows or splits each alike, at every one of its axes."""
    return rows > 0 and any(n and rows % n and n % rows for n in accumulate(shape, mul))
