"""Notices a backward pass that the loss function runs by itself, as under manual optimization."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..call import running
from ..patches import Patch


def patches() -> list[Patch]:
    # `Tensor.backward`, and so `GradScaler` and every trainer, looks this function up at each call.
    return [Patch(torch.autograd, "backward", _backward)]


def _backward(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    for call in running():
        call.note_backward()
    original(*args, **kwargs)
