"""`guard_brain(brain)` guards a SpeechBrain `Brain`."""

from __future__ import annotations

import copy
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from speechbrain import Brain, Stage
from speechbrain.dataio.dataloader import LoopedLoader
from speechbrain.utils.distributed import if_main_process
from speechbrain.utils.metric_stats import MetricStats
from speechbrain.utils.train_logger import TrainLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .. import tree
from ..guard import Guard, internals_of
from ..watch.loader.exclusion import Excluded
from ..watch.loader.feed import LoaderOptions
from ..watch.loader.loader import feed_of
from .collected import Collected
from .common import MeanLoss, guard_from, is_wrapped, wrap_methods
from .launcher.run import Run
from .normalization import Normalizations


def guard_brain(
    brain: Brain, guard: Guard | None = None, *, exclude: Iterable[str] = (), **arguments: Any
) -> Guard:
    """Guard its `fit` and `evaluate`, and return the guard.

    Give a `Guard`, or `Guard`'s keyword arguments. `exclude` is as in `guard.loader`.
    """
    ids, guard = Excluded.of(exclude), guard_from(guard, arguments)
    if internals_of(guard).reporter.policy.active:
        _install(brain, guard, ids)
    return guard


def launch(run: Run, method: Any, brain: Brain, /, *args: Any, **kwargs: Any) -> Any:
    checkpoints = getattr(brain.checkpointer, "checkpoints_dir", None)
    output = _settings_of(brain).get("output_folder", checkpoints)
    guard, plain = run.begin_trainer(type(brain).__name__, output), MethodType(method, brain)
    if is_wrapped(brain) or not internals_of(guard).reporter.policy.active:
        return plain(*args, **kwargs)
    # This call began before the hooks were there.
    return getattr(_install(brain, guard, Excluded()), method.__name__)(plain, *args, **kwargs)


def _install(brain: Brain, guard: Guard, exclude: Excluded) -> _Hooks:
    # Each rank keeps its own metrics, by the ids of the rows.
    internals_of(guard).batches.never_gathers = True
    hooks = _Hooks(brain, guard, exclude)
    wrap_methods(
        brain,
        hooks,
        "fit",
        "evaluate",
        "make_dataloader",
        "on_fit_start",
        "on_stage_start",
        "fit_batch",
        "evaluate_batch",
    )
    _Objectives(brain, guard)
    for logger in _settings_of(brain).values():
        if isinstance(logger, TrainLogger):
            logger.log_stats = functools.partial(_log_stats, guard, logger.log_stats)
    return hooks


class _Objectives:
    """SpeechBrain splits the loss over two methods, which the guard needs as one call.

    Its own `fit_batch` calls one right after the other, so there both run at the first call. Any
    other code may work on the predictions between them, so there only the second is guarded.
    Recipes with their own `fit_batch` give both methods whatever arguments they like.
    """

    def __init__(self, brain: Brain, guard: Guard) -> None:
        self._forward, objectives = brain.compute_forward, brain.compute_objectives

        def both(batch: Any, stage: Stage) -> dict[str, Any]:
            predictions = self._forward(batch, stage)
            return {"loss": objectives(predictions, batch, stage), "predictions": predictions}

        self._both, self._second = guard.loss(both), guard.loss(objectives)
        self._loss: list[Tensor] = []
        vars(brain).update(
            compute_forward=self.compute_forward, compute_objectives=self.compute_objectives
        )

    def compute_forward(self, *args: Any, **kwargs: Any) -> Any:
        self._loss.clear()
        if sys._getframe(1).f_code is not Brain.fit_batch.__code__:
            return self._forward(*args, **kwargs)
        result = self._both(*args, **kwargs)
        self._loss.append(result["loss"])
        return result["predictions"]

    def compute_objectives(self, *args: Any, **kwargs: Any) -> Any:
        return self._loss.pop() if self._loss else self._second(*args, **kwargs)


class _Hooks:
    """Each method has the name of one of the brain's, and gets that one as `plain`."""

    def __init__(self, brain: Brain, guard: Guard, exclude: Excluded) -> None:
        self._brain, self._guard, self._exclude = brain, guard, exclude
        self._internals = internals_of(guard)
        self._normalizations = Normalizations(self._internals.reporter, ())
        self._mean_loss, self._mean_score = MeanLoss(), MeanLoss()
        self._counters = _Counters(guard, self._mean_loss)
        # A loader that a recipe makes for its own use is left alone.
        self._is_running = False

    def fit(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._run(plain, args, kwargs)
        self._internals.tell_summary()
        return result

    def evaluate(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._run(plain, args, kwargs)

    def make_dataloader(
        self, plain: Callable[..., Any], dataset: Any, stage: Stage, *args: Any, **kwargs: Any
    ) -> Any:
        loader = plain(dataset, stage, *args, **kwargs)
        return self._guarded(loader, stage == Stage.TRAIN) if self._is_running else loader

    def on_fit_start(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        # The modules are compiled and wrapped in DDP here, and the optimizers are made.
        with self._counters.recovered_by(self._brain.checkpointer):
            plain(*args, **kwargs)
        brain, settings = self._brain, _settings_of(self._brain).items()
        self._guard.model(brain.modules)
        optimizers = brain.optimizers_dict or {"": getattr(brain, "optimizer", None)}
        for optimizer in filter(None, optimizers.values()):
            self._guard.optimizer(optimizer)
        roots = [("", brain.modules), *((n, v) for n, v in settings if isinstance(v, nn.Module))]
        modules = (
            pair for name, root in reversed(roots) for pair in root.named_modules(prefix=name)
        )
        self._normalizations = Normalizations(self._internals.reporter, modules)

    def on_stage_start(
        self, plain: Callable[..., Any], stage: Stage, *args: Any, **kwargs: Any
    ) -> Any:
        if stage == Stage.TRAIN:
            epoch = args[0] if args else kwargs.get("epoch")
            self._guard.set_position(epoch=epoch if isinstance(epoch, int) else None)
            self._counters.begin_training()
        else:
            # A rank with no good batch gives its last training loss, since zero would be the best.
            self._mean_score = copy.copy(self._mean_loss)
            self._mean_score.restart()
        self._internals.reporter.tell_scored()
        return plain(stage, *args, **kwargs)

    def evaluate_batch(
        self, plain: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A batch that only takes a lost one's turn is not run, so that no metric counts it."""
        is_dummy = self._is_dummy(batch)
        loss = torch.zeros(()) if is_dummy else plain(batch, *args, **kwargs)
        return self._mean_score.corrected(loss, is_dummy) if isinstance(loss, Tensor) else loss

    def fit_batch(self, plain: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._guard.set_position(step=self._brain.step)
        # A batch that raises has not trained either.
        skipped: Any = True
        self._normalizations.begin_batch()
        collected, is_dummy = Collected(self._metrics()), self._is_dummy(batch)
        try:
            loss = plain(batch, *args, **kwargs)
            skipped = self._internals.losses.trained_nothing(
                loss if isinstance(loss, Tensor) else None
            )
        finally:
            self._normalizations.end_batch(bool(skipped))
        if is_dummy or skipped:
            collected.take_back()
        return self._mean_loss.corrected(loss, bool(skipped)) if isinstance(loss, Tensor) else loss

    def _is_dummy(self, batch: Any) -> bool:
        owners = self._internals.reporter.tracker.handouts.owners(tree.tensors(batch))
        return any(each.info.dummy for each in owners)

    def _metrics(self) -> list[MetricStats]:
        values = (*vars(self._brain).values(), *_settings_of(self._brain).values())
        return [each for each in values if isinstance(each, MetricStats)]

    def _run(self, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        bound = inspect.signature(plain).bind(*args, **kwargs)
        for name in bound.arguments.keys() & {"train_set", "valid_set", "test_set"}:
            bound.arguments[name] = self._guarded(bound.arguments[name], name == "train_set")
        was_running, self._is_running = self._is_running, True
        try:
            return plain(*bound.args, **bound.kwargs)
        finally:
            self._is_running = was_running
            self._internals.reporter.tell_scored()

    def _guarded(self, loader: Any, training: bool) -> Any:
        if isinstance(loader, LoopedLoader):
            # It counts the batches of its epochs, and checkpoints hold that count.
            loader.loader = self._guarded(loader.loader, training)
        if not isinstance(loader, DataLoader) and feed_of(loader) is None:
            return loader
        before = self._before_training_batch if training else None
        # A checkpoint holds the loader's count and the brain's, so a lost batch keeps its turn.
        options = LoaderOptions(training, self._exclude, True, None, before)
        return self._internals.loader(loader, options, passing=True)

    def _before_training_batch(self, number: int) -> None:
        self._guard.set_position(step=self._brain.step + 1)


class _Counters:
    """The guard's counters and the epoch's mean loss, as `trainguard.ckpt` in each checkpoint."""

    def __init__(self, guard: Guard, mean_loss: MeanLoss) -> None:
        self._guard, self._mean_loss, self._resumes = guard, mean_loss, False
        # The state of the mean, from a checkpoint in mid-epoch until training goes on.
        self._resumed_mean: list[float] = []

    def begin_training(self) -> None:
        self._mean_loss.restart(self._resumed_mean)
        self._resumed_mean = []

    @contextmanager
    def recovered_by(self, checkpointer: Any) -> Iterator[None]:
        """`evaluate` loads the best checkpoint, which must not take the counters back to then."""
        if checkpointer is not None:
            checkpointer.add_recoverable(
                "trainguard", self, _Counters._load, _Counters._save, optional_load=True
            )
        self._resumes = True
        try:
            yield
        finally:
            self._resumes = False

    def _save(self, path: Path) -> None:
        if if_main_process():
            state = {**self._guard.state_dict(), "mean_loss": self._mean_loss.state()}
            path.write_text(json.dumps(state))

    def _load(self, path: Path, end_of_epoch: bool) -> None:
        if self._resumes:
            state = json.loads(path.read_text())
            self._guard.load_state_dict(state)
            self._resumed_mean = [] if end_of_epoch else state.get("mean_loss", [])


def _settings_of(brain: Brain) -> dict[str, Any]:
    return vars(brain.hparams) if hasattr(brain, "hparams") else {}


def _log_stats(
    guard: Guard,
    plain: Callable[..., Any],
    stats_meta: Any,
    train_stats: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with_metrics = None if train_stats is None else {**train_stats, **guard.metrics()}
    return plain(stats_meta, with_metrics, *args, **kwargs)
