"""`Guard`, which is what users call."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any, TypeVar, overload

from torch import nn

from .batch.layout import Layout
from .incidents.record import Incident
from .incidents.setup import NoEvidence
from .incidents.summary import Summary
from .internals import Internals
from .settings import Limits, resolve
from .watch.loader.exclusion import Excluded
from .watch.loader.feed import LoaderOptions

Model = TypeVar("Model", bound=nn.Module)
Function = TypeVar("Function", bound=Callable[..., Any])
Wrapped = TypeVar("Wrapped")
_guards: weakref.WeakValueDictionary[int, Guard] = weakref.WeakValueDictionary()
_serials = count()


class Guard(NoEvidence):
    """Guards one training run. It is cheap to make, and needs no process group yet.

    Args:
        mode: `repair`, `skip`, `log`, `strict` or `off`. The environment can override it.
        run_dir: Where the journal, dumps and crash record go. With none, no file is written.
        overrides: Maps an incident code to a mode, or to `"ignore"`.
        limits: Every threshold.
        layout: Describes a custom batch.
        sync: With `False` the guard never waits for the device, and reports a few steps late.
        locate: With `False` a batch is never run again to find where a NaN began.
        on_incident: Called with each `Incident`.
    """

    def __init__(
        self,
        mode: str = "repair",
        *,
        run_dir: str | os.PathLike[str] | None = None,
        overrides: Mapping[str, str] | None = None,
        limits: Limits | None = None,
        layout: Layout | None = None,
        sync: bool = True,
        locate: bool = True,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        self._arguments: dict[str, Any] = {
            "mode": mode,
            "run_dir": run_dir,
            "overrides": overrides,
            "limits": limits,
            "layout": layout,
            "sync": sync,
            "locate": locate,
            "on_incident": on_incident,
        }
        self._internals = Internals(resolve(self._arguments))
        _guards[next(_serials)] = self

    def model(self, model: Model, *, shapes: Mapping[str, str] | None = None) -> Model:
        """Guard a model, before or after DDP or `torch.compile`. Returns the same object."""
        self._internals.add_model(model, shapes)
        return model

    def loader(
        self, loader: Wrapped, *, training: bool | None = None, exclude: Iterable[str] = ()
    ) -> Wrapped:
        """Stand in for a loader. With `training=None` the guard finds out whether it trains.

        The ids in `exclude` are left out after the sampler, so the order of the batches stays.
        Those from `trainguard.quarantined` are left out only while they are still at fault.
        """
        options = LoaderOptions(None if training is None else bool(training), Excluded.of(exclude))
        return self._internals.loader(loader, options)  # type: ignore[no-any-return]

    @overload
    def loss(self, function: Function, *, batch: str | None = None) -> Function: ...

    @overload
    def loss(self, *, batch: str | None = None) -> Callable[[Function], Function]: ...

    def loss(self, function: Any = None, *, batch: str | None = None) -> Any:
        """Decorate the function that computes the loss. `batch` names its batch argument."""
        if function is None:
            return lambda function: self.loss(function, batch=batch)
        return self._internals.loss(function, batch)

    def optimizer(self, optimizer: Wrapped) -> Wrapped:
        """Guard an optimizer's steps. Returns the same object. Optional on torch 2."""
        self._internals.add_optimizer(optimizer)
        return optimizer

    @property
    def incidents(self) -> list[Incident]:
        """The most recent incidents, oldest first. It never waits for the device."""
        self._internals.reporter.folder()
        self._internals.deliver(wait=False)
        return list(self._internals.reporter.recent)

    def summary(self) -> Summary:
        """Counts by code and action, and utterances seen and lost. Prints as a table."""
        return self._internals.summary()

    def metrics(self) -> dict[str, float]:
        """The summary's numbers and the audio gain, flat. It never waits for the device."""
        self._internals.deliver(wait=False)
        return {
            **self._internals.reporter.summary().metrics(),
            **self._internals.learning.metrics(),
        }

    def set_position(self, *, epoch: int | None = None, step: int | None = None) -> None:
        """Give the trainer's own numbers, which then lead each message."""
        self._internals.reporter.tracker.set_position(epoch, step)

    def configure(self, **arguments: Any) -> None:
        """Change any of `Guard`'s arguments, say once the command line is parsed."""
        merged = {**self._arguments, **arguments}
        self._internals.configure(resolve(merged))
        self._arguments = merged

    def state_dict(self) -> dict[str, Any]:
        """The counters and the budget, for a checkpoint."""
        self._internals.deliver(wait=True)
        reporter = self._internals.reporter
        return reporter.state_dict(without=reporter.tracker.held_by_loaders())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._internals.deliver(wait=True)
        self._internals.reporter.load_state_dict(state)

    def close(self) -> None:
        """Report what is pending, and remove every hook. Wrappers then pass everything on."""
        self._internals.close()

    def __enter__(self) -> Guard:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same settings, and guards nothing yet."""
        return _with_arguments, (self._arguments,)


def internals_of(guard: Guard) -> Internals:
    """What the integrations need of a guard beyond its public methods."""
    return guard._internals


def latest_guard() -> Guard | None:
    """The newest in this process that is still open."""
    newest_first = reversed(list(_guards.values()))
    return next((each for each in newest_first if not each._internals.is_closed), None)


def _with_arguments(arguments: dict[str, Any]) -> Guard:
    return Guard(**arguments)
