"""A `Trainer` counts a step's labels before it computes their loss, and divides by that count.

The labels of a row that a rerun drops would stay in the count, and so would those of a stand-in.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..compat.devices import world_size
from ..guard import Guard, internals_of

_COUNT, _IGNORED = "num_items_in_batch", -100


class Divisor:
    def __init__(self, trainer: Any, guard: Guard) -> None:
        self._trainer, self._guard = trainer, guard
        # The labels that the trainer has counted, while its call lasts.
        self._counted: Tensor | None = None
        # Whether the latest loss was given the count of the labels of all ranks.
        self.is_of_all_ranks = False

    def install(self) -> None:
        trainer = self._trainer
        vars(trainer)["compute_loss"] = self._guarded(trainer.compute_loss)
        if count := getattr(trainer, "_get_num_items_in_batch", None):
            vars(trainer)["_get_num_items_in_batch"] = functools.partial(self._count, count)

    def forget(self) -> None:
        self.is_of_all_ranks = False

    def _guarded(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        """The rows that are left take over the weight of dropped ones, so no rank need agree."""

        @functools.wraps(plain)
        def of_rows_left(*args: Any, **kwargs: Any) -> Any:
            whole, left = self._counted, _labels(inputs_among(args, kwargs))
            if whole is not None and left is not None and len(left) < len(whole):
                kept, had = map(self._number_of, (left, whole))
                kwargs[_COUNT] = kwargs[_COUNT] * kept / had if kept else kwargs[_COUNT]
            return plain(*args, **kwargs)

        guarded = self._guard.loss(of_rows_left, batch="inputs")

        @functools.wraps(guarded)
        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            outer, has_count = self._counted, kwargs.get(_COUNT) is not None
            self._counted = _labels(inputs_among(args, kwargs)) if has_count else None
            averages = getattr(self._trainer.args, "average_tokens_across_devices", False)
            self.is_of_all_ranks = has_count and averages and world_size() > 1
            try:
                return guarded(*args, **kwargs)
            finally:
                self._counted = outer

        return compute_loss

    def _count(self, plain: Callable[..., Any], batches: Any, *args: Any, **kwargs: Any) -> Any:
        """A lost batch keeps its turn, with the weight of the mean of the step's good ones."""
        handouts = internals_of(self._guard).reporter.tracker.handouts.within_reach()
        are_lost = [each.info.dummy for each in handouts if not each.used_by][-len(batches) :]
        if any(are_lost) and len(are_lost) == len(batches):
            good = [_labels(batch) for batch, is_lost in zip(batches, are_lost) if not is_lost]
            if good and good[0] is not None:
                mean = sum(self._number_of(each) for each in good if each is not None) / len(good)
                labels = torch.zeros(1, round(mean) + self._shift, device=good[0].device)
                batches = [{"labels": labels} if out else b for b, out in zip(batches, are_lost)]
        return plain(batches, *args, **kwargs)

    @property
    def _shift(self) -> int:
        return int(getattr(self._trainer, "_loss_shifts_labels", False))

    def _number_of(self, labels: Tensor) -> int:
        return int(labels[..., self._shift :].ne(_IGNORED).sum())


def inputs_among(args: Any, kwargs: Any) -> Any:
    return args[1] if args[1:] else kwargs.get("inputs")


def _labels(inputs: Any) -> Tensor | None:
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    return labels if isinstance(labels, Tensor) and labels.dim() else None
