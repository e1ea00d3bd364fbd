"""`@guard.loss`: sets up each call of the user's function, and deals with how it ends."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import compat, tree
from ..batch.guard import Checked
from ..device import any_of, negate
from ..diagnosis import exceptions
from ..failures import is_device_error, is_fatal
from ..incidents.device_errors import note_device_error
from ..incidents.record import GuardError, UsageError
from ..model.batchnorm import largest_values, statistics_are_finite
from ..model.state import ModelState
from ..randomness import RandomState
from ..step.accumulation import MicroBatch, next_order
from ..step.backward import Attachments
from ..tracker import CallBatch, certain_utterances
from . import call as calls
from . import recovery
from .arguments import Arguments, Signature
from .call import CallContext, LossCall
from .guard import LossGuard, Returned
from .inputs import CallInputs, Prepared
from .naming import RowNames
from .results import find_losses
from .samples import InputSamples
from .saved import SavedCall, closes_over_graph, with_batches_copied, without_graph


def decorate(function: Callable[..., Any], batch: str | None, guard: LossGuard) -> Any:
    if not callable(function):
        raise UsageError('guard.loss takes a function. To name its batch: guard.loss(batch="...").')
    guarded = _GuardedLoss(function, Signature(function, batch), guard)
    # If the user compiles the wrapper, only their own function is compiled.
    prepare, finish = compat.eager(guarded.prepare), compat.eager(guarded.finish)
    enter, leave = compat.eager(guarded.enter), compat.eager(guarded.leave)
    recover = compat.eager(guarded.recover)

    @functools.wraps(function, updated=("__dict__",) if inspect.isfunction(function) else ())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        run = prepare(args, kwargs)
        if run is None:
            return function(*args, **kwargs)
        try:
            try:
                enter(run)
                result = function(*run.inputs.arguments.args, **run.inputs.arguments.kwargs)
            finally:
                leave(run)
        except Exception as error:
            recovered = recover(run, error)
            if recovered is None:
                raise
            result = recovered.result
        return finish(run, result)

    return wrapper


@dataclass
class _Run:
    """One call, from its arguments to its result. Only `_GuardedLoss` assigns to it."""

    inputs: Prepared
    saved: SavedCall
    call: LossCall
    micro_batch: MicroBatch
    dummy: bool
    # The tensors of its batches, and how often they had been written to before the call.
    tensors: Sequence[Tensor]
    writes: int
    attached: Attachments
    # It is kept only if the call may be retried.
    model_state: ModelState | None
    stepped: bool = False
    model_inputs: Sequence[Tensor] = ()


class _GuardedLoss:
    def __init__(
        self, function: Callable[..., Any], signature: Signature, guard: LossGuard
    ) -> None:
        self._function, self._guard = function, guard
        self._reporter, self._policy = guard.reporter, guard.reporter.policy
        self._models, self._steps = guard.models, guard.steps
        self._inputs = CallInputs(function, signature, guard)
        self._names = RowNames()
        # Whether the function changes its batch in place. It is `None` until the first call shows.
        self._mutates: bool | None = None

    def prepare(self, args: Any, kwargs: Any) -> _Run | None:
        """`None` if this call needs no guarding: the guard is off, or it is inside another."""
        try:
            return self._prepare(args, kwargs)
        except Exception as error:
            note_device_error(self._reporter, error, "before the next loss call")
            raise

    def _prepare(self, args: Any, kwargs: Any) -> _Run | None:
        guard, reporter = self._guard, self._reporter
        nested = any(call.context.reporter is reporter for call in calls.running())
        # In a backward pass, checkpointing is running it again, and the first decision stands.
        if not self._policy.active or nested or self._steps.passes.under_way():
            return None
        self._steps.passes.end()
        guard.queue.deliver(in_loop=True)
        inputs = self._inputs.prepare(Arguments(args, kwargs))
        batches = inputs.batches
        reporter.note_in_flight(batches[-1].info.step, certain_utterances(batches))
        self._models.before_loss()
        context = CallContext(
            reporter, guard.batches, self._names, batches, inputs.training, inputs.has_model
        )
        saved = self._save(context, inputs)
        before = self._models.statistics.before_forward()
        tensors = [tensor for _, tensor in inputs.tensors]
        retries = recovery.will_retry(self._policy)
        return _Run(
            inputs,
            saved,
            LossCall(context, None if inputs.dummy else saved.dump),
            MicroBatch(batches, next_order(), before, function=self._inputs.key),
            inputs.dummy,
            tensors,
            sum(map(compat.write_count, tensors)),
            Attachments(),
            ModelState([*self._models, *saved.modules()]) if retries else None,
        )

    def _save(self, context: CallContext, inputs: Prepared) -> SavedCall:
        policy, arguments = self._policy, inputs.arguments
        retries = recovery.will_retry(policy)
        looks_back = policy.settings.run_dir is not None or (
            policy.settings.locate and self._models
        )
        random_state = None
        if retries or (policy.sync and looks_back):
            random_state = RandomState.capture(self._models.devices())
        # A function that is given the model's outputs cannot run the model again.
        given_graph = any(tensor.grad_fn is not None for _, tensor in inputs.tensors)
        clones = retries or (random_state is not None and self._mutates is not False)
        kept = Arguments((), {}) if given_graph else arguments
        with self._reporter.log.survives("keep a copy of a batch"):
            kept = without_graph(arguments, inputs.tensors) if given_graph else arguments
            kept = with_batches_copied(kept, context.batches, tree.clone if clones else tree.copy)
        function = None if given_graph or closes_over_graph(self._function) else self._function
        return SavedCall(context, function, kept, self._guard.rerunner, random_state)

    def enter(self, run: _Run) -> None:
        self._models.enter_loss(run.saved.batches, run.saved.dump)
        self._steps.enter_call(functools.partial(_so_far, run))
        if run.dummy:
            # The function may run its own backward pass, as under manual optimization.
            modules = (*self._models, *run.saved.modules())
            run.attached.zero_gradients({p for module in modules for p in module.parameters()})
        calls.start(run.call)

    def leave(self, run: _Run) -> None:
        calls.stop(run.call)
        run.attached.end()
        run.stepped = self._steps.leave_call()
        run.model_inputs = self._models.leave_loss()

    def recover(self, run: _Run, error: Exception) -> recovery.Recovered | None:
        saved, fatal = run.saved, is_fatal(error)
        run.call.forget()
        if is_device_error(error):
            where = "in the loss function"
            note_device_error(self._reporter, error, where, saved.batches, saved.dump)
            return None
        for batch in saved.batches:
            self._reporter.tracker.computed(batch, self._inputs.key, None)
        try:
            # The user may catch the error and train on.
            if not fatal and self._policy.intervenes("non-finite-buffer"):
                statistics = self._models.statistics
                finite = statistics_are_finite(largest_values(statistics.after_forward()))
                statistics.restore(run.micro_batch.statistics, negate(finite))
            if isinstance(error, GuardError):
                return None
            held = certain_utterances(saved.batches)
            finding, where = exceptions.explain(error, held, self._models)
        except Exception as trouble:
            self._reporter.log.trouble("explain an exception", trouble)
            return None
        if run.model_state is not None and not (fatal or run.dummy or run.stepped):
            path = saved.batches[0].path or ()
            retry = recovery.Retry(saved, run.model_state, self._inputs.expected(path))
            recovered = retry.recover(finding, self._guard.last_good.of(self._function, path))
            if recovered is not None:
                run.saved, run.call, run.dummy = recovered.saved, recovered.call, recovered.dummy
                return recovered
        recovery.report(error, saved, finding, where)
        return None

    def finish(self, run: _Run, result: Any) -> Any:
        try:
            return self._finish(run, result)
        except Exception as error:
            saved, where = run.saved, "when the guard read the loss"
            note_device_error(self._reporter, error, where, saved.batches, saved.dump)
            raise

    def _finish(self, run: _Run, result: Any) -> Any:
        losses = find_losses(result)
        if not losses and result is not None:
            self._reporter.log.once(
                "no loss",
                f"trainguard finds no loss in the {type(result).__name__} that the function "
                'returns. Return a tensor, a tuple that holds it, or a mapping with a "loss".',
            )
        ran_backward = run.stepped or run.call.ran_backward
        trains = any(loss.requires_grad for _, loss in losses)
        training = ran_backward or (trains and run.inputs.may_train)
        if run.tensors:
            self._mutates = self._mutates or sum(map(compat.write_count, run.tensors)) != run.writes
        requested = run.inputs.requested
        if requested is not None and not training and losses:
            # It looked like training and was not, and evaluation must score its own batch.
            return self._function(*requested.args, **requested.kwargs)
        # With no model in sight, a loss without a gradient need not mean evaluation.
        evident = run.inputs.has_model or not run.inputs.training or not _from_loader(run.saved)
        returned = Returned(
            run.saved,
            run.call,
            run.micro_batch,
            result,
            losses,
            training if training or (losses and evident) else None,
            run.dummy and (training or not losses),
            ran_backward,
            run.stepped,
            InputSamples(run.tensors, run.model_inputs),
        )
        result, good = self._guard.finish(returned, self._inputs.on_backward(training))
        if training and good and not run.dummy:
            for batch in run.saved.batches:
                self._keep(run.saved, batch)
        return result

    def _keep(self, saved: SavedCall, batch: CallBatch) -> None:
        if batch.path is not None and saved.function is not None:
            checked = Checked(saved.arguments.get(batch.path), batch.utterances)
            self._guard.last_good.keep(self._function, batch.path, checked)


def _so_far(run: _Run) -> MicroBatch:
    """For an optimizer that steps before the function has returned."""
    masks = (each.left_out for each in run.call.row_losses)
    masked = any_of([run.dummy, *(mask.any() for mask in masks if mask is not None)])
    return run.micro_batch._replace(grad_masked=masked)


def _from_loader(saved: SavedCall) -> bool:
    return any(batch.info.source is not None for batch in saved.batches)
