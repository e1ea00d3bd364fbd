"""The guarded models. They are held weakly, and changed only by hooks."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, islice, repeat
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...compat.compiling import is_compiling
from ...compat.modules import Hooks, add_load_hook, own_parameters, remove_load_hook, unwrap
from ...incidents.findings import Finding, batch_holds
from ...incidents.record import UsageError
from ...incidents.reporter import Dumper, Reporter
from ..batch_info import CallBatch, certain_utterances
from .hooks import ShapeHooks
from .shapes import Declaration, declare
from .statistics import Snapshot, Statistics
from .structure import Structure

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
        self.references: list[weakref.ref[nn.Module]] = []
        self._structures: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Structure]]
        self._structures = weakref.WeakKeyDictionary()
        self._watched: list[weakref.ref[Structure]] = []
        self._shape_hooks: list[ShapeHooks] = []
        # The hooks on the models themselves, and then the `_shape_hooks`.
        self._hooks: list[Hooks | ShapeHooks] = []
        # By their `id`: the wrappers of the models, and all modules that a loss has been given.
        self._guests: dict[int, weakref.ref[nn.Module]] = {}
        # The `id` of each parameter that a loss is given or names by itself, outside any module.
        self._loose: set[int] = set()
        # It is called when a model has been freed.
        self.on_freed: Callable[[], object] = tuple
        # How often weights have been loaded into a guarded model.
        self.loads = 0
        # Until a loss is guarded, nothing tells when a model runs, so its hooks stay on.
        self._listener: ForwardListener | None = None
        self._in_loss = False
        # The threads that have called a guarded loss.
        self.threads: set[int] = set()
        # The batches that the models are running on, and how to dump one.
        self._batches: Sequence[CallBatch] = ()
        self._dump: Dumper | None = None
        # The first input of each forward pass of the loss call under way.
        self._inputs: list[Tensor] = []
        # Where the first parameter of each model is kept, their devices, and all accelerators.
        self._firsts: list[tuple[dict[str, Any], str]] = []
        self._devices: tuple[list[Any], list[torch.device]] = [], []
        self.statistics = Statistics([])

    def add(self, model: nn.Module, shapes: Mapping[str, str] | None) -> bool:
        """Returns whether it is new to the guard."""
        if not isinstance(model, nn.Module):
            raise UsageError(f"guard.model takes a torch.nn.Module, not a {type(model).__name__}.")
        if unwrap(model) is not model:
            self._note_guests([model])
        model = unwrap(model)
        names = [name for name, _ in model.named_modules()]
        declared = declare({} if shapes is None else shapes, names)
        if is_new := model not in self._declared:
            self.references = [*map(weakref.ref, self.alive()), weakref.ref(model)]
            self.loads += 1
            if not isinstance(model, torch.jit.ScriptModule):
                structure = Structure(self._note_load)
                add_load_hook(model, structure)
                self._structures[model] = weakref.ref(structure)
            weakref.finalize(model, _on_model_freed, weakref.ref(self)).atexit = False
        self._declared.setdefault(model, {}).update(declared)
        self._start_afresh()
        return is_new

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self.alive())

    def __bool__(self) -> bool:
        return bool(self.alive())

    def alive(self) -> list[nn.Module]:
        models = []
        for reference in self.references:
            if (model := reference()) is not None:
                models.append(model)
        return models

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for model in self for parameter in model.parameters())

    def parameters_in_use(self) -> Iterator[nn.Parameter]:
        """With those of the modules that a loss is given or names, such as a head of its own."""
        return (p for module in (*self, *self.guests()) for p in module.parameters())

    def uses_any(self, parameters: Iterable[Tensor]) -> bool:
        in_use = self._loose.union(map(id, self.parameters_in_use()))
        return not in_use.isdisjoint(map(id, parameters))

    def has_other_threads(self) -> bool:
        self.threads.intersection_update([each.ident for each in threading.enumerate()])
        return len(self.threads) > 1

    def accelerators(self) -> list[torch.device] | None:
        """Those that the models are on, or `None` if no model shows that."""
        # Looking at every parameter is slow, and a model that moves takes its first one along.
        firsts = []
        for table, name in self._firsts:
            firsts.append(getattr(table.get(name), "device", None))
        if firsts != self._devices[0]:
            every = dict.fromkeys(each.device for each in self.parameters())
            self._devices = firsts, [device for device in every if device.type != "cpu"]
        return self._devices[1] if firsts else None

    def listen(self, listener: ForwardListener | None) -> None:
        """With a listener the hooks are always on, and with none only while a loss runs."""
        if listener is not self._listener:
            self._listener = listener
            self._start_afresh()

    def follow_mode(self) -> None:
        self.detach()
        if self._reporter.policy.active and (self._listener is not None or self._in_loss):
            for hooks in self._hooks:
                hooks.attach()

    def before_forward(self, given: Sequence[object] = (), caller: object = None) -> Snapshot:
        """Follows any change to the models. Returns the statistics to restore after a bad pass.

        Those of any module among the `given` arguments count too.
        """
        modules: list[Any] = list(compress(given, map(isinstance, given, repeat(nn.Module))))
        if not self._guests.keys() >= set(map(id, modules)):
            self._note_guests(modules)
        for reference in self._watched:
            structure = reference()
            if structure is not None and structure.has_changed():
                self._follow_changes()
                break
        return self.statistics.before_forward(caller)

    def enter_loss(self, batches: Sequence[CallBatch], dump: Dumper) -> None:
        self._in_loss, self._batches, self._dump = True, batches, dump
        for hooks in self._hooks if self._reporter.policy.active else ():
            hooks.attach()

    def leave_loss(self) -> list[Tensor]:
        """Returns the inputs that the models were given during the call."""
        inputs, self._inputs = self._inputs, []
        self._in_loss, self._batches, self._dump = False, (), None
        for hooks in self._hooks:
            hooks.detach()
        for shape_hooks in self._shape_hooks:
            shape_hooks.after_call()
        return inputs

    def detach(self) -> None:
        for hooks in self._hooks:
            hooks.detach()

    def close(self) -> None:
        self.detach()
        for model, structure in list(self._structures.items()):
            remove_load_hook(model, structure())

    def find_tensors(self) -> None:
        """Finds the statistics and the first parameters, and lets go of those of a freed model."""
        seen: set[nn.Module] = set()
        statistics = Statistics(p for m in (*self, *self.guests()) for p in m.named_modules(seen))
        if not statistics.covers_same_as(self.statistics):
            self.statistics = statistics
        tables = (map(own_parameters, model.modules()) for model in self)
        slots = (((t, n) for t in own for n, p in t.items() if p is not None) for own in tables)
        firsts = [slot for each in slots for slot in islice(each, 1)]
        # TorchScript's tables are no dicts, and a model of it is taken to stay where it is.
        self._firsts = [(t if isinstance(t, dict) else {n: t[n]}, n) for t, n in firsts]
        self._devices = [], []

    def guests(self) -> list[nn.Module]:
        return [each for ref in list(self._guests.values()) if (each := ref()) is not None]

    def note_guests(self, values: Sequence[object]) -> None:
        """The modules among these have their statistics protected as the guarded models' are."""
        self._loose.update(id(each) for each in values if isinstance(each, nn.Parameter))
        new = [v for v in values if isinstance(v, nn.Module) and id(v) not in self._guests]
        if new:
            self._note_guests(new)

    def _note_guests(self, modules: Sequence[nn.Module]) -> None:
        for module in modules:
            if id(module) not in self._guests:
                self._guests[id(module)] = weakref.ref(module)
                weakref.finalize(
                    module, _on_guest_freed, weakref.ref(self), id(module)
                ).atexit = False
        self.find_tensors()

    def _note_load(self) -> None:
        self.loads += 1

    def _start_afresh(self) -> None:
        self.detach()
        on_models = Hooks()
        self._shape_hooks, self._hooks = [], [on_models]
        for model in self:
            if isinstance(model, (torch.jit.ScriptModule, nn.TransformerEncoderLayer)):
                continue
            if self._listener is None:
                on_models.add(model, self._note_input)
            else:
                on_models.add(model, self._before_forward)
                on_models.add(model, self._after_forward, after=True)
        self._follow_changes()
        self.statistics.note_finite_state()
        self.follow_mode()

    def _follow_changes(self) -> None:
        self._watched = list(self._structures.values())
        for model, reference in self._structures.items():
            if (structure := reference()) is not None:
                structure.note(model)
        self.find_tensors()
        log, learns = self._reporter.log, self._listener is None
        fresh = [
            ShapeHooks(model, declared, log, self._batch_size, self._report, learns)
            for model, declared in self._declared.items()
        ]
        fresh = [each for each in fresh if each.places]
        # New hooks make torch.compile start again, so the old ones stay if they still serve.
        if [each.places for each in fresh] != [each.places for each in self._shape_hooks]:
            for hooks in self._shape_hooks:
                hooks.detach()
            self._shape_hooks, self._hooks[1:] = fresh, fresh
            for hooks in fresh if not learns and self._reporter.policy.active else ():
                hooks.attach()

    def _note_input(self, model: nn.Module, args: Any, kwargs: Any = None) -> None:
        if is_compiling() or len(self._inputs) >= _MOST_INPUTS:
            return
        for value in (*args, *(kwargs or {}).values()):
            if type(value) is Tensor and value.is_floating_point() and value.dim() > 1:
                self._inputs += [] if value.is_nested or not value.numel() else [value]
                return

    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any = None) -> None:
        if is_compiling() or self._listener is None or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return
        if model.training and torch.is_grad_enabled():
            for hooks in self._shape_hooks:
                hooks.attach_in_layers()
        self._batches = self._listener.before_forward(model, args, kwargs or {})

    def _after_forward(self, model: nn.Module, *call: Any) -> None:
        if not is_compiling() and self._listener is not None:
            self._batches = ()
            self._listener.after_forward(model, call[-1])

    def _batch_size(self) -> int:
        return len(self._batches[0].utterances) if self._batches else 0

    def _report(self, finding: Finding) -> None:
        reporter, held = self._reporter, tuple(certain_utterances(self._batches))
        finding = replace(finding, found=finding.found + batch_holds(held), named=held)
        infos = [batch.info for batch in self._batches] or [reporter.tracker.upcoming(True)]
        reporter.report(infos, reporter.policy.decide([finding]), self._dump)


def are_same(arguments: Sequence[Tensor], model_inputs: Sequence[Tensor]) -> bool:
    """Whether each model ran on the very tensor that the loss function was given."""
    return bool(model_inputs) and set(map(id, arguments)).issuperset(map(id, model_inputs))


def _on_model_freed(reference: weakref.ref[ModelGuard]) -> None:
    """The statistics hold a model's buffers, which must be freed with it."""
    models = reference()
    if models is not None:
        models.on_freed()
        models.find_tensors()


def _on_guest_freed(reference: weakref.ref[ModelGuard], key: int) -> None:
    models = reference()
    if models is not None:
        models._guests.pop(key, None)
        models.find_tensors()
