"""Takes back what a step has added to lists and metrics, if its batch counts for nothing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..effects.holders import is_metric

_MOST_LOADERS = 100


class Collected:
    """The lists and the metric states of some objects, as they are before a step."""

    def __init__(self, holders: Iterable[Any]) -> None:
        parts = list(holders)
        outer = [own for part in parts for own in vars(part).values() if type(own) is list]
        # With several loaders, NeMo keeps one list for each.
        inner = [own for each in outer for own in each[:_MOST_LOADERS] if type(own) is list]
        self._lists = [(own, len(own)) for own in (*outer, *inner)]
        tables: list[Any] = [vars(part) for part in parts if is_metric(part)]
        # A wrapper of a metric lists the states of that one, and has none itself.
        self._states = [
            (own, name, own[name], own[name].clone())
            for own in tables
            for name in own["_defaults"]
            if isinstance(own.get(name), Tensor)
        ]

    def take_back(self) -> None:
        for own, size in self._lists:
            del own[size:]
        # Each state stays the same tensor, since the loss's guard may put that one back too.
        for own, name, state, values in self._states:
            own[name] = state
            # A validation metric has been reset in inference mode, and can change only there.
            with torch.inference_mode(state.is_inference()):
                state.detach().copy_(values)
