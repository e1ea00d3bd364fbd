"""What `GuardCallback` does. Lightning comes as two packages, and this file imports neither."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from ..batch.items.names import length_of
from ..compat.devices import world_size
from ..effects.holders import is_metric
from ..guard import Guard, internals_of
from ..watch.loader.exclusion import Excluded
from ..watch.loader.feed import LoaderOptions
from ..watch.loader.loader import feed_of
from ..watch.loader.nemo_items import name_streamed_items
from ..watch.loss.results import find_losses
from ..watch.loss.running import in_trial, running
from .collected import Collected
from .common import guard_from
from .launcher.run import Run
from .lightning_gathers import patches_for
from .lightning_logs import StepLogs
from .lightning_loops import Loops, is_tuning
from .nemo import is_nemo, write_to_log_files
from .nemo_scores import SharedScores, gathers_no_rows

_PATCHED = ("training_step", "validation_step", "test_step", "process_dataloader")


class Guarding:
    def __init__(
        self, guard: Guard | None = None, *, exclude: Iterable[str] = (), **arguments: Any
    ) -> None:
        self._exclude = Excluded.of(exclude)
        self.guard = guard_from(guard, arguments)
        self._logged_step: int | None = None
        # `test(ckpt_path="best")` loads a checkpoint too, and must not take the counters back.
        self._resumes = True
        self._run: Run | None = None
        self._scores = SharedScores(None)
        self._undo: list[Callable[[], None]] = []

    @classmethod
    def launch(cls, run: Run, method: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, Guarding) for each in trainer.callbacks):
            # Lightning keeps its checkpoint callbacks last.
            trainer.callbacks.insert(0, cls(run.guard))
        next(each for each in trainer.callbacks if isinstance(each, Guarding))._run = run
        return method(trainer, *args, **kwargs)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # The strategy is patched, so that the user's module can still be copied and pickled.
        strategy, internals = trainer.strategy, internals_of(self.guard)
        self._unpatch(trainer)
        self._resumes = stage == "fit" and not is_tuning(trainer)
        if stage == "predict" or is_tuning(trainer):
            return
        if is_nemo(pl_module):
            internals.reporter.log.copy_to = partial(write_to_log_files, trainer.default_root_dir)
        if self._run is not None:
            # Only now is this the process that trains, with its rank.
            self._run.begin_trainer(type(pl_module).__name__, _output_folder(trainer, pl_module))
        if not internals.reporter.policy.active:
            return
        process, internals.batches.strips = strategy.process_dataloader, True
        internals.batches.never_gathers = gathers_no_rows(pl_module)
        self._scores = SharedScores(pl_module)
        loops = Loops(trainer, internals)
        patches = loops.patches()
        if world_size() > 1:
            patches += patches_for(trainer, pl_module, internals.reporter.tracker)
        for patch in patches:
            patch.install()
            self._undo.append(patch.remove)

        def process_dataloader(loader: object) -> object:
            loader, training = process(loader), loops.sets_up_training
            if not internals.reporter.policy.active:
                # A finder's trial is under way, and Lightning sets the loaders up again after it.
                return loader
            self._undo += [name_streamed_items(loader)] if is_nemo(pl_module) else []
            # Lightning reads a loader with no length ahead, when the batch's step is not known yet.
            before = (lambda _: self._set_position(trainer)) if length_of(loader) else None
            # Lightning validates after so many batches, so a lost batch must keep its turn.
            return internals.loader(
                loader, LoaderOptions(training, self._exclude, True, None, before)
            )

        vars(strategy).update(
            process_dataloader=process_dataloader,
            training_step=self._step(strategy.training_step, pl_module, training=True),
            validation_step=self._step(strategy.validation_step, pl_module, training=False),
            test_step=self._step(strategy.test_step, pl_module, training=False),
        )

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not is_tuning(trainer):
            self.guard.model(pl_module)
            for optimizer in trainer.optimizers:
                self.guard.optimizer(optimizer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if pl_module not in internals_of(self.guard).losses.models.alive():
            self.guard.model(pl_module)

    on_test_start = on_validation_start

    def on_train_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._set_position(trainer)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        every = trainer.log_every_n_steps
        if every and trainer.global_step % every == 0:
            self._log_metrics(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._scores.forget()
        internals_of(self.guard).reporter.tell_scored()

    on_test_end = on_validation_end

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_metrics(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        internals_of(self.guard).tell_summary()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._unpatch(trainer)
        _unwrap_loaders(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._unpatch(trainer)

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._resumes:
            self.guard.load_state_dict(state_dict)

    def _set_position(self, trainer: Any) -> None:
        self.guard.set_position(epoch=trainer.current_epoch, step=trainer.global_step)

    def _log_metrics(self, trainer: Any) -> None:
        # Lightning logs a step under the count from before it.
        step, policy = trainer.global_step - 1, internals_of(self.guard).reporter.policy
        if step >= 0 and step != self._logged_step and policy.active:
            self._logged_step = step
            for logger in trainer.loggers:
                logger.log_metrics(self.guard.metrics(), step)

    def _step(self, step: Callable[..., Any], module: Any, training: bool) -> Callable[..., Any]:
        losses = internals_of(self.guard).losses
        tracker, scores = losses.reporter.tracker, self._scores
        # It holds the logs of the batch that is being run.
        under_way: list[StepLogs] = []

        def run(batch: Any, *args: Any, **kwargs: Any) -> Any:
            # A bad gradient is traced when its step has returned.
            logs = under_way[-1] if under_way else StepLogs(module, training)
            own = partial(step, batch, *args, **kwargs)
            with _untoggled_on_error(module):
                if in_trial():
                    return logs.trial(own, running()[-1].is_rescoring)
                calls = running()[-1:]
                is_stand_in = any(call.dummy for call in calls)
                collected = Collected(_collecting(module, training) if is_stand_in else ())
                with scores.around(calls[0]) if calls and not training else nullcontext():
                    result = logs.run(own, is_stand_in)
                collected.take_back()
                return result

        guarded = self.guard.loss(run)

        def logged_step(*args: Any, **kwargs: Any) -> Any:
            skipped_before = tracker.skipped_steps
            under_way.append(logs := StepLogs(module, training))
            try:
                result = guarded(*args, **kwargs)
            finally:
                under_way.pop()
            if not training:
                scores.settle()
                return logs.finish(result)
            loss = next((each for _, each in find_losses(result)), None)
            # Under manual optimization the step may return no loss, and skip its own updates.
            was_skipped = loss is None and tracker.skipped_steps > skipped_before
            return logs.finish(result, was_skipped or losses.trained_nothing(loss))

        return logged_step

    def _unpatch(self, trainer: Any) -> None:
        self._scores = SharedScores(None)
        for name in _PATCHED:
            vars(trainer.strategy).pop(name, None)
        while self._undo:
            self._undo.pop()()


def _collecting(module: Any, training: bool) -> list[Any]:
    """In training a hook may be about to read a list, so those are left to the loss's guard."""
    return [part for part in module.modules() if not training or is_metric(part)]


def _unwrap_loaders(trainer: Any) -> None:
    """Lightning would start a wrapper once to try it, if it were given that one again."""
    fit = trainer.fit_loop
    for loop in fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop:
        if (combined := loop._combined_loader) is not None:
            feeds = ((feed_of(each), each) for each in combined.flattened)
            combined.flattened = [each if feed is None else feed.loader for feed, each in feeds]


@contextmanager
def _untoggled_on_error(module: Any) -> Iterator[None]:
    """A step that fails after `toggle_optimizer` must not run again with half its model frozen."""
    was_toggled = bool(module._param_requires_grad_state)
    try:
        yield
    except BaseException:
        if not was_toggled:
            for parameter, flag in module._param_requires_grad_state.items():
                parameter.requires_grad = flag
            module._param_requires_grad_state = {}
        raise


def _output_folder(trainer: Any, module: Any) -> object:
    """A logger's own folder has a new number in each run, so no restart would find it."""
    # NeMo's `exp_manager` makes the experiment's folder the root, and its loggers share a parent.
    logger = None if is_nemo(module) else trainer.logger
    return getattr(logger, "save_dir", None) or trainer.default_root_dir
