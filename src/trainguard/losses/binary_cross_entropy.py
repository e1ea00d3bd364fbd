"""Keeps NaN from a device's kernel of `binary_cross_entropy`, whose assert would end the process.

The loss becomes NaN instead, as most losses do, and the guard then looks for the row.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..compat.compiling import functional_kernels
from ..patching import Patch
from ..watch.loss.running import current
from .masking import is_kept_out

_NAME = "binary_cross_entropy"


def patches() -> list[Patch]:
    return [Patch(functional_kernels(), _NAME, _binary_cross_entropy, op=f"aten::{_NAME}")]


def _binary_cross_entropy(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """It takes the probabilities, and then the targets."""
    pair = [each for each in args[:2] if type(each) is Tensor and each.is_floating_point()]
    call = current(pair[0]) if len(pair) == 2 and not pair[0].is_cpu else None
    if call is None or not is_kept_out(call, "non-finite-loss"):
        return original(*args, **kwargs)
    bad = ~(pair[0].isfinite() & pair[1].isfinite())
    losses = original(*(each.masked_fill(bad, 0.5) for each in pair), *args[2:], **kwargs)
    return losses.masked_fill(bad if losses.shape == bad.shape else bad.any(), math.nan)
