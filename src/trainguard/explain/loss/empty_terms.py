"""Tells a loss that is NaN only since one of its terms is a mean over nothing.

Such a term, as on a batch with no confident label or no voiced frame, adds no gradient. The other
terms train as they do unguarded, and the step's own check still sees any gradient that is bad.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ...compat.autograd import is_linear, is_mean_of_nothing
from ...incidents.findings import Finding
from ...watch.step.passes import graph_nodes

ADVICE = Finding(
    "non-finite-loss",
    "the loss is nan, since one of its terms is a mean over nothing. That term adds no gradient.",
    "logged",
    wording={"logged": "Changed nothing."},
    fix="To log a finite loss, divide that term's sum by a count of at least one.",
    topic="empty term",
)


def has_empty_term(losses: Sequence[Tensor]) -> bool:
    """A mean of nothing that goes on through a layer is no term, and spoils the gradients."""
    terms = graph_nodes((loss.grad_fn for loss in losses), lambda node: not is_linear(node))
    return any(map(is_mean_of_nothing, terms))
