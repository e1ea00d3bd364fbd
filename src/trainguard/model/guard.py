"""The guarded models. They are held weakly, and changed only by hooks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .. import compat
from ..incidents.record import UsageError
from ..incidents.reporter import Reporter
from .hooks import ShapeHooks
from .shapes import Declaration, declare
from .statistics import Statistics

# Loss calls between two looks for modules that were added or replaced.
_SURVEY_EVERY = 1000


class ModelGuard:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._declared: weakref.WeakKeyDictionary[nn.Module, dict[str, list[Declaration]]]
        self._declared = weakref.WeakKeyDictionary()
        self._references: list[weakref.ref[nn.Module]] = []
        self._shape_hooks: list[ShapeHooks] = []
        self._root_hooks = compat.Hooks()
        # Until a loss is guarded there is no better time for hooks than always.
        self._always_hooked = True
        self._in_loss = False
        self._calls = 0
        self._surveyed: list[int] = []
        self.statistics = Statistics([])
        # Told of each training forward pass while no loss is guarded.
        self.on_forward: Callable[[], None] = lambda: None

    def add(self, model: nn.Module, shapes: Mapping[str, str] | None) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"guard.model takes a torch.nn.Module, not a {type(model).__name__}.")
        model = compat.unwrap(model)
        names = [name for name, _ in model.named_modules()]
        declared = declare({} if shapes is None else shapes, names)
        if model not in self._declared:
            self._references = [*map(weakref.ref, self.alive()), weakref.ref(model)]
            weakref.finalize(model, _release_buffers, weakref.ref(self)).atexit = False
        self._declared.setdefault(model, {}).update(declared)
        self._calls = 0
        self.survey()

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self.alive())

    def __bool__(self) -> bool:
        return bool(self.alive())

    def alive(self) -> list[nn.Module]:
        return [model for reference in self._references if (model := reference()) is not None]

    def training(self) -> bool:
        """With no model, all is training. A frozen teacher does not make it evaluation."""
        modes = [model.training for model in self.alive()]
        return True in modes or not modes

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for model in self for parameter in model.parameters())

    def survey(self) -> None:
        self.detach()
        self._surveyed = self._module_ids()
        models = dict(self._declared)
        self._shape_hooks = [
            ShapeHooks(m, declared, self._reporter) for m, declared in models.items()
        ]
        self.statistics = Statistics(pair for model in models for pair in model.named_modules())
        self._root_hooks = compat.Hooks()
        for model in models if self._always_hooked else ():
            if not isinstance(model, (torch.jit.ScriptModule, nn.TransformerEncoderLayer)):
                self._root_hooks.add(model, self._before_forward)
        self.follow_mode()

    def follow_mode(self) -> None:
        self.detach()
        if self._always_hooked or self._in_loss:
            self._attach()

    def hook_only_during_losses(self) -> None:
        if self._always_hooked:
            self._always_hooked = False
            self.survey()

    def enter_loss(self) -> None:
        # New hooks would make torch.compile start again, so only if something has changed.
        if self._calls % _SURVEY_EVERY == 0 and self._surveyed != self._module_ids():
            self.survey()
        self._calls += 1
        self._in_loss = True
        self._attach()

    def leave_loss(self) -> None:
        self._in_loss = False
        self.detach()

    def _module_ids(self) -> list[int]:
        return [id(module) for model in self for module in model.modules()]

    def _attach(self) -> None:
        if self._reporter.active:
            self._root_hooks.attach()
            for hooks in self._shape_hooks:
                hooks.attach()

    def detach(self) -> None:
        self._root_hooks.detach()
        for hooks in self._shape_hooks:
            hooks.detach()

    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if not compat.is_compiling() and model.training and torch.is_grad_enabled():
            for hooks in self._shape_hooks:
                hooks.attach_in_layers()
            self.on_forward()


def _release_buffers(reference: weakref.ref[ModelGuard]) -> None:
    """Lets go of a dead model's buffers."""
    models = reference()
    if models is not None:
        models.statistics = Statistics(pair for model in models for pair in model.named_modules())
