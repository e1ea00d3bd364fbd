"""What the backward passes since the last optimizer step have left for the next one."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .. import compat
from ..device import Flag, any_of
from ..incidents.dumps import Dump
from ..incidents.findings import Finding
from ..model.batchnorm import Snapshot
from ..tracker import BatchInfo, CallBatch

next_order = itertools.count().__next__


class Explainer(Protocol):
    """It can look into the loss call of one micro-batch."""

    @property
    def batches(self) -> Sequence[CallBatch]: ...

    def explain_gradients(self, finding: Finding) -> list[Finding] | None: ...

    def explain_if_incurable(self, finding: Finding) -> list[Finding] | None: ...

    def overflowing_module(self, scale: float) -> str | None: ...

    def dump(self, info: BatchInfo) -> Dump: ...


class MicroBatch(NamedTuple):
    """One loss call, or one forward pass where no loss is guarded."""

    batches: Sequence[CallBatch]
    # It tells which of two micro-batches ran its forward pass first.
    order: int
    # The BatchNorm statistics from before that forward pass.
    statistics: Snapshot
    # The guard zeroed some or all of its gradient.
    grad_masked: Flag = False
    # The `id` of its loss function. If there is none, nothing has checked the statistics.
    function: int | None = None


class Accumulated(NamedTuple):
    """One or more micro-batches, summed up."""

    first: MicroBatch
    grad_masked: Flag
    statistics_checked: bool
    # Whether it is certain which batches they were.
    certain: bool

    @classmethod
    def of(cls, earlier: Accumulated | None, added: MicroBatch) -> Accumulated:
        certain = not any(batch.rivals for batch in added.batches)
        if earlier is None:
            return cls(added, added.grad_masked, added.function is not None, certain)
        return cls(
            min(earlier.first, added, key=lambda each: each.order),
            any_of([earlier.grad_masked, added.grad_masked]),
            earlier.statistics_checked and added.function is not None,
            earlier.certain and certain,
        )


class StepInputs(NamedTuple):
    """What went into the gradients of one optimizer step."""

    batches: tuple[BatchInfo, ...]
    accumulated: Accumulated | None
    # Oldest first. Only the last micro-batch has one, unless a GradScaler is in use.
    explainers: tuple[Explainer, ...] = ()


class GradientMark(NamedTuple):
    """A few parameters, each with its gradient and that gradient's write count at one moment."""

    states: list[tuple[weakref.ref[Tensor], weakref.ref[Tensor], int]]

    def gradients(self) -> list[Tensor]:
        """Those that the parameters have now."""
        gradients = (getattr(parameter(), "grad", None) for parameter, _, _ in self.states)
        return [gradient for gradient in gradients if gradient is not None]

    def is_unchanged(self) -> bool:
        now = [(id(each), compat.write_count(each)) for each in self.gradients()]
        return bool(now) and now == [(id(then()), writes) for _, then, writes in self.states]


class GradientProbes:
    """Watches a few parameters, to notice a `zero_grad` that no hook sees."""

    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._parameters = parameters
        self._mark = GradientMark([])

    def mark(self) -> GradientMark:
        probes = [probe for each, _, _ in self._mark.states if (probe := each()) is not None]
        if all(probe.grad is None for probe in probes):
            found = [each for each in self._parameters() if each.grad is not None]
            probes = [found[0], found[len(found) // 2], found[-1]] if found else []
        pairs = ((probe, gradient) for probe in probes if (gradient := probe.grad) is not None)
        states = [(weakref.ref(p), weakref.ref(g), compat.write_count(g)) for p, g in pairs]
        self._mark = GradientMark(states)
        return self._mark
