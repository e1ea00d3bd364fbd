"""`guard_trainer(trainer)` guards a Hugging Face `Trainer`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from ..compat.devices import world_size
from ..failures import is_fatal
from ..guard import Guard, internals_of
from ..incidents.locating import UNSHARED_NAME
from ..reach import names_in
from ..watch.loader.accelerate import is_guarded
from ..watch.loader.exclusion import Excluded
from ..watch.loader.feed import LoaderOptions
from .common import MeanLoss, guard_from, is_wrapped, wrap_methods
from .huggingface_divisor import Divisor, inputs_among
from .huggingface_evaluation import Evaluation
from .launcher.run import Run
from .model_limits import ModelLimits, is_of_library

# If so many items in a row fail to load, the storage is down, and the error is raised.
_MOST_GAPS = 100


def guard_trainer(
    trainer: Trainer, guard: Guard | None = None, *, exclude: Iterable[str] = (), **arguments: Any
) -> Guard:
    """Guard its training and evaluation, and return the guard.

    Give a `Guard`, or `Guard`'s keyword arguments. `exclude` is as in `guard.loader`. This is a
    function because a `TrainerCallback` can reach neither the loaders nor the loss.
    """
    ids, guard = Excluded.of(exclude), guard_from(guard, arguments)
    # The trainer pairs each prediction with an item of the dataset.
    internals_of(guard).batches.pairs_rows = True
    divisor = Divisor(trainer, guard)
    hooks = _Hooks(trainer, guard, ids, divisor)
    divisor.install()
    if _computes_its_own_loss(trainer.training_step):
        vars(trainer)["training_step"] = guard.loss(trainer.training_step)
    wrap_methods(
        trainer,
        hooks,
        "get_train_dataloader",
        "get_eval_dataloader",
        "get_test_dataloader",
        "training_step",
        "prediction_step",
        "log",
    )
    wrap_methods(trainer, hooks.evaluation, "evaluation_loop")
    for name in ("_get_train_sampler", "_get_eval_sampler"):
        if hasattr(trainer, name):
            vars(trainer)[name] = functools.partial(hooks.get_sampler, getattr(trainer, name))
    trainer.add_callback(hooks)
    trainer.add_callback(TrainguardCounters(guard))
    return guard


def _computes_its_own_loss(step: Any) -> bool:
    """A subclass's `training_step` may call the model, and neither `compute_loss` nor its base."""
    code = getattr(inspect.unwrap(step), "__code__", None)
    return code is not None and {"compute_loss", "training_step"}.isdisjoint(names_in(code))


def _has_stock_loss(trainer: Trainer) -> bool:
    """Whether none of the user's code sees the labels."""
    steps = ("compute_loss", "training_step", "prediction_step", "_prepare_inputs")
    is_stock = all(is_of_library(getattr(trainer, name)) for name in steps)
    return is_stock and getattr(trainer, "compute_loss_func", None) is None


def launch(run: Run, method: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    # `push_to_hub` uploads the output folder but for such names, and dumps hold audio and text.
    guard = run.begin_trainer(type(trainer).__name__, trainer.args.output_dir, UNSHARED_NAME)
    if not is_wrapped(trainer):
        guard_trainer(trainer, guard)
    return method(trainer, *args, **kwargs)


class TrainguardCounters(TrainerCallback, ExportableState):
    """Puts the counters into `trainer_state.json`, under the name of this class."""

    def __init__(self, guard: Guard | None = None) -> None:
        # On resuming, the trainer may make this callback anew, with no arguments.
        self.guard = guard

    def state(self) -> dict[str, Any]:
        saved = self.guard and internals_of(self.guard).state_of_trained()
        return {"args": {}, "attributes": {}, "guard": saved}


class _Hooks(TrainerCallback):
    """Each method that has the name of one of the trainer's gets that one as `plain`."""

    def __init__(self, trainer: Trainer, guard: Guard, exclude: Excluded, divisor: Divisor) -> None:
        self._trainer, self._guard, self._exclude = trainer, guard, exclude
        self._internals = internals_of(guard)
        self._mean_loss, self._limits = MeanLoss(), ModelLimits.of(self._internals)
        self._step_before_pass = 0
        self._has_stock_loss = _has_stock_loss(trainer)
        self.evaluation = Evaluation(trainer, self._internals.losses, divisor)

    def get_train_dataloader(self, plain: Callable[[], Any]) -> Any:
        return self._guarded(
            plain(), self._trainer.train_dataset, True, self._before_training_batch
        )

    def get_eval_dataloader(self, plain: Callable[..., Any], eval_dataset: Any = None) -> Any:
        loader, own = plain(eval_dataset), self._trainer.eval_dataset
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = own[eval_dataset] if isinstance(own, dict) and eval_dataset else own
        return self._guarded(loader, eval_dataset, False, self._before_evaluation_batch)

    def get_test_dataloader(self, plain: Callable[..., Any], test_dataset: Any) -> Any:
        return self._guarded(
            plain(test_dataset), test_dataset, False, self._before_evaluation_batch
        )

    def get_sampler(self, plain: Callable[..., Any], *dataset: Any) -> Any:
        """To group by length, the trainer loads every item before any loader can survive one."""
        try:
            return plain(*dataset)
        except Exception as error:
            if (
                not dataset
                or is_fatal(error)
                or not self._internals.reporter.policy.intervenes("load-error")
            ):
                raise
        return plain(_WithoutGaps(dataset[0]))

    def prediction_step(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._limits.trim_labels(inputs_among(args, kwargs))
        return self.evaluation.prediction_step(plain, *args, **kwargs)

    def training_step(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._limits.trim_labels(inputs_among(args, kwargs))
        self._guard.set_position(step=self._trainer.state.global_step + 1)
        loss = plain(*args, **kwargs)
        return self._mean_loss.corrected(loss, self._internals.losses.trained_nothing(loss))

    def log(
        self, plain: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> Any:
        if not self._internals.reporter.policy.active or logs.keys().isdisjoint(
            ("loss", "train_loss")
        ):
            return plain(logs, *args, **kwargs)
        if "loss" in logs and world_size() == 1 and self._mean_loss.is_empty:
            del logs["loss"]
        self._mean_loss.restart()
        logs.update(self._guard.metrics())
        return plain(logs, *args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The optimizer, and with `model_init` the model, exist only now.
        self._guard.model(kwargs["model"])
        self._guard.optimizer(kwargs["optimizer"])
        self._mean_loss.restart()
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, TrainguardCounters):
                callback.guard = self._guard
        # A checkpoint of an unguarded run has no such entry, and the next save needs one.
        saved = state.stateful_callbacks.setdefault(TrainguardCounters.__name__, {})
        if isinstance(saved, dict) and saved.get("guard"):
            self._guard.load_state_dict(saved["guard"])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._internals.tell_summary()

    def _guarded(
        self, loader: Any, dataset: Any, training: bool, before: Callable[[int], None]
    ) -> Any:
        smooths = self._trainer.label_smoother is not None
        self._limits.follow(self._trainer.model, self._has_stock_loss, smooths)
        if is_guarded(loader) and not training:
            # With persistent workers the trainer keeps its loaders.
            return loader
        # The trainer has removed the columns that the model does not take, the ids among them.
        inner = getattr(loader, "dataset", None)
        is_same = type(inner) is type(dataset) and getattr(inner, "num_rows", 0) == getattr(
            dataset, "num_rows", 1
        )
        named, gaps = dataset if is_same else None, None if training else self.evaluation.gaps_taker
        options = LoaderOptions(training, self._exclude, True, named, before, gaps)
        return self._internals.loader(loader, options)

    def _before_training_batch(self, number: int) -> None:
        """The trainer loads all the batches of a step, and one more, before it runs the first."""
        trainer = self._trainer
        self._step_before_pass = self._step_before_pass if number else trainer.state.global_step
        steps = number // trainer.args.gradient_accumulation_steps
        self._guard.set_position(step=self._step_before_pass + steps + 1)

    def _before_evaluation_batch(self, number: int) -> None:
        self._guard.set_position(step=self._trainer.state.global_step)


class _WithoutGaps:
    """An item that fails to load has the length of the next. The loader reports it later."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        *tried, last = ((range(len(self))[index] + step) % len(self) for step in range(_MOST_GAPS))
        for each in tried:
            with suppress(Exception):
                return self._dataset[each]
        return self._dataset[last]
