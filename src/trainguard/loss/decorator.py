"""`@guard.loss`: sets up each call of the user's function, and deals with how it ends."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import compat, tree
from ..batch.guard import NOTHING
from ..failures import is_fatal
from ..incidents.record import GuardError, UsageError
from ..model.state import ModelState
from ..randomness import RandomState
from . import patches, retry
from .admission import Admission
from .call import Call, running
from .exceptions import annotate, explain
from .guard import LossGuard
from .invocation import Conditions, Invocation, Signature
from .results import find_losses
from .run import Run


def decorate(function: Callable[..., Any], batch: str | None, checkpoint: LossGuard) -> Any:
    if not callable(function):
        raise UsageError('guard.loss takes a function. To name its batch: guard.loss(batch="...").')
    guarded = _GuardedLoss(function, Signature(function, batch), checkpoint)
    # If the user compiles the wrapper, only their own function is compiled.
    begin, leave = compat.eager(guarded.begin), compat.eager(guarded.leave)
    recover, finish = compat.eager(guarded.recover), compat.eager(guarded.finish)

    @functools.wraps(function, updated=("__dict__",) if inspect.isfunction(function) else ())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        run = begin(args, kwargs)
        if run is None:
            return function(*args, **kwargs)
        try:
            try:
                result = function(*run.invocation.args, **run.invocation.kwargs)
            finally:
                leave()
        except Exception as error:
            recovered = recover(run, error)
            if recovered is None:
                raise
            run, result = recovered
        return finish(run, result)

    return wrapper


class _GuardedLoss:
    def __init__(
        self, function: Callable[..., Any], signature: Signature, checkpoint: LossGuard
    ) -> None:
        self._function, self._signature = function, signature
        self._checkpoint = checkpoint
        self._batches, self._models = checkpoint.batches, checkpoint.models
        self._reporter = checkpoint.reporter
        self._admission = Admission(checkpoint.batches)
        # Whether the function changes its batch in place. `None` until the first call shows.
        self._mutates: bool | None = None
        self._trains_in_eval_mode = False

    def begin(self, args: Any, kwargs: Any) -> Run | None:
        """`None` if this call needs no guarding: the guard is off, or it is inside another."""
        reporter, batches, settings = self._reporter, self._batches, self._reporter.settings
        if not reporter.active or any(call.batches is batches for call in running.calls):
            return None
        if self._checkpoint.passes.under_way():
            # Checkpointing runs it again. The first run's verdict stands.
            return None
        self._checkpoint.passes.unwind()
        self._checkpoint.verdicts.deliver()
        invocation = Invocation(self._function, self._signature, args, kwargs)
        given = invocation.batch
        batch, ticket = self._admission.admit(given, self._expects_training(invocation))
        void = batch is NOTHING and given is not NOTHING
        asked, spare = invocation, batches.spare_for(self._function)
        if void:
            batch = given if spare is NOTHING else tree.clone(spare)
        if batch is not given:
            invocation = invocation.with_batch(batch)
        reporter.begin(ticket)
        self._models.enter_loss()
        call = Call(batches, ticket)
        history, statistics = self._admission.history, self._models.statistics.snapshot()
        run = Run(call, invocation, invocation, history, statistics, void=void or ticket.void)
        run.displaced = asked if void and spare is not NOTHING else None

        retries = retry.wanted(settings)
        looks_back = settings.run_dir is not None or (settings.locate and bool(self._models))
        if retries or (settings.sync and looks_back):
            run.conditions = Conditions(RandomState.capture(quick=not retries))
        if retries:
            run.model_state = ModelState([*self._models, *invocation.modules()])
        if batch is not NOTHING:
            with reporter.log.survives("keep a copy of a batch"):
                copied = retries or (run.conditions is not None and self._mutates is not False)
                kept = tree.clone(batch) if copied else tree.copy(batch)
                run.pristine = invocation.with_batch(kept)
            run.tensors = tree.tensors(batch)
            run.write_count = _write_count(run)
        reporter.dump_current = run.dump
        patches.acquire()
        running.calls.append(call)
        return run

    def leave(self) -> None:
        running.calls.pop()
        patches.release()
        self._models.leave_loss()
        self._reporter.dump_current = None

    def recover(self, run: Run, error: Exception) -> tuple[Run, Any] | None:
        reporter, settings, ticket = self._reporter, self._reporter.settings, run.ticket
        fatal = is_fatal(error)
        # The user may catch the error and train on.
        mends = settings.intervenes("non-finite-buffer") and not fatal
        if mends and run.statistics.again().non_finite_modules():
            run.statistics.restore()
        if isinstance(error, GuardError):
            return None
        try:
            finding, where = explain(error, ticket, self._models)
        except Exception as trouble:
            reporter.log.trouble("explain an exception", trouble)
            return None
        if retry.wanted(settings) and not fatal:
            recovered = retry.retry(run, copy.copy(finding), ticket.account.training)
            if recovered is not None:
                return recovered
        for incident in reporter.record(ticket, settings.rule([finding]), run.dump):
            dump = incident.details.get("dump")
            annotate(error, ticket, where, dump and f"{settings.run_dir}/{dump}")
        return None

    def finish(self, run: Run, result: Any) -> Any:
        reporter, ticket = self._reporter, run.ticket
        found = find_losses(result)
        if not found and result is not None:
            reporter.log.once(
                "no loss",
                f"trainguard finds no loss in the {type(result).__name__} that the function "
                'returns. Return a tensor, a tuple that holds it, or a mapping with a "loss".',
            )
        trains = any(loss.requires_grad for _, loss in found)
        training = trains and self._expects_training(run.invocation, trains=True)
        if found and (training or not ticket.from_loader):
            reporter.set_training(ticket.account, training)
        if run.pristine.batch is not NOTHING:
            self._mutates = self._mutates or _write_count(run) != run.write_count
        run.tensors = ()
        if run.displaced is not None and not training:
            # It looked like training and was not. Evaluation never repeats a batch.
            return self._function(*run.displaced.args, **run.displaced.kwargs)
        run.void &= training

        def on_backward() -> None:
            ticket.trained_by.add(id(self._admission))
            if not training:
                self._trains_in_eval_mode = True
                reporter.set_training(ticket.account, True)

        result = self._checkpoint.settle(run, result, found, training, on_backward)
        # With many ranks the loader has just put its own copy there.
        own_copy = ticket.from_loader and compat.world_size() > 1
        if training and not (run.void or ticket.had_bad_loss):
            self._batches.spare_owner = id(self._function)
            if not own_copy:
                self._batches.spare = run.pristine.batch
        return result

    def _expects_training(self, invocation: Invocation, trains: bool = False) -> bool:
        """A guess before the call. After it, `trains` says that the loss needs a gradient."""
        declared = invocation.argument("is_training")
        if isinstance(declared, bool):
            return declared
        if not (trains or torch.is_grad_enabled()):
            return False
        # A validation loop may forget `no_grad`, but hardly `eval`.
        models = self._models.alive() or invocation.modules()
        return self._trains_in_eval_mode or not models or any(model.training for model in models)


def _write_count(run: Run) -> int:
    return sum(map(compat.write_count, run.tensors))
