"""Reads from a traceback which module was running, and what it was given."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from ...compat.modules import unwrap
from ...failures import methods_under_way


class Place(NamedTuple):
    # It is `None` for a module outside the guarded models, such as a criterion.
    name: str | None
    kind: str
    shapes: list[tuple[int, ...]]


def innermost_module(error: BaseException, models: Iterable[nn.Module]) -> Place | None:
    calls: list[tuple[nn.Module, list[object]]] = []
    for module, variables in methods_under_way(error):
        # A module's first frame is torch's `__call__`, where the arguments are still as passed.
        if isinstance(module, nn.Module) and not (calls and calls[-1][0] is module):
            calls.append((module, list(variables.values())))
    outermost = [unwrap(module) for module, _ in calls[:1]]
    names = {
        id(m): name for model in list(models) or outermost for name, m in model.named_modules()
    }
    for module, values in reversed(calls):
        if id(module) in names:
            return Place(names[id(module)], type(module).__name__, _shapes(values))
    return Place(None, type(calls[-1][0]).__name__, _shapes(calls[-1][1])) if calls else None


def _shapes(values: list[object]) -> list[tuple[int, ...]]:
    found: list[object] = []
    for value in values:
        if isinstance(value, (tuple, dict)):
            found += value.values() if isinstance(value, dict) else value
        else:
            found.append(value)
    return [tuple(each.shape) for each in found if isinstance(each, Tensor) and not each.is_nested]
