"""`Trainer(callbacks=[GuardCallback()])` guards a PyTorch Lightning run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback, LightningModule, Trainer

from ..guard import Guard, Internals
from ..watch.loader.exclusion import checked_ids
from ..watch.loader.feed import LoaderOptions
from ..watch.loss.results import find_losses
from .common import guard_from
from .lightning_logs import HeldLogs

_PATCHED = ("training_step", "validation_step", "process_dataloader")


class GuardCallback(Callback):
    """Guards the module, its loaders, steps and optimizers during `fit`.

    Give it a `Guard`, or `Guard`'s keyword arguments. The guard is in `.guard`. `exclude` is as in
    `guard.loader`.
    """

    def __init__(
        self, guard: Guard | None = None, *, exclude: Iterable[str] = (), **arguments: Any
    ) -> None:
        self._exclude = checked_ids(exclude)
        self.guard = guard_from(guard, arguments)
        self._logged_step: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # The strategy is patched, so that the user's module can still be copied and pickled.
        strategy, internals = trainer.strategy, Internals(self.guard)
        self._unpatch(trainer)
        if stage != "fit" or not internals.reporter.policy.active:
            return
        process = strategy.process_dataloader

        def process_dataloader(loader: object) -> object:
            loader, training = process(loader), not (trainer.evaluating or trainer.sanity_checking)
            # Lightning reads a loader with no length ahead, when the batch's step is not known yet.
            before = (lambda _: self._set_position(trainer)) if sized_len(loader) else None
            # Lightning validates after batch `len(loader)`, so a lost batch must keep its turn.
            return internals.loader(
                loader, LoaderOptions(training, self._exclude, True, None, before)
            )

        vars(strategy).update(
            process_dataloader=process_dataloader,
            training_step=self._training_step(strategy.training_step, pl_module),
            validation_step=self._guarded(strategy.validation_step),
        )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.guard.model(pl_module)
        for optimizer in trainer.optimizers:
            self.guard.optimizer(optimizer)

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._set_position(trainer)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and trainer.global_step % every == 0:
            self._log_metrics(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_metrics(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        Internals(self.guard).tell_summary()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._unpatch(trainer)

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.guard.load_state_dict(state_dict)

    def _set_position(self, trainer: Trainer) -> None:
        self.guard.set_position(epoch=trainer.current_epoch, step=trainer.global_step)

    def _log_metrics(self, trainer: Trainer) -> None:
        # Lightning logs a step under the count from before it.
        step = trainer.global_step - 1
        if step >= 0 and step != self._logged_step and Internals(self.guard).reporter.policy.active:
            self._logged_step = step
            for logger in trainer.loggers:
                logger.log_metrics(self.guard.metrics(), step)

    def _training_step(
        self, step: Callable[..., Any], module: LightningModule
    ) -> Callable[..., Any]:
        logs, losses = HeldLogs(module), Internals(self.guard).losses

        def held(*args: Any, **kwargs: Any) -> Any:
            with logs.holding():
                return step(*args, **kwargs)

        guarded = self._guarded(held)

        def training_step(*args: Any, **kwargs: Any) -> Any:
            result = guarded(*args, **kwargs)
            loss = next((each for _, each in find_losses(result)), None)
            logs.release(losses.trained_nothing(loss))
            return result

        return training_step

    def _guarded(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def run(batch: Any, *args: Any, **kwargs: Any) -> Any:
            return step(batch, *args, **kwargs)

        return self.guard.loss(run)

    def _unpatch(self, trainer: Trainer) -> None:
        for name in _PATCHED:
            vars(trainer.strategy).pop(name, None)
