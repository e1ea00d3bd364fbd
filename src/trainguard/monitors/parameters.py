"""Notices parameters that never train, and a model that was left in evaluation mode."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from ..compat.tensors import write_count
from ..incidents.findings import Finding
from ..incidents.reporter import Reporter
from ..incidents.text import some
from ..parallel import fsdp
from ..watch.batch_info import BatchInfo
from ..watch.model.models import ModelGuard
from ..watch.step.gradients import Gradients
from ..watch.step.optimizers import Optimizers
from ..watch.step.steps import STEPS_FOR_OPTIMIZERS
from .protocol import Monitor

_CODE = "untrained-parameter"
# By then every layer that LayerDrop skips has run.
_STEPS_FOR_GRADIENTS = 100


class ParameterMonitor(Monitor):
    def __init__(self, reporter: Reporter, models: ModelGuard, optimizers: Optimizers) -> None:
        self._reporter, self._models, self._optimizers = reporter, models, optimizers
        self._steps = 0
        self._last_step = -1
        # By name: how often each parameter had been written to at the first step.
        self._writes: dict[str, int] = {}
        self._without_gradient: dict[str, tuple[weakref.ref[nn.Module], str]] = {}
        # The models that were in `train()` mode at the last step.
        self._in_training: set[weakref.ref[nn.Module]] = set()

    def on_step(self, info: BatchInfo, optimizer: Any) -> list[Finding]:
        found = []
        for reference in self._models.references:
            model = reference()
            if model is None or model.training == (reference in self._in_training):
                continue
            if model.training:
                self._in_training.add(weakref.ref(model, self._in_training.discard))
            else:
                self._in_training.discard(reference)
                found += self._check_mode(model, optimizer)
        if self._steps > _STEPS_FOR_GRADIENTS:
            return found
        is_new, self._last_step = info.step != self._last_step, info.step
        self._steps += is_new
        if is_new and self._steps == 1:
            self._start()
        waiting = self._without_gradient.items()
        self._without_gradient = {n: slot for n, slot in waiting if _wants_gradient(*slot)}
        if is_new and self._steps == STEPS_FOR_OPTIMIZERS:
            found += self._outside_optimizers()
        if is_new and self._steps == _STEPS_FOR_GRADIENTS and self._without_gradient:
            names = list(self._without_gradient)
            text = f"{some(names)} got no gradient in {_STEPS_FOR_GRADIENTS} steps."
            fix = "Check that the loss depends on it, or freeze it with requires_grad_(False)."
            found.append(Finding(_CODE, text, "logged", fix=fix, details={"parameters": names}))
        return found

    def _named(self) -> list[tuple[str, nn.Parameter]]:
        return [pair for model in self._models for pair in model.named_parameters()]

    def _start(self) -> None:
        # A rank of FSDP1 has gradients for only some parameters, and its optimizer holds others.
        if not fsdp.is_sharded(self._models):
            self._writes = {name: write_count(each) for name, each in self._named()}
            # A frozen teacher often keeps requires_grad, and is only run without gradients.
            trained = [m for m in self._models if any(p.grad is not None for p in m.parameters())]
            owners = [(m, dict(m.named_modules())) for m in trained]
            named = ((own, name, p) for m, own in owners for name, p in m.named_parameters())
            # Sound models keep unused vectors for old checkpoints, like Zipformer's bypass_scale.
            self._without_gradient = {
                name: (weakref.ref(modules[owner]), key)
                for modules, name, each in named
                if each.dim() > 1
                for owner, _, key in [name.rpartition(".")]
            }

    def _outside_optimizers(self) -> list[Finding]:
        held, writes, self._writes = set(map(id, self._optimizers.parameters())), self._writes, {}
        # An optimizer that the guard does not know would have written to its parameters.
        names = [
            name
            for name, each in self._named()
            if each.grad is not None
            and id(each) not in held
            and write_count(each) == writes.get(name)
        ]
        if not names or not any(id(each) in held for _, each in self._named()):
            return []
        found = f"{some(names)} has gradients, and is in no optimizer."
        fix = "Create the optimizer after the last change to the model, or freeze that part."
        return [Finding(_CODE, found, "logged", fix=fix, details={"parameters": names})]

    def _check_mode(self, model: nn.Module, optimizer: Any) -> list[Finding]:
        """A model that has finished training, and is kept as a teacher, still has gradients."""
        held = set(map(id, Gradients.parameters_of(optimizer)))
        if not any(id(each) in held and each.grad is not None for each in model.parameters()):
            return []
        found = "the model trains in eval() mode from this step on, and did not before."
        return self._reporter.news([Finding("eval-mode", found, "logged")])


def _wants_gradient(reference: weakref.ref[nn.Module], key: str) -> bool:
    """It goes by the module, since torch cannot swap a parameter that has a weak reference."""
    module = reference()
    parameter = None if module is None else getattr(module, key, None)
    return parameter is not None and parameter.requires_grad and parameter.grad is None
