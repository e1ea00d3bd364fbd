"""The guarded models. They are held weakly, and changed only by hooks."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .. import compat
from ..incidents.findings import Finding, batch_holds
from ..incidents.record import UsageError
from ..incidents.reporter import Dumper, Reporter
from ..tracker import CallBatch, certain_utterances
from .batchnorm import BatchNormStatistics
from .hooks import ShapeHooks
from .shapes import Declaration, declare

# So many loss calls pass between two looks for modules that were added or replaced.
_SURVEY_EVERY = 1000
# A decoder may run once for each token, so only so many forward passes of a call are noted.
_MOST_INPUTS = 4


class ForwardListener(Protocol):
    """Hears of each forward pass of a guarded model, while no loss is guarded."""

    def before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> Sequence[CallBatch]: ...

    def after_forward(self, model: nn.Module, output: Any) -> None: ...


class ModelGuard:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._declared: weakref.WeakKeyDictionary[nn.Module, dict[str, list[Declaration]]]
        self._declared = weakref.WeakKeyDictionary()
        self._references: list[weakref.ref[nn.Module]] = []
        self._shape_hooks: list[ShapeHooks] = []
        self._root_hooks = compat.Hooks()
        self._load_hooks = compat.Hooks()
        # How often weights have been loaded into a guarded model.
        self.loads = 0
        # Until a loss is guarded, nothing tells when a model runs, so its hooks stay on.
        self._listener: ForwardListener | None = None
        self._in_loss = False
        # The batches that the models are running on, and how to dump one.
        self._batches: Sequence[CallBatch] = ()
        self._dump: Dumper | None = None
        # The first input of each forward pass of the loss call under way.
        self._inputs: list[Tensor] = []
        self._calls = 0
        self._surveyed: list[int] = []
        self._devices: tuple[list[torch.device], list[torch.device]] = [], []
        self.statistics = BatchNormStatistics([])

    def add(self, model: nn.Module, shapes: Mapping[str, str] | None) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"guard.model takes a torch.nn.Module, not a {type(model).__name__}.")
        model = compat.unwrap(model)
        names = [name for name, _ in model.named_modules()]
        declared = declare({} if shapes is None else shapes, names)
        if model not in self._declared:
            self._references = [*map(weakref.ref, self.alive()), weakref.ref(model)]
            self._watch_loading(model)
            weakref.finalize(model, _on_model_freed, weakref.ref(self)).atexit = False
        self._declared.setdefault(model, {}).update(declared)
        self._calls = 0
        self._survey()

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

    def devices(self) -> list[torch.device] | None:
        """Where the models are, or `None` if there is no model."""
        # Looking at every parameter is slow, and a model that moves takes its first one along.
        firsts = [each.device for model in self.alive() for each in islice(model.parameters(), 1)]
        if firsts != self._devices[0]:
            self._devices = firsts, list(dict.fromkeys(each.device for each in self.parameters()))
        return self._devices[1] or None

    def listen(self, listener: ForwardListener | None) -> None:
        """With a listener the hooks are always on, and with none only while a loss runs."""
        if listener is not self._listener:
            self._listener = listener
            self._survey()

    def follow_mode(self) -> None:
        self.detach()
        if self._listener is not None or self._in_loss:
            self._attach()

    def before_loss(self) -> None:
        # New hooks would make torch.compile start again, so they are made only after a change.
        if self._calls % _SURVEY_EVERY == 0 and self._surveyed != self._module_ids():
            self._survey()
        self._calls += 1

    def enter_loss(self, batches: Sequence[CallBatch], dump: Dumper) -> None:
        self._in_loss, self._batches, self._dump = True, batches, dump
        self._attach()

    def leave_loss(self) -> list[Tensor]:
        """Returns the inputs that the models were given during the call."""
        inputs, self._inputs = self._inputs, []
        self._in_loss, self._batches, self._dump = False, (), None
        self.detach()
        for hooks in self._shape_hooks:
            hooks.after_call()
        return inputs

    def detach(self) -> None:
        self._root_hooks.detach()
        for hooks in self._shape_hooks:
            hooks.detach()

    def close(self) -> None:
        self.detach()
        self._load_hooks.detach()

    def _watch_loading(self, model: nn.Module) -> None:
        self.loads += 1
        if not isinstance(model, torch.jit.ScriptModule):
            self._load_hooks.add_on_load(model, self._note_load)
            self._load_hooks.attach()

    def _note_load(self, model: nn.Module, keys: object) -> None:
        self.loads += 1

    def find_statistics(self) -> None:
        modules = (pair for model in self for pair in model.named_modules())
        self.statistics = BatchNormStatistics(modules)

    def _survey(self) -> None:
        self.detach()
        self._surveyed = self._module_ids()
        models, log = dict(self._declared), self._reporter.log
        self._shape_hooks = [
            ShapeHooks(model, declared, log, self._batch_size, self._report, self._listener is None)
            for model, declared in models.items()
        ]
        self.find_statistics()
        self._root_hooks = compat.Hooks()
        for model in models:
            if isinstance(model, (torch.jit.ScriptModule, nn.TransformerEncoderLayer)):
                continue
            if self._listener is None:
                self._root_hooks.add(model, self._note_input)
            else:
                self._root_hooks.add(model, self._before_forward)
                self._root_hooks.add(model, self._after_forward, after=True)
        self.follow_mode()

    def _module_ids(self) -> list[int]:
        return [id(module) for model in self for module in model.modules()]

    def _attach(self) -> None:
        if self._reporter.policy.active:
            self._root_hooks.attach()
            for hooks in self._shape_hooks:
                hooks.attach()

    def _note_input(self, model: nn.Module, args: Any, kwargs: Any = None) -> None:
        if compat.is_compiling() or len(self._inputs) >= _MOST_INPUTS:
            return
        for value in (*args, *(kwargs or {}).values()):
            if type(value) is Tensor and value.is_floating_point() and value.dim() > 1:
                self._inputs += [] if value.is_nested or not value.numel() else [value]
                return

    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any = None) -> None:
        if compat.is_compiling() or self._listener is None or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return
        if model.training and torch.is_grad_enabled():
            for hooks in self._shape_hooks:
                hooks.attach_in_layers()
        self._batches = self._listener.before_forward(model, args, kwargs or {})

    def _after_forward(self, model: nn.Module, *call: Any) -> None:
        if not compat.is_compiling() and self._listener is not None:
            self._batches = ()
            self._listener.after_forward(model, call[-1])

    def _batch_size(self) -> int:
        return len(self._batches[0].utterances) if self._batches else 0

    def _report(self, finding: Finding) -> None:
        reporter, held = self._reporter, certain_utterances(self._batches)
        finding = replace(finding, found=finding.found + batch_holds(held), named=held)
        infos = [batch.info for batch in self._batches] or [reporter.tracker.upcoming(True)]
        reporter.report(infos, reporter.policy.decide([finding]), self._dump)


def _on_model_freed(reference: weakref.ref[ModelGuard]) -> None:
    """The statistics hold a model's buffers, which must be freed with it."""
    models = reference()
    if models is not None:
        models.find_statistics()
