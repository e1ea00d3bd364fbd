"""Puts the step guard in front of optimizers: those named, and those found stepping."""

from __future__ import annotations

import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...callers import calling_object
from ...compat.compiling import eager
from ...compat.optimizers import before_every_step, note_skipped_step, obeys_found_inf
from ...compat.versions import TORCH_2
from ...incidents.record import UsageError
from ...incidents.reporter import Reporter
from ...progress import STEP
from ..loss import running
from ..model.models import ModelGuard
from . import scaler
from .deepspeed import DeepSpeedSteps, deepspeeds_within
from .gradients import Gradients
from .steps import StepGuard

_ABSENT = object()
_ACCELERATES = "AcceleratedOptimizer"


class _SkipStep(BaseException):
    """Leaves an optimizer's `step` from inside its closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class _Stepping(threading.local):
    # A wrapper's step has been checked, so the step of the optimizer inside it is let through.
    now = False


class Optimizers:
    def __init__(self, steps: StepGuard, models: ModelGuard, reporter: Reporter) -> None:
        self._steps, self._models, self._approve = steps, models, eager(steps.approve)
        self._reporter, self._policy, self._log = reporter, reporter.policy, reporter.log
        self.stepping = _Stepping()
        # The wrapped optimizers are kept by `id`, since not all can be hashed.
        self._wrapped: dict[int, weakref.ref[Any]] = {}
        self._gradients: dict[int, Gradients] = {}
        self._foreign: weakref.WeakSet[Any] = weakref.WeakSet()
        self._deepspeed = DeepSpeedSteps(steps, models, reporter, self.add)

    def __bool__(self) -> bool:
        """Whether any optimizer is guarded."""
        return bool(self._wrapped)

    def keep_alive(self, watcher: object) -> None:
        """Users may drop their `Guard`, and what watches the steps must outlast it."""
        self._watcher = watcher

    def parameters(self) -> Iterator[Tensor]:
        for reference in list(self._wrapped.values()):
            for group in getattr(_torch_optimizer(reference()), "param_groups", ()):
                yield from group["params"]

    def highest_rate(self) -> float | None:
        """A rate that is a tensor on a device is left out, since reading it would wait."""
        every = [_torch_optimizer(reference()) for reference in list(self._wrapped.values())]
        every = [each for each in every if id(each) in self._steps.in_use] or every
        rates = (group.get("lr") for each in every for group in getattr(each, "param_groups", ()))
        known = (r for r in rates if isinstance(r, (int, float)) or getattr(r, "is_cpu", False))
        return max(map(float, known), default=None)

    def add(self, optimizer: Any) -> None:
        deepspeeds, inner = deepspeeds_within(optimizer), _torch_optimizer(optimizer)
        if not callable(getattr(optimizer, "step", None)) or not hasattr(inner, "param_groups"):
            raise UsageError(
                f"guard.optimizer cannot find the parameters of a {type(optimizer).__name__}. "
                "Give it an object with step() and param_groups, or one that keeps such an "
                "object in .optimizer."
            )
        # Accelerate's wrapper is called for each micro-batch, and steps only for the last.
        is_accelerates = type(optimizer).__name__ == _ACCELERATES
        if type(optimizer).__name__ == "PostLocalSGDOptimizer":
            # Each rank has gradients of its own, and one that skips must still join the averaging.
            optimizer = optimizer.optim
        elif deepspeeds is not None:
            optimizer = deepspeeds
            self._steps.stop_probing()
        elif inner is not optimizer and (is_accelerates or _exposes_attributes(optimizer)):
            optimizer = inner
        if id(optimizer) in self._wrapped:
            return
        self._wrap(optimizer)
        self._steps.note_new_optimizer()
        key, wrapped, gradients = id(optimizer), self._wrapped, self._gradients
        gradients[key], forget = Gradients(), self._steps.forget_parameters
        wrapped[key] = weakref.ref(
            optimizer, lambda _: (wrapped.pop(key, 0), gradients.pop(key, 0), forget())
        )

    def watch(self) -> None:
        """Adopt any optimizer that steps a guarded model."""
        self._foreign.clear()
        _watch.add(self)
        self._deepspeed.watch()

    def warn_if_blind(self, backward: object) -> None:
        if not TORCH_2 and not self._wrapped and self._models:
            self._log.once(
                "optimizer",
                "On torch 1.13 trainguard cannot find your optimizer, so steps are not guarded. "
                "Add: optimizer = guard.optimizer(optimizer)",
            )

    def close(self) -> None:
        _watch.remove(self)
        self._deepspeed.close()
        for reference in list(self._wrapped.values()):
            attributes = getattr(reference(), "__dict__", {})
            # A `step` that a scheduler has wrapped since then stays, and passes every call on.
            owner, earlier = getattr(attributes.get("step"), "_replaces", (None, None))
            if owner is self and isinstance(attributes["step"], types.MethodType):
                del attributes["step"]
                attributes.update({} if earlier is _ABSENT else {"step": earlier})
        self._wrapped.clear()

    def _wrap(self, optimizer: Any) -> None:
        original, identity = optimizer.step, id(optimizer)
        is_deepspeeds = deepspeeds_within(optimizer) is not None

        @functools.wraps(getattr(original, "__func__", original))
        def step(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if id(owner) != identity:
                # A deep copy carries this method along, and is not guarded.
                return type(owner).step(owner, *args, **kwargs)
            return self._step(owner, original, args, kwargs, is_deepspeeds)

        step._replaces = (self, vars(optimizer).get("step", _ABSENT))  # type: ignore[attr-defined]
        # The new `step` is a bound method, because LR schedulers read its `__func__`.
        optimizer.step = types.MethodType(step, optimizer)

    def _step(
        self, optimizer: Any, step: Callable[..., Any], args: Any, kwargs: Any, is_deepspeeds: bool
    ) -> Any:
        if running.threads:
            running.stop_if_in_trial()
        if not self._policy.active or self.stepping.now:
            return step(*args, **kwargs)
        flags = None
        thread = self._reporter.progress.thread
        outer, thread.activity = thread.activity, (STEP, self._reporter.tracker.last_computed_ids)
        self.stepping.now = True
        try:
            if is_deepspeeds:
                return self._deepspeed.step(optimizer, functools.partial(step, *args, **kwargs))
            inner = optimizer if isinstance(optimizer, Optimizer) else _torch_optimizer(optimizer)
            fused, gradients = obeys_found_inf(inner), self._gradients[id(optimizer)]
            flags = scaler.flags_of(inner) if fused else None
            approve = functools.partial(self._approve, inner, gradients, fused)
            # An old GradScaler passes itself to a fused optimizer, which then checks for overflow.
            if "grad_scaler" not in kwargs:
                check = functools.partial(_skip_unless, approve)
                checked = _with_checked_closure(args, kwargs, check) if args or kwargs else None
                if checked is None and not approve():
                    raise _SkipStep(None)
                if checked and self._steps.are_bad_already(inner, gradients):
                    # Trainers insist that their closure has run. It skips, unless it clears them.
                    (checked[0][0] if args else checked[1]["closure"])()
                args, kwargs = checked or (args, kwargs)
            return step(*args, **kwargs)
        except _SkipStep as skip:
            note_skipped_step(optimizer)
            return skip.loss
        except Exception as error:
            self._steps.note_error(error)
            raise
        finally:
            self.stepping.now, thread.activity = False, outer
            if flags is not None:
                scaler.restore_flags(inner, flags)

    def claim(self, optimizer: Any) -> Any:
        """The torch optimizer within, if this one is guarded or trains what a loss uses."""
        inner = _torch_optimizer(optimizer)
        if not self._policy.active:
            return None
        if id(optimizer) not in self._wrapped and id(inner) not in self._wrapped:
            if not isinstance(inner, Optimizer) or inner in self._foreign:
                return None
            if not self._models.uses_any(Gradients.parameters_of(inner)):
                self._foreign.add(inner)
                return None
            self.add(inner)
        elif id(inner) in self._wrapped and not hasattr(inner.step, "_replaces"):
            # With fp16, Accelerate puts a `step` in place that it saved before the guard came.
            self._wrap(inner)
        return inner

    def adopt(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """This step has begun already, so the only way to skip it is to clear its gradients."""
        if self.claim(optimizer) is None:
            self._steps.other_has_stepped = True
            return None

        # Lookahead and its like run no hook, and move the weights after the optimizer inside.
        outer = calling_object("step")
        if isinstance(outer, Optimizer) and outer.param_groups is optimizer.param_groups:
            self.add(outer)

        def clear_grads(loss: Any = None) -> None:
            # Nobody would remove a `found_inf` after this step, so none is set.
            if not self._steps.approve(optimizer, self._gradients[id(optimizer)], fused=False):
                for group in optimizer.param_groups:
                    for parameter in group["params"]:
                        parameter.grad = None

        checked = _with_checked_closure(args[1:], kwargs, clear_grads)
        if checked is None:
            clear_grads()
            return None
        return (args[0], *checked[0]), checked[1]


class _Watch:
    """One hook on all optimizers, shared by all guards.

    A hook for each guard would have to be removed when that guard is garbage-collected, which can
    happen while torch is iterating over its hooks.
    """

    def __init__(self) -> None:
        self._watchers: tuple[weakref.ref[Optimizers], ...] = ()
        self._handle: Any = None
        self._running = False

    def add(self, optimizers: Optimizers) -> None:
        self._watchers = (*self._others(optimizers), weakref.ref(optimizers))
        if self._handle is None:
            self._handle = before_every_step(eager(self._before_step))

    def remove(self, optimizers: Optimizers) -> None:
        self._watchers = self._others(optimizers)
        if self._handle is not None and not self._watchers and not self._running:
            self._handle.remove()
            self._handle = None

    def _others(self, optimizers: Optimizers) -> tuple[weakref.ref[Optimizers], ...]:
        return tuple(each for each in self._watchers if each() not in (None, optimizers))

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if running.threads:
            running.stop_if_in_trial()
        self._running = True
        try:
            for reference in self._watchers:
                watcher = reference()
                if watcher is not None and not watcher.stepping.now:
                    args, kwargs = watcher.adopt(optimizer, args, kwargs) or (args, kwargs)
            return args, kwargs
        finally:
            self._running = False


_watch = _Watch()


def _skip_unless(approve: Callable[[], bool], loss: Any) -> None:
    if not approve():
        raise _SkipStep(loss)


def _with_checked_closure(
    args: Any, kwargs: Mapping[str, Any], check: Callable[[Any], None]
) -> tuple[Any, Any] | None:
    """With a closure, the gradients exist only once it has run."""
    closure = args[0] if args else kwargs.get("closure")
    if not callable(closure):
        return None

    def checked(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        check(loss)
        return loss

    return ((checked, *args[1:]), kwargs) if args else (args, {**kwargs, "closure": checked})


def _torch_optimizer(optimizer: Any) -> Any:
    """The optimizer inside a wrapper such as Noam."""
    while not isinstance(optimizer, Optimizer) or type(optimizer).__name__ == _ACCELERATES:
        names = ("optimizer", "_optimizer", "optim", "base_optimizer")
        inner = next((getattr(optimizer, name) for name in names if hasattr(optimizer, name)), None)
        if inner is None:
            break
        optimizer = inner
    return optimizer


def _exposes_attributes(wrapper: Any) -> bool:
    """Whether a `step` set on this wrapper would end up in its checkpoints, or cannot be set."""
    if not hasattr(wrapper, "__dict__"):
        return True
    if not hasattr(wrapper, "state_dict"):
        return False
    vars(wrapper)["_trainguard_probe"] = True
    try:
        return "_trainguard_probe" in wrapper.state_dict()
    finally:
        del vars(wrapper)["_trainguard_probe"]
