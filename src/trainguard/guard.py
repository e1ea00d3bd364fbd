"""`Guard` wires the batch, model, loss and step guards together."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, count
from multiprocessing.util import Finalize
from typing import Any, TypeVar, overload

from torch import nn

from .batch.items.datasets import Datasets
from .batch.layout import Layout
from .device import HostQueue
from .explain.batch.load_errors import LoadErrors
from .incidents.device_errors import note_device_error
from .incidents.record import Incident
from .incidents.reporter import Counters, Reporter
from .incidents.summary import Summary
from .monitors.divergence import DivergenceMonitor
from .monitors.duplicates import DuplicateMonitor
from .monitors.gradients import GradientMonitor
from .monitors.inputs import InputMonitor
from .monitors.learning import LearningMonitor
from .monitors.parameters import ParameterMonitor
from .monitors.protocol import Monitors
from .monitors.stall import StallMonitor
from .monitors.subsampling import SubsamplingMonitor
from .monitors.transcripts import TranscriptMonitor
from .policy import Policy
from .settings import Limits, Settings, resolve
from .watch.loader import accelerate
from .watch.loader.batches import BatchGuard
from .watch.loader.exclusion import Excluded
from .watch.loader.feed import LoaderOptions, LoaderParts
from .watch.loader.loader import guard_loader
from .watch.loss.decorator import decorate
from .watch.loss.forward import ForwardPasses
from .watch.loss.outcome import LossGuard
from .watch.model.models import ModelGuard
from .watch.step.loss_scale import LossScale
from .watch.step.optimizers import Optimizers
from .watch.step.steps import StepGuard
from .watch.tracker import BatchTracker

Model = TypeVar("Model", bound=nn.Module)
Function = TypeVar("Function", bound=Callable[..., Any])
Wrapped = TypeVar("Wrapped")
_guards: weakref.WeakValueDictionary[int, Guard] = weakref.WeakValueDictionary()
_serials = count()


class Guard:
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
        self._policy = policy = Policy(resolve(self._arguments))
        monitors = Monitors()
        self._reporter = reporter = Reporter(
            policy, BatchTracker(policy), monitors.on_folder, monitors.on_incident
        )
        self._queue = queue = HostQueue()
        batches = BatchGuard(reporter, monitors)
        self._models = models = ModelGuard(reporter)
        reporter.setup.follow(models.alive)
        self._steps = steps = StepGuard(
            reporter,
            models,
            queue,
            monitors,
            lambda: chain(models.parameters(), optimizers.parameters()),
        )
        self._optimizers = optimizers = Optimizers(steps, models, reporter)
        self._loss_scale = LossScale(reporter, models, steps, optimizers)
        self._losses = LossGuard(reporter, queue, batches, models, steps, optimizers, monitors)
        self._loader_parts = LoaderParts(
            reporter, batches, LoadErrors(reporter), models.alive, Datasets(), monitors
        )
        self._learning = LearningMonitor(reporter, models, optimizers)
        monitors.add(
            StallMonitor(reporter),
            InputMonitor(reporter),
            SubsamplingMonitor(reporter, models),
            DuplicateMonitor(reporter),
            DivergenceMonitor(reporter, optimizers),
            self._learning,
            TranscriptMonitor(reporter),
            GradientMonitor(reporter),
            ParameterMonitor(reporter, models, optimizers),
        )
        models.listen(ForwardPasses(reporter, models, steps, optimizers))
        self._left_unguarded = False
        self._closed = False
        self._process: int | None = None
        _guards[next(_serials)] = self

    def model(self, model: Model, *, shapes: Mapping[str, str] | None = None) -> Model:
        """Guard a model, before or after DDP or `torch.compile`. Returns the same object."""
        if self._start():
            if self._models.add(model, shapes) and self._reporter.tracker.has_had_gradients:
                # The next trial of a sweep is not to be stopped for what the last one lost.
                self._steps.begin_stage()
                self._reporter.tracker.budget.restart()
            self._optimizers.watch()
            self._loss_scale.watch()
        return model

    def loader(
        self, loader: Wrapped, *, training: bool | None = None, exclude: Iterable[str] = ()
    ) -> Wrapped:
        """Stand in for a loader. With `training=None` the guard finds out whether it trains.

        The ids in `exclude` are left out after the sampler, so the order of the batches stays.
        Those from `trainguard.quarantined` are left out only while they are still at fault.
        """
        options = LoaderOptions(None if training is None else bool(training), Excluded.of(exclude))
        return Internals(self).loader(loader, options)  # type: ignore[no-any-return]

    @overload
    def loss(self, function: Function, *, batch: str | None = None) -> Function: ...

    @overload
    def loss(self, *, batch: str | None = None) -> Callable[[Function], Function]: ...

    def loss(self, function: Any = None, *, batch: str | None = None) -> Any:
        """Decorate the function that computes the loss. `batch` names its batch argument."""
        if function is None:
            return lambda function: self.loss(function, batch=batch)
        if not self._is_on():
            return function
        self._flush_at_exit()
        guarded = decorate(function, batch, self._losses)
        self._models.listen(None)
        self._loss_scale.note_guarded_loss()
        return guarded

    def optimizer(self, optimizer: Wrapped) -> Wrapped:
        """Guard an optimizer's steps. Returns the same object. Optional on torch 2."""
        if self._start():
            self._optimizers.add(optimizer)
            self._loss_scale.watch()
        return optimizer

    @property
    def incidents(self) -> list[Incident]:
        """The most recent incidents, oldest first. It never waits for the device."""
        self._reporter.folder()
        self._deliver(wait=False)
        return list(self._reporter.recent)

    def summary(self) -> Summary:
        """Counts by code and action, and utterances seen and lost. Prints as a table."""
        self._reporter.folder()
        self._deliver(wait=True)
        self._steps.look_for_skip()
        return self._reporter.summary()

    def metrics(self) -> dict[str, float]:
        """The summary's numbers and the audio gain, flat. It never waits for the device."""
        self._deliver(wait=False)
        return {**self._reporter.summary().metrics(), **self._learning.metrics()}

    def set_position(self, *, epoch: int | None = None, step: int | None = None) -> None:
        """Give the trainer's own numbers, which then lead each message."""
        self._reporter.tracker.set_position(epoch, step)

    def configure(self, **arguments: Any) -> None:
        """Change any of `Guard`'s arguments, say once the command line is parsed."""
        merged = {**self._arguments, **arguments}
        self._switch(resolve(merged))
        self._arguments = merged
        if self._left_unguarded and self._policy.active:
            self._reporter.log.once(
                "was off",
                "What was wrapped while trainguard was off stays unguarded. "
                "Create the Guard in another mode, and turn it off later.",
            )

    def state_dict(self) -> dict[str, Any]:
        """The counters and the budget, for a checkpoint."""
        self._deliver(wait=True)
        return self._reporter.state_dict(without=self._reporter.tracker.held_by_loaders())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._deliver(wait=True)
        self._reporter.load_state_dict(state)

    def close(self) -> None:
        """Report what is pending, and remove every hook. Wrappers then pass everything on."""
        try:
            self._steps.look_for_skip()
            _flush(self._queue, self._reporter)
        finally:
            self._closed = True
            self._reporter.close_folder()
            accelerate.release(self._loader_parts)
            self._policy.configure(replace(self._policy.settings, mode="off"))
            self._losses.close()
            self._loss_scale.close()
            self._steps.close()
            self._optimizers.close()
            self._models.close()

    def __enter__(self) -> Guard:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same settings, and guards nothing yet."""
        return _with_arguments, (self._arguments,)

    def _deliver(self, wait: bool) -> None:
        _deliver(self._queue, self._reporter, wait)

    def _switch(self, settings: Settings) -> None:
        self._deliver(wait=True)
        self._policy.configure(replace(settings, mode="off") if self._closed else settings)
        self._reporter.follow_settings()
        self._models.follow_mode()

    def _is_on(self) -> bool:
        self._left_unguarded |= not self._policy.active and not self._closed
        return self._policy.active

    def _start(self) -> bool:
        self._flush_at_exit()
        self._reporter.folder()
        return self._is_on()

    def _flush_at_exit(self) -> None:
        if self._process != os.getpid():
            self._process = os.getpid()
            parts = weakref.ref(self._queue), weakref.ref(self._reporter)
            # Unlike atexit, this also runs when a multiprocessing child ends.
            Finalize(None, _flush_if_alive, parts, exitpriority=1)


class Internals:
    """What the integrations need of a guard beyond its public methods."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.reporter, self.losses = guard._reporter, guard._losses
        self.batches = guard._loader_parts.batches
        self.monitors, self.learning = guard._losses.monitors, guard._learning

    def loader(self, loader: Any, options: LoaderOptions, passing: bool = False) -> Any:
        """With `passing`, the result passes `isinstance` for the loader's own class."""
        options = options._replace(exclude=options.exclude | self.batches.excluded)
        if not self._guard._start():
            if options.exclude:
                self.reporter.log.once("exclude", "trainguard is off, so it excludes nothing.")
            return loader
        if passing:
            return guard_loader(loader, self._guard._loader_parts, options, passing)
        return accelerate.guard_any_loader(loader, self._guard._loader_parts, options)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The guard is off meanwhile, whatever the environment says."""
        guard, settings = self._guard, self.reporter.policy.settings
        guard._switch(replace(settings, mode="off"))
        try:
            yield
        finally:
            guard._switch(settings)

    def change_experiment(self, counters: Counters) -> None:
        """What the guard has learnt from one trainer's data says nothing of another's."""
        guard, reporter = self._guard, self.reporter
        accelerate.release(guard._loader_parts)
        fresh = {"load_errors": LoadErrors(reporter), "datasets": Datasets()}
        guard._loader_parts = guard._loader_parts._replace(**fresh)  # type: ignore[arg-type]
        reporter.change_experiment(counters)

    def state_of_trained(self) -> dict[str, Any]:
        """The `state_dict` for a trainer that reads ahead, and resumes after what it trained on."""
        self._guard._deliver(wait=True)
        return self.reporter.state_dict(without=self.reporter.tracker.read_ahead())

    def tell_summary(self, again: bool = True) -> None:
        """Unless `again`, a summary that has been told already is left out."""
        log = self.reporter.log
        if self.reporter.policy.active:
            summary = self._guard.summary()
            self.reporter.tell_scored()
            log.flush()
            if again or summary != log.last_summary:
                log.last_summary = summary
                self.reporter.tell_summary()


def latest_guard() -> Guard | None:
    """The newest in this process that is still open."""
    return next((each for each in reversed(list(_guards.values())) if not each._closed), None)


def _with_arguments(arguments: dict[str, Any]) -> Guard:
    return Guard(**arguments)


def _deliver(queue: HostQueue, reporter: Reporter, wait: bool) -> None:
    # After a device error, the results that were on their way will never come.
    if reporter.log.device_has_failed:
        return
    try:
        queue.deliver(wait)
    except Exception as error:
        note_device_error(reporter, error, "when the guard read its last results")
        raise


def _flush(queue: HostQueue, reporter: Reporter) -> None:
    with reporter.log.survives("read the last results from the device"):
        _deliver(queue, reporter, wait=True)
    reporter.tell_scored()
    reporter.write_totals()
    reporter.log.flush()


def _flush_if_alive(queue: weakref.ref[HostQueue], reporter: weakref.ref[Reporter]) -> None:
    pending, alive = queue(), reporter()
    if alive is not None:
        _flush(pending or HostQueue(), alive)
