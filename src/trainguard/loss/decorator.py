"""`@guard.loss`: sets up each call of the user's function, and deals with how it ends."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import compat, tree
from ..batch.guard import Checked
from ..incidents.device_errors import note_device_error
from ..incidents.findings import Utterance
from ..incidents.record import UsageError
from ..model.state import ModelState
from ..parallel.ddp import DdpPasses
from ..progress import LOSS
from ..randomness import RandomState
from ..step.accumulation import MicroBatch, next_order
from ..step.backward import Attachments
from ..tracker import CallBatch, candidate_ids, certain_utterances
from . import call as calls
from .arguments import Arguments, Signature
from .backward_retry import LastCall
from .call import CallContext, LossCall
from .failure import Failures
from .guard import LossGuard, Returned
from .inputs import CallInputs, Prepared
from .naming import RowNames
from .recovery import Start
from .results import find_losses
from .run import Run, enter, leave
from .samples import InputSamples
from .saved import SavedCall, closes_over_graph, with_batches_copied, without_graph


def decorate(function: Callable[..., Any], batch: str | None, guard: LossGuard) -> Any:
    if not callable(function):
        raise UsageError('guard.loss takes a function. To name its batch: guard.loss(batch="...").')
    guarded = _GuardedLoss(function, Signature(function, batch), guard)
    # If the user compiles the wrapper, only their own function is compiled.
    prepare, finish = compat.eager(guarded.prepare), compat.eager(guarded.finish)
    begin, end = compat.eager(enter), compat.eager(leave)
    explain, recover = (
        compat.eager(guarded.failures.explain),
        compat.eager(guarded.failures.recover),
    )

    @functools.wraps(function, updated=("__dict__",) if inspect.isfunction(function) else ())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        run = prepare(args, kwargs)
        if run is None:
            return function(*args, **kwargs)
        try:
            try:
                begin(guard, run)
                result = function(*run.inputs.arguments.args, **run.inputs.arguments.kwargs)
            finally:
                end(guard, run)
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
        self.failures = Failures(function, guard, self._inputs.key)

    def prepare(self, args: Any, kwargs: Any) -> Run | None:
        """`None` if this call needs no guarding: the guard is off, or it is inside another."""
        try:
            return self._prepare(args, kwargs)
        except Exception as error:
            note_device_error(self._reporter, error, "before the next loss call")
            raise

    def _prepare(self, args: Any, kwargs: Any) -> Run | None:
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
        return Run(
            inputs,
            saved,
            LossCall(context, None if inputs.dummy else saved.dump),
            MicroBatch(batches, next_order(), before, function=self._inputs.key),
            inputs.dummy,
            tensors,
            compat.write_counts(tensors),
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
        modes = compat.autocast_state(), torch.is_grad_enabled()
        return SavedCall(context, function, kept, self._guard.rerunner, random_state, *modes)

    def finish(self, run: Run, result: Any) -> Any:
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

    def _finish(self, run: Run, result: Any) -> Any:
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
            self._mutates = self._mutates or compat.write_counts(run.tensors) != run.writes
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
        self.failures.note_success(run)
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


def _from_loader(saved: SavedCall) -> bool:
    return any(batch.info.source is not None for batch in saved.batches)
