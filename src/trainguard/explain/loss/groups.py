"""Finds a reshape that counted on the rows which the guard has taken out of a batch.

`embeddings.view(speakers, 4, -1)` raises no error if the values that are left happen to divide.
Each new row then holds parts of two utterances, and the loss would train on that.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from torch import Tensor

from ... import tree
from ...compat.autograd import shapes_of_view
from ...incidents.findings import Finding
from ...watch.loss.call import Call
from ...watch.step.passes import graph_nodes

NEEDS_WHOLE_BATCHES = "Your function needs batches of full size, so a bad row costs its batch."


def cut_across(call: Call, losses: Sequence[Tensor]) -> list[Finding]:
    tensors = (each for value in call.kept.values() for each in tree.tensors(value))
    row_counts = {len(each) for each in tensors if each.dim()}
    views = map(shapes_of_view, graph_nodes(loss.grad_fn for loss in losses))
    for before, after in filter(None, views):
        if before and before[0] in row_counts and _mixes_rows(before[0], after):
            found = (
                "the guard had taken rows out of this batch, and a reshape from "
                f"{before} to {after} cuts across those that are left."
            )
            return [Finding("bad-shape", found, "skipped", fix=NEEDS_WHOLE_BATCHES)]
    return []


def _mixes_rows(rows: int, shape: Sequence[int]) -> bool:
    """A sound reshape joins whole rows or splits each alike, at every one of its axes."""
    return rows > 0 and any(n and rows % n and n % rows for n in accumulate(shape, mul))
