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


class GradientMark(NamedTuple):
    """The state of a few gradients at one moment."""

    gradients: list[tuple[weakref.ref[Tensor], weakref.ref[Tensor] | None, int]]

    def has_changed(self) -> bool:
        for parameter, then, writes in self.gradients:
            now: Tensor | None = getattr(parameter(), "grad", None)
            if now is None or then is None:
                if (now is None) != (then is None):
                    return True
            elif compat.write_count(now) != writes or then() is not now:
                return True
        return False

    def present(self) -> list[Tensor]:
        gradients = (getattr(parameter(), "grad", None) for parameter, _, _ in self.gradients)
        return [gradient for gradient in gradients if gradient is not None]


class GradientProbes:
    """Watches a few parameters, to notice a `zero_grad` or a backward pass that no hook sees."""

    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._parameters = parameters
        self._probes: list[weakref.ref[Tensor]] = []

    def mark(self, after_backward: bool = False) -> GradientMark:
        probes = [probe for reference in self._probes if (probe := reference()) is not None]
        if not probes or (after_backward and all(probe.grad is None for probe in probes)):
            trainable = [each for each in self._parameters() if each.requires_grad]
            found = [each for each in trainable if each.grad is not None] or trainable
            probes = [found[0], found[len(found) // 2], found[-1]] if found else []
            self._probes = list(map(weakref.ref, probes))
        return GradientMark([(weakref.ref(probe), *_state(probe.grad)) for probe in probes])


def _state(gradient: Tensor | None) -> tuple[weakref.ref[Tensor] | None, int]:
    return (None, 0) if gradient is None else (weakref.ref(gradient), compat.write_count(gradient))
