"""The arguments of one call of a loss function, and the places in them where a batch can be."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import tree
from ...incidents.record import UsageError

_HOLD_NO_BATCH = (nn.Module, str, int, float, type(None), torch.device)


class Arguments(NamedTuple):
    """A path into them starts with 0 and a position, or with 1 and a keyword."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def each(self) -> list[tuple[tree.Path, Any]]:
        groups = enumerate(self.args), self.kwargs.items()
        return [((side, key), value) for side, group in enumerate(groups) for key, value in group]

    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def get(self, path: tree.Path) -> Any:
        return tree.get(self, path)

    def with_value(self, path: tree.Path, value: Any) -> Arguments:
        side, key = path[:2]
        value = tree.with_value(self[side][key], path[2:], value) if path[2:] else value
        if side:
            return Arguments(self.args, {**self.kwargs, key: value})
        return Arguments((*self.args[:key], value, *self.args[key + 1 :]), self.kwargs)

    def with_values(self, values: Mapping[tree.Path, Any]) -> Arguments:
        return reduce(lambda so_far, pair: so_far.with_value(*pair), values.items(), self)

    def map(self, change: Callable[[Any], Any]) -> Arguments:
        kwargs = {name: change(value) for name, value in self.kwargs.items()}
        return Arguments(tuple(map(change, self.args)), kwargs)

    def modules(self) -> list[nn.Module]:
        return [value for _, value in self.each() if isinstance(value, nn.Module)]

    def tensors(self, batch_path: tree.Path | None, batch_types: Collection[type]) -> tree.Located:
        """A plain object is searched only if it is the batch, or of a type that a loader yields."""
        found = []
        for side, group in enumerate((enumerate(self.args), self.kwargs.items())):
            for key, value in group:
                if not isinstance(value, _HOLD_NO_BATCH):
                    is_root = (side, key) == batch_path or type(value) in batch_types
                    found += tree.find_tensors(value, (side, key), is_root)
        return found


def with_copies(
    arguments: Arguments, paths: Iterable[tree.Path], copy: Callable[[Any], Any]
) -> Arguments:
    for path in paths:
        side, key, *inside = path
        given: Any = arguments[side][key]
        given = tree.get(given, tuple(inside)) if inside else given
        copied = copy(given)
        arguments = arguments if copied is given else arguments.with_value(path, copied)
    return arguments


class Signature:
    """Finds an argument by its name, however it was passed."""

    def __init__(self, function: Callable[..., Any], batch: str | None) -> None:
        self._batch = batch or "batch"
        self._signature = None
        # A loop calls its function in one way, so the paths of the last call are kept.
        self._form: object = None
        self._paths: dict[str, tree.Path] = {}
        with suppress(TypeError, ValueError):
            target = function.forward if isinstance(function, nn.Module) else function
            self._signature = inspect.signature(target)
        if not batch or self._signature is None:
            return
        parameters = self._signature.parameters.values()
        if not any(p.name == batch or p.kind == p.VAR_KEYWORD for p in parameters):
            raise UsageError(
                f"guard.loss(batch={batch!r}): the function has no such argument. "
                f"It has {', '.join(p.name for p in parameters) or 'none'}."
            )

    def read(self, arguments: Arguments) -> tuple[tree.Path | None, bool | None]:
        """The path of the batch argument, and the value of an `is_training` argument."""
        form = len(arguments.args), tuple(arguments.kwargs)
        if self._form != form:
            self._form, self._paths = form, self._bind(*form)
        flag = self._paths.get("is_training")
        declared = None if flag is None else arguments.get(flag)
        return self._paths.get(self._batch), declared if isinstance(declared, bool) else None

    def _bind(self, count: int, keywords: tuple[str, ...]) -> dict[str, tree.Path]:
        positions: Mapping[str, Any] = {}
        # A wrong call is left for Python to reject, with its usual message.
        with suppress(TypeError):
            if self._signature is not None:
                positions = self._signature.bind_partial(*range(count)).arguments
        # The positions that `*args` collects come as a tuple, and are no single argument.
        paths = {name: (0, at) for name, at in positions.items() if isinstance(at, int)}
        return {**paths, **{name: (1, name) for name in keywords}}
