"""Takes back what a step adds to lists and metrics when its batch only takes a lost one's turn."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..effects.holders import is_metric


@contextmanager
def uncollected(holders: Iterable[Any]) -> Iterator[None]:
    parts = list(holders)
    outer = [own for part in parts for own in vars(part).values() if type(own) is list]
    # With several loaders, NeMo keeps one list for each.
    lists = [(own, len(own)) for each in outer for own in (each, *each) if type(own) is list]
    tables: list[Any] = [vars(part) for part in parts if is_metric(part)]
    # A wrapper of a metric lists the states of that one, and has none itself.
    metrics = [(own, name) for own in tables for name in own["_defaults"] if name in own]
    states = [own[name].clone() if isinstance(own[name], Tensor) else None for own, name in metrics]
    yield
    for own, size in lists:
        del own[size:]
    for (own, name), state in zip(metrics, states):
        own[name] = own[name] if state is None else state
