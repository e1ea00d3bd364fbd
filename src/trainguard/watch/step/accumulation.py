"""What the backward passes since the last optimizer step have left for the next one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple

from torch import Tensor

from ... import compat
from ...device import Flag, any_of
from ..loss.call import Call
from ..model.batchnorm import Snapshot
from ..tracker import BatchInfo
from .passes import MicroBatch

_rivals_of = attrgetter("rivals")


class Accumulated(NamedTuple):
    """One or more micro-batches, summed up."""

    first: MicroBatch
    grad_masked: Flag
    statistics_checked: bool
    # Whether it is certain which batches they were.
    certain: bool

    @classmethod
    def of(cls, earlier: Accumulated | None, added: MicroBatch) -> Accumulated:
        certain = not any(map(_rivals_of, added.batches))
        if earlier is None:
            return cls(added, added.grad_masked, added.function is not None, certain)
        return cls(
            earlier.first if earlier.first.order <= added.order else added,
            any_of([earlier.grad_masked, added.grad_masked]),
            earlier.statistics_checked and added.function is not None,
            earlier.certain and certain,
        )


class StepInputs(NamedTuple):
    """What went into the gradients of one optimizer step."""

    batches: tuple[BatchInfo, ...]
    accumulated: Accumulated | None
    # Oldest first. Only the last micro-batch's call is kept, unless a GradScaler is in use.
    calls: tuple[Call, ...] = ()


class Step(NamedTuple):
    """What it takes to report on one step, even after the next has begun."""

    inputs: StepInputs
    optimizer: Any
    # For each square of a gradient's norm, its index in `parameters`.
    parameters: list[Tensor]
    order: Sequence[int]
    # The statistics at this step, if no loss has checked them.
    statistics: Snapshot
    # The optimizer is called even if the step is bad, with its gradients zeroed.
    steps_on_zeros: bool


class GradientProbes:
    """Watches a few parameters, to notice a `zero_grad` that no hook sees."""

    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._parameters = parameters
        self._probes: list[weakref.ref[Tensor]] = []
        # Their gradients as the last backward pass left them, and how often each was written to.
        self._gradients: list[weakref.ref[Tensor]] = []
        self._writes: list[int] = []
        self.is_marked = False

    def mark(self) -> None:
        gradients = self.gradients()
        if not gradients:
            found = [each for each in self._parameters() if each.grad is not None]
            probes = [found[0], found[len(found) // 2], found[-1]] if found else []
            self._probes = list(map(weakref.ref, probes))
            gradients = self.gradients()
        self._gradients = list(map(weakref.ref, gradients))
        self._writes, self.is_marked = compat.write_counts(gradients), True

    def gradients(self) -> list[Tensor]:
        """Those that the probes have now."""
        probes = map(weakref.ref.__call__, self._probes)
        gradients: list[Any] = list(map(getattr, probes, repeat("grad"), repeat(None)))
        return list(compress(gradients, map(is_not, gradients, repeat(None))))

    def is_unchanged(self) -> bool:
        now = self.gradients()
        are_same = list(map(id, now)) == [id(then()) for then in self._gradients]
        return bool(now) and are_same and compat.write_counts(now) == self._writes
