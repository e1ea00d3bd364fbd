"""`guard_trainer(trainer)` guards a Hugging Face `Trainer`."""

from __future__ import annotations

import functools
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from transformers import Trainer, TrainerCallback

from ..guard import Guard
from . import guard_from


def guard_trainer(trainer: Trainer, guard: Guard | None = None, **arguments: Any) -> Guard:
    """Guard its training, and return the guard. Give a `Guard`, or `Guard`'s keyword arguments.

    A function, because a `TrainerCallback` can reach neither the batch nor the loss.
    """
    guard = guard_from(guard, arguments)
    plain = trainer.compute_loss
    guarded = guard.loss(plain, batch="inputs")

    @functools.wraps(plain)
    def compute_loss(model: Any, *args: Any, **kwargs: Any) -> Any:
        # Evaluation pairs the outputs with the labels it already holds, so no row may be dropped.
        return (guarded if model.training else plain)(model, *args, **kwargs)

    vars(trainer)["compute_loss"] = compute_loss
    trainer.add_callback(_Attach(guard))
    return guard


class _Attach(TrainerCallback):
    """The optimizer, and with `model_init` the model, exist only once training begins."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = kwargs["optimizer"]
        self._guard.model(kwargs["model"])
        inner = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        self._guard.optimizer(inner)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # This reports the results that are still on their way from the device.
        self._guard.summary()
