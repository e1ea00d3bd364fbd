"""Finds the model, the optimizers and the loaders among the arguments of the script's functions."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from ... import compat
from ...guard import Guard, Internals, latest_guard
from ...incidents.quarantine import quarantined
from ...incidents.record import UsageError
from ...incidents.text import count
from ...settings import Limits, Settings, choose, resolve
from ...watch.loader.feed import LoaderOptions
from ...watch.loader.loader import feed_of
from .options import LOOP, LOSS, Options, stop

_EVALUATION = re.compile(r"(^|_)(val|valid|validation|dev|test|eval)(_|$)")


class Adoption:
    def __init__(self, options: Options, wrapped: Collection[str]) -> None:
        """`wrapped` are the names of the script's functions that have been found so far."""
        self._options, self._wrapped = options, wrapped
        self._guard: Guard | None = None
        self._exclude: frozenset[str] = frozenset()
        # For each function, the loaders of its last call by their `id`, each with its wrapper.
        self._loaders: dict[str, dict[int, tuple[Any, Any]]] = {}
        self._found: dict[str, None] = {}
        self._params: Any = None
        self._has_told = False
        try:
            resolve({**vars(Settings()), **self._arguments({}, Limits())})
        except UsageError as error:
            stop(error)

    @property
    def has_begun(self) -> bool:
        return self._guard is not None

    def loss(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        guard = self._start(arguments)
        if not self._found:
            self._adopt_models(guard, arguments)
        guarded = guard.loss(function)
        if LOOP not in self._wrapped:
            self._tell(guard)
        return guarded

    def loop(self, function: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the arguments to replace."""
        guard = self._start(arguments)
        self._adopt_models(guard, arguments)
        loaders: dict[int, tuple[Any, Any]] = {}
        changed = {
            name: self._with_loaders(guard, name, value, loaders)
            for name, value in arguments.items()
        }
        self._loaders[function] = loaders
        if function == LOOP:
            if self._options.exclude_quarantined and not loaders:
                stop(f"--exclude-quarantined needs the loaders, and {LOOP} was given none.")
            self._tell(guard)
        return changed

    def _arguments(self, overrides: Mapping[str, str], limits: Limits) -> dict[str, Any]:
        options = self._options
        for name in options.limits:
            choose(name, [spec.name for spec in fields(Limits)], "--limit")
        changes = {name.lower(): value for name, value in options.limits.items()}
        given = {"mode": options.mode, "run_dir": options.run_dir}
        return {
            **{name: value for name, value in given.items() if value is not None},
            "overrides": {**overrides, **options.overrides},
            "limits": replace(limits, **changes),
        }

    def _start(self, arguments: Mapping[str, Any]) -> Guard:
        """The guard is chosen this late so that a script that has its own gets no second one."""
        holders = (each for each in arguments.values() if not isinstance(each, nn.Module))
        params = next((p for p in holders if _field(p, "exp_dir") or _field(p, "cur_epoch")), None)
        self._params = arguments.get("params", self._params) if params is None else params
        if self._guard is not None:
            return self._guard
        guard = self._guard = latest_guard() or Guard()
        policy, exp_dir = Internals(guard).reporter.policy, _field(params, "exp_dir")
        if policy.settings.run_dir is None and isinstance(exp_dir, (str, os.PathLike)):
            guard.configure(run_dir=Path(exp_dir, "trainguard"))
        guard.configure(**self._arguments(policy.given_overrides, policy.limits))
        if self._options.exclude_quarantined:
            if policy.settings.run_dir is None:
                stop("--exclude-quarantined needs --run-dir, since the script shows no exp_dir.")
            self._exclude = frozenset(quarantined(policy.settings.run_dir, missing_ok=True))
        # Unlike atexit, this also runs when a multiprocessing child ends.
        Finalize(None, Internals(guard).tell_summary, exitpriority=3)
        return guard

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
                if not any(compat.unwrap(value) is each for each in Internals(guard).losses.models):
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
            options = LoaderOptions(training, self._exclude, before_loading=numbered)
            guarded = Internals(guard).loader(value, options)
        loaders[id(value)] = value, guarded
        self._found[name] = None
        return guarded

    def _set_position(self, number: int) -> None:
        epoch = _field(self._params, "cur_epoch")
        if self._guard is not None:
            self._guard.set_position(epoch=epoch if isinstance(epoch, int) else None, step=number)

    def _tell(self, guard: Guard) -> None:
        if self._has_told:
            return
        self._has_told, reporter = True, Internals(guard).reporter
        losses = [name for name in self._options.losses or [LOSS] if name in self._wrapped]
        if not losses and not self._found:
            stop(
                f"{LOOP} was given no model, optimizer or DataLoader, so nothing would be guarded."
            )
        policy, run_dir = reporter.policy, reporter.policy.settings.run_dir
        line = f"guarding {', '.join([*losses, *self._found])} in {policy.mode_name} mode, "
        line += f"with the run folder {run_dir}." if run_dir else "with no run folder."
        if self._options.exclude_quarantined:
            line += f" Excluding {count(len(self._exclude), 'quarantined id')}."
        if not losses:
            line += " Found no loss function: name one with --loss."
        if not any(self._loaders.values()):
            line += " Found no loader."
        reporter.log.tell(line if policy.active else "the mode is off.", compat.rank(0))


def _is_loader(value: Any) -> bool:
    return isinstance(value, DataLoader) or compat.is_loader_iterator(value) or bool(feed_of(value))


def _field(params: Any, name: str) -> Any:
    if isinstance(params, dict):
        return params.get(name)
    return getattr(params, "__dict__", {}).get(name)
