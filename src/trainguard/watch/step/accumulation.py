"""What the backward passes since the last optimizer step have left for the next one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...compat.tensors import plain_write_count, write_counts
from ...device import Flag, any_of
from ..batch_info import BatchInfo
from ..loss.call import Call
from ..model.statistics import Snapshot
from .passes import MicroBatch

_rivals_of, _gradient_of = attrgetter("rivals"), attrgetter("grad")
_writes_of = plain_write_count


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
    """Watches a few parameters, to notice a `zero_grad` that no hook sees.

    torch cannot swap a tensor that has a weak reference, so it holds them until `forget`.
    """

    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._parameters = parameters
        self._probes: list[Tensor] = []
        # The gradients that the last backward pass left. They are let go of at the step.
        self.marked: list[Tensor] = []
        # How often those and the parameters had been written to by then.
        self._writes: tuple[list[int], list[int]] = [], []

    def forget(self) -> None:
        self._probes.clear()
        self.marked = []

    def stop(self) -> None:
        """For a trainer that takes the gradients away between two micro-batches."""
        self._parameters = tuple
        self.forget()

    def mark(self) -> None:
        gradients = self.gradients()
        if not gradients:
            found = [each for each in self._parameters() if each.grad is not None]
            self._probes[:] = [found[0], found[len(found) // 2], found[-1]] if found else []
            gradients = self.gradients()
        self.marked = gradients
        self._writes = write_counts(gradients), list(map(_writes_of, self._probes))

    def gradients(self) -> list[Tensor]:
        """Those that the probes have now."""
        gradients = list(map(_gradient_of, self._probes))
        return list(compress(gradients, map(is_not, gradients, repeat(None))))

    def is_unchanged(self) -> bool:
        now = self.gradients()
        is_same = list(map(id, now)) == list(map(id, self.marked))
        return is_same and write_counts(now) == self._writes[0]

    def have_moved(self) -> bool:
        """Whether something has changed the weights, such as an update by hand."""
        return list(map(_writes_of, self._probes)) != self._writes[1]

    def sums_of_weights(self) -> list[Tensor]:
        """An update through `.data` shows in no write count."""
        return [each.detach().float().sum() for each in self._probes if type(each) is nn.Parameter]

    def were_worked_on_and_let_go(self) -> bool:
        """Whether the gradients were written to, as by clipping, and not by `zero_grad`."""
        return not self.gradients() and write_counts(self.marked) != self._writes[0]
