"""Stands in front of `torch.autograd.backward`, which `Tensor.backward` and all trainers call.

It notices a backward pass that a loss function runs by itself, and explains the errors of any
that reaches a guarded loss. It stays in place from the first loss until the guard is closed.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..failures import add_note, drop_traceback, is_device_error
from ..incidents.device_errors import note_device_error
from ..incidents.record import GuardError
from ..incidents.reporter import Reporter
from ..patching import Patch, SharedPatches
from ..progress import BACKWARD
from ..step.guard import StepGuard
from ..tracker import CallBatch
from .backward_retry import BackwardRetry, LastCall
from .call import running
from .errors import Errors, Explained
from .recovery import CannotRetry

_WHERE = "in the backward pass"


class BackwardGuard:
    def __init__(self, reporter: Reporter, steps: StepGuard, errors: Errors) -> None:
        self._reporter, self._steps, self._errors = reporter, steps, errors
        # The batches of the losses that the pass under way has reached.
        self._reached: list[CallBatch] = []
        self._last: LastCall | None = None

    @property
    def is_active(self) -> bool:
        return self._reporter.policy.active

    def watch(self) -> None:
        global _latest
        if _latest() is not self:
            _latest = weakref.ref(self)
            _stand_in.acquire(id(self))

    def keep(self, last: LastCall | None) -> None:
        self._last = last

    def note_reached(self, batches: Sequence[CallBatch]) -> None:
        self._reached += batches

    def close(self) -> None:
        self._last = None
        _stand_in.release(id(self))

    def run(self, original: Callable[..., None], roots: Any, *args: Any, **kwargs: Any) -> None:
        outer, self._reached = self._reporter.enter_phase(BACKWARD), []
        last, self._last = self._last, None
        retry = None
        if last is not None:
            with self._reporter.log.survives("prepare to finish a backward pass"):
                tensors = [roots] if isinstance(roots, Tensor) else list(roots)
                given = args[0] if args else kwargs.get("grad_tensors")
                given = given if isinstance(given, (list, tuple)) else [given] * len(tensors)
                retry = BackwardRetry(last, tensors, given, original)
        failed: list[Exception] = []
        try:
            try:
                return original(roots, *args, **kwargs)
            except Exception as error:
                # The arguments after the gradients keep the graph, or choose among its leaves.
                options = (*args[1:], *map(kwargs.get, _OPTIONS))
                is_plain = all(each is None or each is False for each in options)
                explained = self._explain(error, retry, is_plain)
                if explained is None or retry is None:
                    raise
                failed.append(error)
                first_traceback = drop_traceback(error)
            self._steps.passes.end()
            try:
                retry.finish(explained.finding, self._errors.sizes.advice())
            except CannotRetry as refusal:
                add_note(failed[0], f"It was first raised here:\n{first_traceback}")
                self._errors.report(failed[0], explained, self._reached, None, why_not=str(refusal))
            else:
                return self._steps.mark_gradients()
            raise failed.pop()
        finally:
            if retry is not None:
                retry.close()
            self._reached = []
            self._reporter.progress.leave(outer)

    def _explain(
        self, error: Exception, retry: BackwardRetry | None, is_plain: bool
    ) -> Explained | None:
        """`None` if the error is to be raised. If it is of a guarded loss, it is on record."""
        if is_device_error(error):
            note_device_error(self._reporter, error, _WHERE, self._reached)
            return None
        if not self._reached or isinstance(error, GuardError):
            return None
        with self._reporter.log.survives("explain an exception"):
            explained, why_not = self._errors.explain(error, self._reached, _WHERE), None
            if explained.out_of_memory and self._reporter.policy.retries_out_of_memory:
                try:
                    if retry is None:
                        raise CannotRetry("this is not the first backward pass after its loss call")
                    if not is_plain:
                        raise CannotRetry("backward was given retain_graph, create_graph or inputs")
                    retry.require_safe()
                    return explained
                except CannotRetry as refusal:
                    why_not = str(refusal)
            self._errors.report(error, explained, self._reached, None, why_not=why_not)
        return None


_OPTIONS = ("retain_graph", "create_graph", "inputs")
# Of several guards, the one that computed the last loss is taken to own the next backward pass.
_latest: Callable[[], BackwardGuard | None] = lambda: None  # noqa: E731


def _backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
    calls, guard = running(), _latest()
    for call in calls:
        call.note_backward()
    # The errors of a pass within a loss call, or within another pass, are explained by that one.
    if calls or guard is None or not guard.is_active or compat.in_backward():
        return original(tensors, *args, **kwargs)
    return guard.run(original, tensors, *args, **kwargs)


_stand_in = SharedPatches(functools.cache(lambda: [Patch(torch.autograd, "backward", _backward)]))
