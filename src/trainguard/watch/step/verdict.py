"""Whether an optimizer may step. It is decided on the host's arrays or on the device's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...device import Flag, all_of, fails_or, sum_of
from ...policy import Policy
from ..model.statistics import statistics_are_finite

FLOAT16_MAX, FLOAT32_MAX = 65504.0, 3.4028234e38


class StepDecision(NamedTuple):
    skip: Flag
    restore_statistics: Flag


def is_sound(total: Any) -> Any:
    """`total` is the squared norm of all gradients, which an optimizer computes in float32."""
    return total <= FLOAT32_MAX


def decide_step(
    squares: Any, statistics: Sequence[Any], grad_masked: Flag, policy: Policy
) -> StepDecision:
    """`squares` sum to the squared gradient norm, and `statistics` are their largest values."""
    total = sum_of(squares)
    sound = is_sound(total) if policy.intervenes("non-finite-grad") else True
    # If the guard has masked every gradient away, even a step on zeros would move Adam.
    emptied = False if grad_masked is False else all_of([total == 0, grad_masked])
    finite = statistics_are_finite(statistics) if policy.intervenes("non-finite-buffer") else True
    skip = fails_or(
        all_of([sound, finite]) if policy.skips("non-finite-buffer") else sound, emptied
    )
    return StepDecision(skip, fails_or(finite, skip))
