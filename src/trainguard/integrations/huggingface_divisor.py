"""A `Trainer` counts a step's labels before it computes their loss, and divides by that count.

The labels of a row that a rerun drops would stay in the count, and make the loss too small.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..guard import Guard

_COUNT, _IGNORED = "num_items_in_batch", -100


class _Counted:
    # The labels that the trainer has counted, while its call lasts.
    labels: Tensor | None = None


def guarded_compute_loss(trainer: Any, guard: Guard) -> Callable[..., Any]:
    """The rows that are left take over the weight of the dropped ones, so no rank need agree."""
    plain, counted = trainer.compute_loss, _Counted()

    @functools.wraps(plain)
    def of_rows_left(*args: Any, **kwargs: Any) -> Any:
        whole, left = counted.labels, _labels(args, kwargs)
        if whole is not None and left is not None and len(left) < len(whole):
            first = int(getattr(trainer, "_loss_shifts_labels", False))
            kept, had = (int(each[..., first:].ne(_IGNORED).sum()) for each in (left, whole))
            kwargs[_COUNT] = kwargs[_COUNT] * kept / had if kept else kwargs[_COUNT]
        return plain(*args, **kwargs)

    guarded = guard.loss(of_rows_left, batch="inputs")

    @functools.wraps(guarded)
    def compute_loss(*args: Any, **kwargs: Any) -> Any:
        outer = counted.labels
        counted.labels = None if kwargs.get(_COUNT) is None else _labels(args, kwargs)
        try:
            return guarded(*args, **kwargs)
        finally:
            counted.labels = outer

    return compute_loss


def _labels(args: Any, kwargs: Any) -> Tensor | None:
    inputs = args[1] if args[1:] else kwargs.get("inputs")
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    return labels if isinstance(labels, Tensor) and labels.dim() else None
