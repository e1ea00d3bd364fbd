"""`@guard.loss`: sets up each call of the user's function, and deals with how it ends."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .. import compat, tree
from ..batch.guard import Checked
from ..device import any_of, negate
from ..failures import add_note, drop_traceback, is_device_error, is_fatal
from ..incidents.device_errors import note_device_error
from ..incidents.findings import Utterance
from ..incidents.record import GuardError, UsageError
from ..model.batchnorm import largest_values, statistics_are_finite
from ..model.state import ModelState
from ..parallel.ddp import DdpPasses
from ..progress import LOSS, Activity
from ..randomness import RandomState
from ..step.accumulation import MicroBatch, next_order
from ..step.backward import Attachments
from ..tracker import CallBatch, candidate_ids, certain_utterances
from . import call as calls
from .arguments import Arguments, Signature
from .backward_retry import LastCall
from .call import CallContext, LossCall
from .errors import Explained
from .guard import LossGuard, Returned
from .inputs import CallInputs, Prepared
from .naming import RowNames
from .recovery import CannotRetry, Retry, Start
from .results import find_losses
from .samples import InputSamples
from .saved import SavedCall, closes_over_graph, with_batches_copied, without_graph

_WHERE = "in the loss function"


def decorate(function: Callable[..., Any], batch: str | None, guard: LossGuard) -> Any:
    if not callable(function):
        raise UsageError('guard.loss takes a function. To name its batch: guard.loss(batch="...").')
    guarded = _GuardedLoss(function, Signature(function, batch), guard)
    # If the user compiles the wrapper, only their own function is compiled.
    prepare, finish = compat.eager(guarded.prepare), compat.eager(guarded.finish)
    enter, leave = compat.eager(guarded.enter), compat.eager(guarded.leave)
    explain, recover = compat.eager(guarded.explain), compat.eager(guarded.recover)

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
            failure = explain(run, error)
            if failure is None:
                raise
        else:
            return finish(run, result)
        # A retry waits until the `except` block is over, since that holds the failed activations.
        results = recover(run, failure)
        if not results:
            raise failure.errors.pop()
        return finish(run, results[0])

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
    writes: list[int]
    attached: Attachments
    start: Start | None
    stepped: bool = False
    model_inputs: Sequence[Tensor] = ()
    outer_activity: Activity | None = None


class _Failure(NamedTuple):
    """An error that is to be retried."""

    # It is taken out of this list to be raised, or its traceback would lead back to it.
    errors: list[Exception]
    explained: Explained
    retry: Retry
    dropped_traceback: str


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
        # Whether it has returned in training (True) and in evaluation (False).
        self._has_worked: set[bool] = set()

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
        reporter.note_in_flight(batches[-1].info, certain_utterances(batches))
        self._models.before_loss()
        context = CallContext(
            reporter,
            guard.batches,
            self._names,
            batches,
            inputs.training,
            inputs.has_model,
            guard.watchers,
            self._inputs.key,
            self._unwanted(inputs),
        )
        saved = self._save(context, inputs)
        before = self._models.statistics.before_forward()
        tensors = [tensor for _, tensor in inputs.tensors]
        start = None
        if self._policy.retries:
            state = ModelState([*self._models, *saved.modules()])
            start = Start(
                state, DdpPasses(state.save), self._inputs.expected(batches[0].path or ())
            )
        guard.backward.watch()
        guard.backward.keep(None)
        if inputs.training:
            guard.errors.sizes.note_call(batches)
        return _Run(
            inputs,
            saved,
            LossCall(context, None if inputs.dummy else saved.dump),
            MicroBatch(batches, next_order(), before, function=self._inputs.key),
            inputs.dummy,
            tensors,
            list(map(compat.write_count, tensors)),
            Attachments(),
            start,
        )

    def _unwanted(self, inputs: Prepared) -> Sequence[Utterance]:
        """Rows are masked before the host can tell whose they are, so that takes a known order."""
        watcher, (batch, *others) = self._guard.watchers.rows, inputs.batches
        if watcher is None or others or batch.rivals or inputs.dummy or not inputs.training:
            return ()
        return watcher.choose_left_out(batch.utterances) if self._names.keeps_order else ()

    def _save(self, context: CallContext, inputs: Prepared) -> SavedCall:
        policy, arguments = self._policy, inputs.arguments
        retries = policy.retries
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
        names = functools.partial(candidate_ids, run.saved.batches)
        run.outer_activity = self._reporter.enter_phase(LOSS, names)
        if run.start is not None:
            run.start.passes.start_attempt()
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
        if run.start is not None:
            run.start.passes.end_attempt()
        self._reporter.progress.leave(run.outer_activity)

    def explain(self, run: _Run, error: Exception) -> _Failure | None:
        """`None` if the error is to be raised. It is on record by then."""
        saved, policy = run.saved, self._policy
        run.call.forget()
        run.model_inputs = ()
        if is_device_error(error):
            note_device_error(self._reporter, error, _WHERE, saved.batches, saved.dump)
            return None
        for batch in saved.batches:
            self._reporter.tracker.computed(batch, self._inputs.key, None)
        with self._reporter.log.survives("explain an exception"):
            # The user may catch the error and train on.
            if not is_fatal(error) and policy.intervenes("non-finite-buffer"):
                statistics = self._models.statistics
                finite = statistics_are_finite(largest_values(statistics.after_forward()))
                statistics.restore(run.micro_batch.statistics, negate(finite))
            if isinstance(error, GuardError):
                return None
            explained, why_not = self._guard.errors.explain(error, saved.batches, _WHERE), None
            wanted = policy.retries_exceptions and not (explained.cause or run.dummy)
            if run.start and (policy.retries_out_of_memory if explained.out_of_memory else wanted):
                try:
                    retry = self._retry(run, run.start)
                    text = drop_traceback(error) if explained.out_of_memory else ""
                    return _Failure([error], explained, retry, text)
                except CannotRetry as refusal:
                    why_not = str(refusal)
            could_drop = saved.has_one_batch and run.inputs.training in self._has_worked
            self._guard.errors.report(
                error, explained, saved.batches, saved.dump, could_drop, why_not
            )
        return None

    def recover(self, run: _Run, failure: _Failure) -> tuple[Any, ...]:
        """The result in a tuple, which is empty if the first error is to be raised after all."""
        saved, (errors, explained, retry, text) = run.saved, failure
        try:
            if explained.out_of_memory:
                return (
                    retry.with_less_memory(explained.finding, self._guard.errors.sizes.advice()),
                )
            last_good = self._guard.last_good.of(self._function, saved.batches[0].path or ())
            return (retry.without_culprits(explained.finding, last_good),)
        except CannotRetry as refusal:
            if text:
                add_note(errors[0], f"It was first raised here:\n{text}")
            why_not = str(refusal)
            self._guard.errors.report(
                errors[0], explained, saved.batches, saved.dump, why_not=why_not
            )
            return ()

    def _retry(self, run: _Run, start: Start) -> Retry:
        was_dummy = run.dummy

        def execute(saved: SavedCall, dummy: bool) -> Any:
            run.saved, run.dummy, run.attached = saved, dummy or was_dummy, Attachments()
            run.call = LossCall(saved.context, None if run.dummy else saved.dump)
            given = saved.copy_of_arguments()
            try:
                self.enter(run)
                return self._function(*given.args, **given.kwargs)
            except BaseException:
                run.call.forget()
                raise
            finally:
                self.leave(run)
                run.model_inputs = ()

        retry = Retry(run.saved, start, execute, lambda: run.stepped or run.call.ran_backward)
        retry.require_safe()
        if _altered_beside_batches(run):
            raise CannotRetry("the function has changed an argument that is no batch")
        return retry

    def finish(self, run: _Run, result: Any) -> Any:
        # On a GPU the host waits for the forward pass here, when it reads the loss.
        names = functools.partial(candidate_ids, run.saved.batches)
        outer = self._reporter.enter_phase(LOSS, names)
        try:
            return self._finish(run, result)
        except Exception as error:
            saved, where = run.saved, "when the guard read the loss"
            note_device_error(self._reporter, error, where, saved.batches, saved.dump)
            raise
        finally:
            self._reporter.progress.leave(outer)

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
            self._mutates = (
                self._mutates or list(map(compat.write_count, run.tensors)) != run.writes
            )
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
        self._has_worked.add(run.inputs.training)
        if run.start is not None and self._policy.retries_out_of_memory and trains:
            tensors = [loss for _, loss in losses]
            self._guard.backward.keep(LastCall(run.saved, run.start, tensors, skipped=not good))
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


def _altered_beside_batches(run: _Run) -> bool:
    """Only batches are copied before a call, so any other tensor must be as it was."""
    paths = [batch.path for batch in run.saved.batches if batch.path is not None]
    return any(
        compat.write_count(tensor) != writes
        for (place, tensor), writes in zip(run.inputs.tensors, run.writes)
        if not any(place[: len(path)] == path for path in paths)
    )


def _from_loader(saved: SavedCall) -> bool:
    return any(batch.info.source is not None for batch in saved.batches)
