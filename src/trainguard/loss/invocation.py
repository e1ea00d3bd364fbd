"""A call of the user's loss function, in a form that can be made again with another batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from .. import compat, tree
from ..batch.guard import NOTHING
from ..incidents.record import UsageError
from ..randomness import RandomState


class Signature:
    """Where a function takes its arguments."""

    def __init__(self, function: Callable[..., Any], batch: str | None) -> None:
        self.batch = batch or "batch"
        try:
            target = function.forward if isinstance(function, nn.Module) else function
            parameters = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):
            self.positions = {}
            return
        self.positions = {
            p.name: index
            for index, p in enumerate(parameters)
            if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        }
        if batch and not any(p.name == batch or p.kind == p.VAR_KEYWORD for p in parameters):
            raise UsageError(
                f"guard.loss(batch={batch!r}): the function has no such argument. "
                f"It has {', '.join(p.name for p in parameters) or 'none'}."
            )


@dataclass
class Invocation:
    function: Callable[..., Any]
    signature: Signature
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def argument(self, name: str) -> Any:
        if name in self.kwargs:
            return self.kwargs[name]
        position = self.signature.positions.get(name, len(self.args))
        return self.args[position] if position < len(self.args) else NOTHING

    @property
    def batch(self) -> Any:
        return self.argument(self.signature.batch)

    def with_batch(self, batch: Any) -> Invocation:
        name = self.signature.batch
        if batch is NOTHING or self.batch is NOTHING:
            return self
        if name in self.kwargs:
            return replace(self, kwargs={**self.kwargs, name: batch})
        args = list(self.args)
        args[self.signature.positions[name]] = batch
        return Invocation(self.function, self.signature, args, self.kwargs)

    def modules(self) -> list[nn.Module]:
        values = (self.function, *self.args, *self.kwargs.values())
        return [value for value in values if isinstance(value, nn.Module)]

    def without_wrappers(self) -> Invocation:
        """With the model inside DDP in the place of DDP."""

        def plain(value: Any) -> Any:
            return compat.unwrap(value) if isinstance(value, nn.Module) else value

        kwargs = {name: plain(value) for name, value in self.kwargs.items()}
        return replace(self, args=[plain(value) for value in self.args], kwargs=kwargs)

    def run_on_copy(self) -> Any:
        fresh = self.with_batch(tree.clone(self.batch)) if self.batch is not NOTHING else self
        return self.function(*fresh.args, **fresh.kwargs)


@dataclass
class Conditions:
    """What else decided the outcome of a call."""

    random_state: RandomState
    autocast: list[tuple[str, torch.dtype]] = field(default_factory=compat.autocast_state)
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)

    @contextmanager
    def same_modes(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            yield
