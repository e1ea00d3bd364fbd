"""Wires the batch, model, loss and step guards together, for `Guard` and the integrations."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from multiprocessing.util import Finalize
from typing import Any

from torch import nn

from .batch.items.datasets import Datasets
from .device import HostQueue
from .explain.batch.load_errors import LoadErrors
from .incidents.device_errors import note_device_error
from .incidents.reporter import Counters, Reporter
from .incidents.setup import NoEvidence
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
from .settings import Settings
from .watch.loader import accelerate
from .watch.loader.batches import BatchGuard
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


class Internals(NoEvidence):
    """The parts of one guard, and what is done to several of them at once."""

    def __init__(self, settings: Settings) -> None:
        self._policy = policy = Policy(settings)
        self.monitors = monitors = Monitors()
        self.reporter = reporter = Reporter(
            policy, BatchTracker(policy), monitors.on_folder, monitors.on_incident
        )
        self._queue = queue = HostQueue()
        self.batches = batches = BatchGuard(reporter, monitors)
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
        self.losses = LossGuard(reporter, queue, batches, models, steps, optimizers, monitors)
        self._loader_parts = LoaderParts(
            reporter, batches, LoadErrors(reporter), models.alive, Datasets(), monitors
        )
        self.learning = LearningMonitor(reporter, models, optimizers)
        monitors.add(
            StallMonitor(reporter),
            InputMonitor(reporter),
            SubsamplingMonitor(reporter, models),
            DuplicateMonitor(reporter),
            DivergenceMonitor(reporter, optimizers),
            self.learning,
            TranscriptMonitor(reporter),
            GradientMonitor(reporter),
            ParameterMonitor(reporter, models, optimizers),
        )
        models.listen(ForwardPasses(reporter, models, steps, optimizers))
        self.is_closed = False
        self._left_unguarded = False
        self._process: int | None = None

    def add_model(self, model: nn.Module, shapes: Mapping[str, str] | None) -> None:
        if self._start():
            if self._models.add(model, shapes) and self.reporter.tracker.has_had_gradients:
                # The next trial of a sweep is not to be stopped for what the last one lost.
                self._steps.begin_stage()
                self.reporter.tracker.budget.restart()
            self._optimizers.watch()
            self._loss_scale.watch()

    def add_optimizer(self, optimizer: Any) -> None:
        if self._start():
            self._optimizers.add(optimizer)
            self._loss_scale.watch()

    def loader(self, loader: Any, options: LoaderOptions, passing: bool = False) -> Any:
        """With `passing`, the result passes `isinstance` for the loader's own class."""
        options = options._replace(exclude=options.exclude | self.batches.excluded)
        if not self._start():
            if options.exclude:
                self.reporter.log.once("exclude", "trainguard is off, so it excludes nothing.")
            return loader
        if passing:
            return guard_loader(loader, self._loader_parts, options, passing)
        return accelerate.guard_any_loader(loader, self._loader_parts, options)

    def loss(self, function: Any, batch: str | None) -> Any:
        if not self._is_on():
            return function
        self._flush_at_exit()
        guarded = decorate(function, batch, self.losses)
        self._models.listen(None)
        self._loss_scale.note_guarded_loss()
        return guarded

    def deliver(self, wait: bool) -> None:
        """Report what the device has found. Without `wait`, only what has arrived."""
        _deliver(self._queue, self.reporter, wait)

    def summary(self) -> Summary:
        self.reporter.folder()
        self.deliver(wait=True)
        self._steps.look_for_skip()
        return self.reporter.summary()

    def tell_summary(self, again: bool = True) -> None:
        """Unless `again`, a summary that has been told already is left out."""
        log = self.reporter.log
        if self._policy.active:
            summary = self.summary()
            self.reporter.tell_scored()
            log.flush()
            if again or summary != log.last_summary:
                log.last_summary = summary
                self.reporter.tell_summary()

    def state_of_trained(self) -> dict[str, Any]:
        """The `state_dict` for a trainer that reads ahead, and resumes after what it trained on."""
        self.deliver(wait=True)
        return self.reporter.state_dict(without=self.reporter.tracker.read_ahead())

    def configure(self, settings: Settings) -> None:
        self._switch(settings)
        if self._left_unguarded and self._policy.active:
            self.reporter.log.once(
                "was off",
                "What was wrapped while trainguard was off stays unguarded. "
                "Create the Guard in another mode, and turn it off later.",
            )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The guard is off meanwhile, whatever the environment says."""
        settings = self._policy.settings
        self._switch(replace(settings, mode="off"))
        try:
            yield
        finally:
            self._switch(settings)

    def change_experiment(self, counters: Counters) -> None:
        """What the guard has learnt from one trainer's data says nothing of another's."""
        accelerate.release(self._loader_parts)
        self._loader_parts = self._loader_parts._replace(
            load_errors=LoadErrors(self.reporter), datasets=Datasets()
        )
        self.reporter.change_experiment(counters)

    def close(self) -> None:
        try:
            self._steps.look_for_skip()
            _flush(self._queue, self.reporter)
        finally:
            self.is_closed = True
            self.reporter.close_folder()
            accelerate.release(self._loader_parts)
            self._policy.configure(replace(self._policy.settings, mode="off"))
            self.losses.close()
            self._loss_scale.close()
            self._steps.close()
            self._optimizers.close()
            self._models.close()

    def _switch(self, settings: Settings) -> None:
        self.deliver(wait=True)
        self._policy.configure(replace(settings, mode="off") if self.is_closed else settings)
        self.reporter.follow_settings()
        self._models.follow_mode()

    def _is_on(self) -> bool:
        self._left_unguarded |= not self._policy.active and not self.is_closed
        return self._policy.active

    def _start(self) -> bool:
        self._flush_at_exit()
        self.reporter.folder()
        return self._is_on()

    def _flush_at_exit(self) -> None:
        if self._process != os.getpid():
            self._process = os.getpid()
            parts = weakref.ref(self._queue), weakref.ref(self.reporter)
            # Unlike atexit, this also runs when a multiprocessing child ends.
            Finalize(None, _flush_if_alive, parts, exitpriority=1)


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
