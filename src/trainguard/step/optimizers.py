"""Puts the step checkpoint in front of optimizers: those named, and those found stepping."""

from __future__ import annotations

import functools
import threading
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import compat
from ..incidents.record import UsageError
from .gradients import Gradients
from .guard import StepGuard

_ABSENT = object()


class _SkipStep(BaseException):
    """Leaves an optimizer's `step` from inside its closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class _Stepping(threading.local):
    # A wrapper's step has been approved, so that of the optimizer inside it need not be.
    now = False


class Optimizers:
    def __init__(self, checkpoint: StepGuard) -> None:
        self._checkpoint = checkpoint
        self._reporter = checkpoint.reporter
        self._stepping = _Stepping()
        # Wrapped optimizers, by id: not all can be hashed.
        self._wrapped: dict[int, weakref.ref[Any]] = {}
        self._gradients: dict[int, Gradients] = {}
        self._foreign: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stop_watching: Callable[[], Any] | None = None

    def add(self, optimizer: Any) -> None:
        inner = _torch_optimizer(optimizer)
        if not callable(getattr(optimizer, "step", None)) or not hasattr(inner, "param_groups"):
            raise UsageError(
                f"guard.optimizer cannot find the parameters of a {type(optimizer).__name__}. "
                "Give it an object with step() and param_groups, or one that keeps such an "
                "object in .optimizer."
            )
        if id(optimizer) in self._wrapped:
            return
        if inner is not optimizer and _exposes_attributes(optimizer):
            optimizer = inner
        self._wrap(optimizer, "step", self._step)
        if hasattr(optimizer, "zero_grad"):
            self._wrap(optimizer, "zero_grad", self._zero_grad)
        key, wrapped, gradients = id(optimizer), self._wrapped, self._gradients
        gradients[key] = Gradients()
        wrapped[key] = weakref.ref(
            optimizer, lambda _: (wrapped.pop(key, 0), gradients.pop(key, 0))
        )

    def watch(self) -> None:
        """Adopt any optimizer that steps a guarded model."""
        self._foreign.clear()
        if self._stop_watching is not None:
            return
        reference = weakref.ref(self)

        @compat.eager
        def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
            optimizers = reference()
            return None if optimizers is None else optimizers._adopt(optimizer, args, kwargs)

        handle = compat.before_every_step(before_step)
        if handle is not None:
            self._stop_watching = weakref.finalize(self, handle.remove)

    def note_forward(self) -> None:
        self.warn_if_blind()
        self._checkpoint.note_forward()

    def warn_if_blind(self) -> None:
        if not compat.TORCH_2 and not self._wrapped and self._checkpoint.models:
            self._reporter.log.once(
                "optimizer",
                "On torch 1.13 trainguard cannot find your optimizer, so steps are not guarded. "
                "Add: optimizer = guard.optimizer(optimizer)",
            )

    def close(self) -> None:
        if self._stop_watching is not None:
            self._stop_watching()
            self._stop_watching = None
        for reference in list(self._wrapped.values()):
            attributes = getattr(reference(), "__dict__", {})
            for name in ("step", "zero_grad"):
                # If a scheduler has wrapped it since, it stays, and passes every call on.
                owner, displaced = getattr(attributes.get(name), "_displaces", (None, None))
                if owner is self and isinstance(attributes[name], types.MethodType):
                    del attributes[name]
                    attributes.update({} if displaced is _ABSENT else {name: displaced})
        self._wrapped.clear()

    def _wrap(self, optimizer: Any, name: str, guarded: Callable[..., Any]) -> None:
        displaced = vars(optimizer).get(name, _ABSENT)
        original = getattr(optimizer, name)
        identity = id(optimizer)

        @functools.wraps(getattr(original, "__func__", original))
        def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if id(owner) != identity:
                # A deep copy carries this method along, and is not guarded.
                return getattr(type(owner), name)(owner, *args, **kwargs)
            return guarded(owner, original, args, kwargs)

        method._displaces = (self, displaced)  # type: ignore[attr-defined]
        # Bound, because LR schedulers take it apart.
        setattr(optimizer, name, types.MethodType(method, optimizer))

    def _zero_grad(
        self, optimizer: Any, zero_grad: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        self._checkpoint.window.closed = True
        return zero_grad(*args, **kwargs)

    def _step(self, optimizer: Any, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._reporter.active or self._stepping.now:
            return step(*args, **kwargs)
        inner = _torch_optimizer(optimizer)
        scalers = vars(inner).get("found_inf", _ABSENT)

        def approve(loss: Any = None) -> None:
            # Old GradScalers hand themselves to a fused optimizer, and judge overflow in there.
            if "grad_scaler" not in kwargs and not self._approve(
                inner, self._gradients[id(optimizer)]
            ):
                raise _SkipStep(loss)

        self._stepping.now = True
        try:
            checked = _with_checked_closure(args, kwargs, approve)
            if checked is None:
                approve()
            args, kwargs = checked or (args, kwargs)
            return step(*args, **kwargs)
        except _SkipStep as skip:
            compat.note_skipped_step(optimizer)
            return skip.loss
        finally:
            self._stepping.now = False
            vars(inner).pop("found_inf", None)
            vars(inner).update({} if scalers is _ABSENT else {"found_inf": scalers})

    @compat.eager
    def _approve(self, optimizer: Any, gradients: Gradients) -> bool:
        return self._checkpoint.approve(optimizer, gradients)

    def _adopt(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """This step is already under way, so it can only be disarmed."""
        if self._stepping.now or not self._reporter.active or optimizer in self._foreign:
            return None
        if id(optimizer) not in self._wrapped:
            guarded = {id(parameter) for parameter in self._checkpoint.models.parameters()}
            own = (p for group in optimizer.param_groups for p in group["params"])
            if not any(id(parameter) in guarded for parameter in own):
                self._foreign.add(optimizer)
                return None
            self.add(optimizer)

        def disarm(loss: Any = None) -> None:
            if not self._checkpoint.approve(
                optimizer, self._gradients[id(optimizer)], under_way=True
            ):
                for group in optimizer.param_groups:
                    for parameter in group["params"]:
                        parameter.grad = None

        checked = _with_checked_closure(args[1:], kwargs, disarm)
        if checked is None:
            disarm()
            return None
        return (args[0], *checked[0]), checked[1]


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
    while not isinstance(optimizer, torch.optim.Optimizer):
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
