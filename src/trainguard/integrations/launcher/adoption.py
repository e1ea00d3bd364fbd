"""Finds the model, the optimizers and the loaders among the arguments of the script's functions."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from ...compat.loaders import is_loader_iterator
from ...compat.modules import unwrap
from ...guard import Guard, internals_of
from ...incidents.record import UsageError
from ...watch.loader.feed import LoaderOptions
from ...watch.loader.loader import feed_of
from .options import LOOP, LOSS, stop
from .run import this_run
from .tensorboard import RecipeWriter

_EVALUATION = re.compile(r"(^|_)(val|valid|validation|dev|test|eval)(_|$)")


class Adoption:
    def __init__(self, wrapped: Collection[str]) -> None:
        """`wrapped` are the names of the script's functions that have been found so far."""
        self._run, self._wrapped = this_run(), wrapped
        self._options = self._run.options
        # For each function, the loaders of its last call by their `id`, each with its wrapper.
        self._loaders: dict[str, dict[int, tuple[Any, Any]]] = {}
        self._found: dict[str, None] = {}
        self._params: Any = None
        self._has_told = False

    @cached_property
    def _writer(self) -> RecipeWriter:
        internals = internals_of(self._run.guard)
        writer = RecipeWriter(internals.reporter, lambda: _field(self._params, "batch_idx_train"))
        internals.learning.listeners.append(writer)
        return writer

    def loss(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        if self._run.has_trainer:
            # The trainer's own step is guarded, and this function is a part of that.
            return function
        guard = self._start(arguments)
        if not self._found:
            self._adopt_models(guard, arguments)
        guarded = guard.loss(function)
        if LOOP not in self._wrapped:
            if self._options.exclude_quarantined:
                stop(f"--exclude-quarantined needs the loaders, and the script has no {LOOP}.")
            self._tell()
        return guarded

    def loop(self, function: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the arguments to replace."""
        guard = self._start(arguments)
        self._adopt_models(guard, arguments)
        self._writer.adopt(arguments.values())
        loaders: dict[int, tuple[Any, Any]] = {}
        changed = {
            name: self._with_loaders(guard, name, value, loaders)
            for name, value in arguments.items()
        }
        self._loaders[function] = loaders
        if function == LOOP:
            if self._options.exclude_quarantined and not loaders:
                stop(f"--exclude-quarantined needs the loaders, and {LOOP} was given none.")
            self._tell()
        return changed

    @contextmanager
    def probing(self) -> Iterator[None]:
        """For icefall's scan for out-of-memory, whose batches come again in the epoch."""
        tracker = internals_of(self._run.guard).reporter.tracker
        tracker.is_probing = True
        try:
            yield
        finally:
            tracker.is_probing = False

    def _start(self, arguments: Mapping[str, Any]) -> Guard:
        holders = (each for each in arguments.values() if not isinstance(each, nn.Module))
        params = next((p for p in holders if _field(p, "exp_dir") or _field(p, "cur_epoch")), None)
        self._params = arguments.get("params", self._params) if params is None else params
        return self._run.begin(None if self._run.has_begun else _field(params, "exp_dir"))

    def _adopt_models(self, guard: Guard, arguments: Mapping[str, Any]) -> None:
        optimizers = {
            name: value
            for name, value in arguments.items()
            if re.search(r"optim|^opt(_|$)", name) and callable(getattr(value, "step", None))
        }
        groups = (g for each in optimizers.values() for g in getattr(each, "param_groups", ()))
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        for name, value in arguments.items():
            # An average of the weights, or SpecAugment, is a module that no optimizer trains.
            if isinstance(value, nn.Module) and (
                name in ("model", "self") or any(id(each) in trained for each in value.parameters())
            ):
                if not any(unwrap(value) is each for each in internals_of(guard).losses.models):
                    guard.model(value)
                self._found[name] = None
        for name, optimizer in optimizers.items():
            with suppress(UsageError):
                guard.optimizer(optimizer)
                self._found[name] = None

    def _with_loaders(
        self, guard: Guard, name: str, value: Any, loaders: dict[int, tuple[Any, Any]]
    ) -> Any:
        if type(value) in (list, tuple) and value and all(map(_is_loader, value)):
            return type(value)(self._with_loaders(guard, name, each, loaders) for each in value)
        if type(value) is dict and value and all(map(_is_loader, value.values())):
            return {k: self._with_loaders(guard, name, each, loaders) for k, each in value.items()}
        if not _is_loader(value):
            return value
        pairs = (pair for each in (loaders, *self._loaders.values()) for pair in each.values())
        guarded = next((pair[1] for pair in pairs if any(value is each for each in pair)), None)
        if guarded is None:
            training = False if _EVALUATION.search(name) else True if "train" in name else None
            # A recipe that mixes several loaders counts the batches of all, in its own way.
            numbered = self._set_position if name in ("train_dl", "train_loader") else None
            options = LoaderOptions(training, before_loading=numbered)
            guarded = internals_of(guard).loader(value, options)
        loaders[id(value)] = value, guarded
        self._found[name] = None
        return guarded

    def _set_position(self, number: int) -> None:
        epoch = _field(self._params, "cur_epoch")
        self._run.guard.set_position(epoch=epoch if isinstance(epoch, int) else None, step=number)

    def _tell(self) -> None:
        if self._has_told:
            return
        self._has_told = True
        losses = [name for name in self._options.losses or [LOSS] if name in self._wrapped]
        if not losses and not self._found:
            stop(
                f"{LOOP} was given no model, optimizer or DataLoader, so nothing would be guarded."
            )
        remarks = "" if losses else " Found no loss function: name one with --loss."
        remarks += "" if any(self._loaders.values()) else " Found no loader."
        self._run.tell(", ".join([*losses, *self._found]), remarks)


def _is_loader(value: Any) -> bool:
    return isinstance(value, DataLoader) or is_loader_iterator(value) or bool(feed_of(value))


def _field(params: Any, name: str) -> Any:
    if isinstance(params, dict):
        return params.get(name)
    return getattr(params, "__dict__", {}).get(name)
