"""`guard_task(ASRTask)` guards the trainer of an ESPnet task."""

from __future__ import annotations

import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from espnet2.iterators.abs_iter_factory import AbsIterFactory
from espnet2.iterators.multiple_iter_factory import MultipleIterFactory
from torch import nn

from ..failures import is_fatal
from ..guard import Guard, internals_of
from ..monitors.subsampling import shortest_input
from ..watch.loader.exclusion import Excluded
from ..watch.loader.feed import LoaderOptions
from ..watch.loss.results import find_losses
from ..watch.loss.running import in_trial
from .common import guard_from
from .launcher.run import Run


def guard_task(
    task: Any, guard: Guard | None = None, *, exclude: Iterable[str] = (), **arguments: Any
) -> Guard:
    """Guard the training and validation of `task.main()`, and return the guard.

    Give a `Guard`, or `Guard`'s keyword arguments. `exclude` is as in `guard.loader`.
    """
    ids, guard = Excluded.of(exclude), guard_from(guard, arguments)
    task.trainer = _Hooks(guard, ids).trainer_like(getattr(task.trainer, "unguarded", task.trainer))
    return guard


def launch(run: Run, method: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = _by_name(MethodType(method, trainer), args, kwargs)
    guard = run.begin_trainer(type(given["model"]).__name__, given["trainer_options"].output_dir)
    if hasattr(trainer, "unguarded") or not internals_of(guard).reporter.policy.active:
        return method(trainer, **given)
    hooks = _Hooks(guard, Excluded())
    return hooks.run(MethodType(method, hooks.trainer_like(trainer)), **given)


def _by_name(method: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return {**dict(zip(inspect.signature(method).parameters, args)), **kwargs}


class _Hooks:
    """Each method that has the name of one of the trainer's gets that one as `plain`."""

    def __init__(self, guard: Guard, exclude: Excluded) -> None:
        self._guard, self._exclude, self._internals = guard, exclude, internals_of(guard)
        # By the `id` of the model, which is DDP's wrapper on many ranks.
        self._forwards: dict[int, Callable[..., Any]] = {}
        # How many utterances had been lost when the latest training batch was loaded.
        self._lost_before = 0

    def trainer_like(self, trainer: Any) -> Any:
        """ESPnet's trainers are classes that are never instantiated."""

        def hook(name: str) -> Any:
            def method(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
                plain = getattr(super(kind, cls), name)
                if not self._internals.reporter.policy.active:
                    return plain(*args, **kwargs)
                return getattr(self, name)(plain, **_by_name(plain, args, kwargs))

            return classmethod(method)

        hooks = {name: hook(name) for name in ("run", "train_one_epoch", "validate_one_epoch")}
        kind: Any = type(trainer.__name__, (trainer,), {**hooks, "unguarded": trainer})
        return kind

    def run(self, plain: Callable[..., Any], **given: Any) -> None:
        # Each rank reduces sums over its own rows.
        self._internals.batches.never_gathers = True
        model = self._guard.model(given["model"])
        for optimizer in given["optimizers"]:
            self._guard.optimizer(optimizer)
        changes = {
            "train_iter_factory": functools.partial(self._guarded, True),
            "valid_iter_factory": functools.partial(self._guarded, False),
            "plot_attention_iter_factory": functools.partial(self._plottable, model),
        }
        for name, change in changes.items():
            given[name] = given[name] and _with_loaders(change, given[name])
        try:
            plain(**given)
        finally:
            self._forwards.clear()
        self._internals.tell_summary()

    def train_one_epoch(self, plain: Callable[..., Any], **given: Any) -> Any:
        reporter, writer = given["reporter"], given.get("summary_writer")
        self._guard.set_position(epoch=reporter.get_epoch(), step=0)
        with self._guarded_forward(given["model"]):
            result = plain(**given)
        # ESPnet may have skipped the epoch's last step, and no backward pass follows to show it.
        self._guard.summary()
        if writer is not None:
            for name, value in self._guard.metrics().items():
                writer.add_scalar(name, value, reporter.get_total_count())
        return result

    def validate_one_epoch(self, plain: Callable[..., Any], **given: Any) -> Any:
        with self._guarded_forward(given["model"]):
            return plain(**given)

    def _guarded(self, training: bool, loader: Any) -> Any:
        # ESPnet steps after so many batches, so a lost batch must keep its turn.
        before = self._before_training_batch if training else None
        return self._internals.loader(
            loader, LoaderOptions(training, self._exclude, True, None, before)
        )

    def _before_training_batch(self, number: int) -> None:
        self._guard.set_position(step=number + 1)
        self._lost_before = self._internals.reporter.tracker.lost

    def _plottable(self, model: nn.Module, loader: Any) -> Iterator[Any]:
        """These utterances are the first of the validation set, so their faults are on record."""
        batches, intervenes = iter(loader), self._internals.reporter.policy.intervenes
        least = shortest_input(model) if intervenes("too-short") else 0
        while True:
            try:
                ids, batch = next(batches)
            except StopIteration:
                return
            except Exception as error:
                if is_fatal(error) or not intervenes("load-error"):
                    raise
                continue
            if not least or batch["speech_lengths"].max() >= least:
                yield ids, batch

    @contextmanager
    def _guarded_forward(self, model: nn.Module) -> Iterator[None]:
        """It is there only while an epoch runs, so ESPnet saves and plots the model as it is."""
        if id(model) not in self._forwards:
            self._forwards[id(model)] = self._forward_of(model)
        vars(model)["forward"] = self._forwards[id(model)]
        try:
            yield
        finally:
            del vars(model)["forward"]

    def _forward_of(self, model: nn.Module) -> Callable[..., Any]:
        def loss(model: nn.Module, batch: Any, others: dict[str, Any]) -> Any:
            ids, tensors = batch
            named = {} if ids is None else {"utt_id": ids}
            result = type(model).forward(model, **tensors, **named, **others)
            if in_trial():
                _forget_cached_outputs(model)
            return result

        # A GAN's two turns are two functions, so that their batch counts once.
        turns = defaultdict[Any, Any](lambda: self._guard.loss(loss, batch="batch"))

        @functools.wraps(model.forward)
        def forward(*args: Any, **given: Any) -> Any:
            # TensorBoard traces the model with positional arguments.
            if args:
                return type(model).forward(model, *args, **given)
            ids = given.pop("utt_id", None)
            others = {k: given.pop(k) for k, v in list(given.items()) if isinstance(v, bool)}
            result = turns[others.get("forward_generator")](model, (ids, given), others)
            if model.training and self._internals.reporter.tracker.lost > self._lost_before:
                _forget_cached_outputs(model)
            first = next((each for _, each in find_losses(result)), None)
            return _weighed(result, self._internals.losses.trained_nothing(first))

        return forward


def _forget_cached_outputs(model: nn.Module) -> None:
    """A GAN keeps its generator's outputs for its other turn, which may have other rows now."""
    for module in model.modules():
        if getattr(module, "cache_generator_outputs", False):
            vars(module)["_cache"] = None


def _weighed(result: Any, skipped: Any) -> Any:
    """ESPnet averages its statistics, and the ranks' losses, by the weight that the model gives."""
    if skipped is False:
        return result
    is_kept = not skipped if isinstance(skipped, bool) else ~skipped
    if isinstance(result, dict):
        return {**result, "weight": result["weight"] * is_kept}
    loss, statistics, weight = result
    return loss, statistics, weight * is_kept


def _with_loaders(change: Callable[[Any], Any], factory: Any) -> Any:
    if not isinstance(factory, MultipleIterFactory):
        return _Factory(factory, change)
    # It chains the loaders of several factories in a generator, which no error would survive.
    chained = copy.copy(factory)
    chained.build_funcs = [
        lambda build=build: _with_loaders(change, build()) for build in factory.build_funcs
    ]
    return chained


class _Factory(AbsIterFactory):  # type: ignore[misc]
    def __init__(self, factory: Any, change: Callable[[Any], Any]) -> None:
        self._factory, self._change = factory, change

    def build_iter(self, epoch: int, shuffle: bool | None = None) -> Any:
        return self._change(self._factory.build_iter(epoch, shuffle))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_factory"), name)
