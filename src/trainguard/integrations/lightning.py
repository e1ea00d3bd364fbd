"""`Trainer(callbacks=[GuardCallback()])` guards a PyTorch Lightning run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..batch.feed import LoaderOptions
from ..guard import Guard, Internals
from . import guard_from

_PATCHED = ("training_step", "validation_step", "process_dataloader")


class GuardCallback(Callback):
    """Guards the module, its loaders, steps and optimizers during `fit`.

    Give it a `Guard`, or `Guard`'s keyword arguments. The guard is in `.guard`.
    """

    def __init__(self, guard: Guard | None = None, **arguments: Any) -> None:
        self.guard = guard_from(guard, arguments)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # The strategy is patched, so that the user's module can still be copied and pickled.
        strategy = trainer.strategy
        self._unpatch(trainer)
        if stage != "fit":
            return
        process = strategy.process_dataloader

        def process_dataloader(loader: object) -> object:
            training = not (trainer.evaluating or trainer.sanity_checking)
            # Lightning validates after batch `len(loader)`, and would never get there.
            options = LoaderOptions(training, keeps_count=True)
            return Internals(self.guard).loader(process(loader), options)

        vars(strategy).update(
            process_dataloader=process_dataloader,
            training_step=self._guarded(strategy.training_step),
            validation_step=self._guarded(strategy.validation_step),
        )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.guard.model(pl_module)
        for optimizer in trainer.optimizers:
            self.guard.optimizer(optimizer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._unpatch(trainer)
        # This reports the results that are still on their way from the device.
        self.guard.summary()

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.guard.load_state_dict(state_dict)

    def _guarded(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def run(batch: Any, *args: Any, **kwargs: Any) -> Any:
            return step(batch, *args, **kwargs)

        return self.guard.loss(run)

    def _unpatch(self, trainer: Trainer) -> None:
        for name in _PATCHED:
            vars(trainer.strategy).pop(name, None)
