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

from ...compat.autograd import in_backward
from ...explain.errors.backward_retry import BackwardRetry, LastCall
from ...explain.errors.notes import Errors, Explained
from ...explain.rerun import CannotRetry
from ...failures import add_note, drop_traceback, is_device_error
from ...incidents.device_errors import note_device_error
from ...incidents.record import GuardError
from ...incidents.reporter import Reporter
from ...patching import Patch, SharedPatches
from ...progress import BACKWARD
from ..batch_info import CallBatch
from ..step.steps import StepGuard
from .call import Call
from .running import BackwardInRerun, running, threads

_WHERE = "in the backward pass"


class BackwardGuard:
    def __init__(self, reporter: Reporter, steps: StepGuard, errors: Errors) -> None:
        self._reporter, self._steps, self._errors = reporter, steps, errors
        self.policy = reporter.policy
        self._last: LastCall | None = None

    def watch(self) -> None:
        """A loss call begins, so the last one can no longer be run again."""
        global _latest
        self._last = None
        if _latest() is not self:
            _latest = weakref.ref(self)
            _stand_in.acquire(id(self))

    def keep(self, call: Call, losses: Sequence[Tensor], skipped: bool) -> None:
        """For a call that is to be run again if its backward pass runs out of memory."""
        if any(loss.requires_grad for loss in losses):
            self._last = LastCall(call, losses, skipped)

    def close(self) -> None:
        self._last = None
        _stand_in.release(id(self))

    def run(self, original: Callable[..., None], roots: Any, *args: Any, **kwargs: Any) -> None:
        thread, earlier = self._reporter.progress.thread, self._steps.passes.latest
        last, self._last = self._last, None
        retry = None
        if last is not None:
            with self._reporter.log.survives("prepare to finish a backward pass"):
                tensors = [roots] if isinstance(roots, Tensor) else list(roots)
                given = args[0] if args else kwargs.get("grad_tensors")
                given = given if isinstance(given, (list, tuple)) else [given] * len(tensors)
                retry = BackwardRetry(last, tensors, given, original)
        failed: list[Exception] = []
        in_hand = self._reporter.tracker.last_computed_ids
        outer, thread.activity = thread.activity, (BACKWARD, in_hand)
        self._steps.passes.roots = roots
        try:
            try:
                return original(roots, *args, **kwargs)
            except Exception as error:
                # The arguments after the gradients keep the graph, or choose among its leaves.
                options = (*args[1:], *map(kwargs.get, _OPTIONS))
                is_plain = all(each is None or each is False for each in options)
                latest = self._steps.passes.latest
                passed = latest.reached if latest is not None and latest is not earlier else []
                reached = [batch for each in passed if each.function for batch in each.batches]
                explained = self._explain(error, reached, retry, is_plain)
                if explained is None or retry is None:
                    raise
                failed.append(error)
                first_traceback = drop_traceback(error)
            self._steps.passes.end()
            try:
                retry.finish(explained.finding, self._errors.sizes.advice())
            except CannotRetry as refusal:
                add_note(failed[0], f"It was first raised here:\n{first_traceback}")
                self._errors.report(failed[0], explained, reached, None, why_not=str(refusal))
            else:
                return self._steps.mark_gradients()
            raise failed.pop()
        finally:
            if retry is not None:
                retry.close()
            thread.activity, self._steps.passes.roots = outer, ()

    def _explain(
        self,
        error: Exception,
        reached: list[CallBatch],
        retry: BackwardRetry | None,
        is_plain: bool,
    ) -> Explained | None:
        """`None` if the error is to be raised. If it is of a guarded loss, it is on record."""
        if is_device_error(error):
            note_device_error(self._reporter, error, _WHERE, reached)
            return None
        if not reached or isinstance(error, GuardError):
            return None
        with self._reporter.log.survives("explain an exception"):
            explained, why_not = self._errors.explain(error, reached, _WHERE), None
            if explained.out_of_memory and self.policy.retries_out_of_memory:
                try:
                    if retry is None:
                        raise CannotRetry("this is not the first backward pass after its loss call")
                    if not is_plain:
                        raise CannotRetry("backward was given retain_graph, create_graph or inputs")
                    retry.require_safe()
                    return explained
                except CannotRetry as refusal:
                    why_not = str(refusal)
            self._errors.report(error, explained, reached, None, why_not=why_not)
        return None


_OPTIONS = ("retain_graph", "create_graph", "inputs")
# Of several guards, the one that computed the last loss is taken to own the next backward pass.
_latest: Callable[[], BackwardGuard | None] = lambda: None  # noqa: E731


def _backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
    calls, guard = running() if threads else (), _latest()
    for call in calls:
        if call.is_trial and not (call.may_run_backward or in_backward()):
            raise BackwardInRerun
        call.ran_backward = True
    # The errors of a pass within a loss call, or within another pass, are explained by that one.
    if calls or guard is None or not guard.policy.active or in_backward():
        return original(tensors, *args, **kwargs)
    return guard.run(original, tensors, *args, **kwargs)


_stand_in = SharedPatches(functools.cache(lambda: [Patch(torch.autograd, "backward", _backward)]))
