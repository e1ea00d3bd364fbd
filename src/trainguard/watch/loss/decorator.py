"""`@guard.loss`: begins each call of the user's function, and deals with how it ends."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from ... import tree
from ...compat import compiling
from ...compat.autograd import in_function_transform
from ...compat.compiling import eager, is_compiling, may_compile
from ...compat.devices import autocast_state
from ...compat.tensors import write_counts
from ...effects.habits import FIRST_LOOKS, LATER_LOOKS
from ...explain.errors.failure import Failures
from ...explain.errors.retry import Retry
from ...explain.loss import stand_ins
from ...explain.loss.kept import dump_call
from ...explain.model_state import ModelState
from ...explain.resized import any_size
from ...explain.rows.culprits import Culprits
from ...explain.step.skipped import note_no_loss
from ...incidents.device_errors import note_device_error
from ...incidents.record import UsageError
from ...monitors.protocol import MEASURED_EVERY
from ...parallel.ddp import DdpPasses
from ...progress import LOSS
from ...randomness import RandomState, Training
from ...reach import within_reach
from .. import training
from ..batch_info import certain_utterances
from ..step.passes import Attachments, next_order
from . import running
from .arguments import Arguments, Signature, with_copies
from .call import Call, CallPlan, host_sum
from .inputs import CallInputs
from .outcome import LossGuard
from .results import find_losses

_graph_of, _loss_of = attrgetter("grad_fn"), itemgetter(1)
_is_remade, _path_of = attrgetter("info.is_remade"), attrgetter("path")
_NO_LOSS = (
    "trainguard finds no loss in the {} that the function returns. Return a tensor, a tuple that "
    'holds it, or a mapping with a "loss".'
)


def decorate(function: Callable[..., Any], batch: str | None, guard: LossGuard) -> Any:
    if not callable(function):
        raise UsageError('guard.loss takes a function. To name its batch: guard.loss(batch="...").')
    guarded = _GuardedLoss(function, Signature(function, batch), guard)
    plain = guarded.begin, guarded.enter, guarded.leave, guarded.finish
    # If the user compiles the wrapper, only their own function is compiled.
    shielded: Any = tuple(map(eager, plain))
    explain, recover = eager(guarded.explain), eager(guarded.recover)

    repeat = eager(guarded.repeat)
    run_remade = eager(_run_remade)

    @functools.wraps(function, updated=("__dict__",) if inspect.isfunction(function) else ())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        is_traced = is_compiling()
        # torch 2.4 stores the answer as a global of that name, so the function must not be one.
        if is_traced and compiling.is_compiling_one_graph():
            return function(*args, **kwargs)
        compiles = is_traced or may_compile()
        begin, enter, leave, finish = shielded if compiles else plain
        call = begin(args, kwargs)
        if call is None:
            return function(*args, **kwargs)
        try:
            try:
                enter(call)
                if call.is_remade:
                    result = run_remade(function, call)
                else:
                    result = function(*call.arguments.args, **call.arguments.kwargs)
            finally:
                leave(call)
        except Exception as error:
            failure = explain(call, error)
            if failure is None:
                raise
        else:
            failure = None
        if failure is not None:
            # A retry waits until the `except` block is over, which holds the failed activations.
            retried = recover(call, failure)
            if not retried:
                raise failure.errors.pop()
            call, result = retried
            del retried
        result = finish(call, result)
        while type(result) is Culprits:
            # The first result is gone by now, and its graph with it.
            result = finish(*repeat(result))
        return result

    return wrapper


class _GuardedLoss:
    def __init__(
        self, function: Callable[..., Any], signature: Signature, guard: LossGuard
    ) -> None:
        self._function, self._guard = function, guard
        self._reporter, self._policy = guard.reporter, guard.reporter.policy
        self._models, self._steps = guard.models, guard.steps
        name = getattr(function, "__qualname__", type(function).__name__)
        self._plan = CallPlan(guard.reporter, guard.models, guard.batches, name)
        self._inputs = CallInputs(function, signature, self._plan, guard.last_good)
        self._cells = getattr(function, "__closure__", None) or ()

    def begin(self, args: Any, kwargs: Any) -> Call | None:
        """`None` if this call needs no guarding: the guard is off, or it is inside another."""
        guard, reporter = self._guard, self._reporter
        for outer in running.threads and running.running():
            if outer.plan.reporter is reporter:
                return None
        # In a backward pass, checkpointing is running it again, and the first decision stands.
        if not self._policy.active or self._steps.passes.under_way():
            return None
        if in_function_transform():
            return None
        reporter.progress.loop_thread = thread = threading.get_ident()
        self._models.threads.add(thread)
        try:
            if guard.queue.pending:
                guard.queue.deliver(in_loop=True)
            call = self._inputs.begin(Arguments(args, kwargs))
            if not self._plan.has_worked:
                with reporter.log.survives("look at what a loss function uses"):
                    reporter.setup.note_call(self._function, _beside_batches(call))
                    # A criterion with buffers may be an attribute or a variable, and no argument.
                    running.note_devices(call.tensors, self._models.accelerators())
                    self._models.note_guests(within_reach(self._function, _beside_batches(call)))
            batches = call.batches
            call.is_remade = bool(call.gaps) or any(map(_is_remade, batches))
            if self._policy.settings.run_dir is not None:
                reporter.note_in_flight(batches[-1].info, certain_utterances(batches))
            given = (*args, *kwargs.values(), self._function)
            call.statistics = self._models.before_forward(given, self._plan.key)
            call.order = next_order()
            self._keep(call)
            guard.backward.watch()
            if call.expected.training:
                guard.sizes.note_call(batches)
                if not call.dummy:
                    self._ask_monitors(call)
            return call
        except Exception as error:
            note_device_error(reporter, error, "before the next loss call")
            raise

    def _ask_monitors(self, call: Call) -> None:
        """Says what the monitors want of a training call beyond its loss."""
        plan, batch, policy = self._plan, call.batches[0], self._policy
        call.is_measured = not (plan.calls[True] % MEASURED_EVERY or policy.ignores("not-learning"))
        if call.tensors:
            largest = max(call.tensors, key=Tensor.numel)
            size = max(largest.numel(), 1)
            call.extent = size, size // max(largest.size(0) if largest.dim() else 1, 1)
        if call.batches[1:] or batch.rivals:
            return
        is_scored = plan.decoder.is_scored and policy.settings.run_dir is not None
        call.reads_decoder = is_scored or call.is_measured or plan.calls[True] < MEASURED_EVERY
        # Rows are masked before the host can tell whose they are, so that takes an order.
        if plan.names.keeps_order or is_scored:
            for monitor in self._guard.monitors.unwanted:
                chosen = () if monitor.is_idle else monitor.unwanted(batch.utterances)
                call.unwanted = (*call.unwanted, *chosen)
            call.reads_decoder |= bool(call.unwanted)

    def _keep(self, call: Call) -> None:
        """Note what a rerun or a dump would need. Only a function that changes it gets a copy."""
        policy, kept = self._policy, call.arguments
        settings = policy.settings
        looks_back = settings.run_dir is not None or settings.locate
        if policy.retries or (policy.sync and looks_back):
            call.random_state = RandomState.capture(self._models.accelerators())
            call.autocast, call.grad_enabled = autocast_state(), torch.is_grad_enabled()
        given_graph = any(map(_graph_of, call.tensors))
        clones = call.is_cloned = policy.retries or (
            call.random_state is not None and self._plan.mutates is not False
        )
        paths = list(map(_path_of, call.batches))
        try:
            paths += call.possible_batches() if None in paths else ()
            call.copied = list(filter(None, dict.fromkeys(paths)))
            kept = _without_graph(call) if given_graph else kept
            call.kept = with_copies(kept, call.copied, tree.clone if clones else tree.copy)
        except Exception as error:
            call.kept = call.kept if given_graph else kept
            self._reporter.log.trouble("keep a copy of a batch", error)
        # A function that is given the model's outputs cannot run the model again.
        if not (given_graph or (self._cells and _hold_graph(self._cells))):
            call.function = self._function
        plan = self._plan
        number = plan.calls[call.expected.training] = plan.calls[call.expected.training] + 1
        call.looks = policy.sync and (number in FIRST_LOOKS or not number % LATER_LOOKS)
        if call.looks and not plan.mutates:
            call.sums = list(map(host_sum, call.tensors))
        if call.looks or plan.habits.paths:
            with self._reporter.log.survives("save what a loss function changes"):
                roots = call.roots(self._function, call.arguments)
                call.before = plan.habits.save(roots, call.looks, self._models.statistics.ids())
        if policy.retries:
            call.model_state = ModelState(call.all_modules())
            call.ddp_passes = DdpPasses(call.model_state.save)

    def enter(self, call: Call) -> None:
        """Put in place what is there only while the function runs."""
        thread = self._reporter.progress.thread
        call.outer_activity, thread.activity = thread.activity, (LOSS, call.ids)
        if call.ddp_passes is not None:
            call.ddp_passes.start_attempt()
        self._models.enter_loss(call.batches, functools.partial(dump_call, call))
        self._steps.running = call
        if call.dummy:
            # The function may run its own backward pass, as under manual optimization.
            modules, call.attached = (*self._models, *call.modules()), Attachments()
            call.attached.zero_gradients({p for module in modules for p in module.parameters()})
        if not (gathering := self._plan.batches.gathering).is_over:
            first = call.batches[0]
            gathering.note_call(call.expected.training, len(first.utterances) or first.info.size)
        Training.thread = own = threading.get_ident()
        running.start(call, own)

    def leave(self, call: Call) -> None:
        running.stop(call)
        self._plan.batches.gathering.in_training_call = False
        if call.attached is not None:
            call.attached.end()
        self._steps.running = None
        call.model_inputs = self._models.leave_loss()
        if call.ddp_passes is not None:
            call.ddp_passes.end_attempt()
        self._reporter.progress.thread.activity = call.outer_activity
        if call.sums and call.tensors:
            # No write count may show such a change, and so none is left that could match.
            each = zip(call.writes, call.sums, map(host_sum, call.tensors))
            call.writes = [writes if before == now else -1 for writes, before, now in each]
        if call.looks and call.before is not None:
            # The first run that returns shows all that a call changes. A rerun copies this record.
            call.looks = sys.exc_info()[1] is not None
            with self._reporter.log.survives("see what a loss function changes"):
                self._plan.habits.learn(call.before, is_complete=not call.looks)

    def finish(self, call: Call, result: Any) -> Any:
        # On a GPU the host waits for the forward pass here, when it reads the loss.
        thread = self._reporter.progress.thread
        outer, thread.activity = thread.activity, (LOSS, call.ids)
        plan = self._plan
        try:
            located = find_losses(result)
            if not located and result is not None:
                self._reporter.log.once("no loss", _NO_LOSS.format(type(result).__name__))
            losses = list(map(_loss_of, located))
            ran_backward = call.ran_backward = call.ran_backward or call.stepped
            call.training = training.of_result(call.expected, call.batches, losses, ran_backward)
            plan.gives_losses |= bool(call.training and losses)
            if result is None and plan.gives_losses and call.expected.training:
                note_no_loss(call)
            if call.tensors and not plan.mutates:
                plan.mutates = write_counts(call.tensors) != call.writes
            if plan.mutates:
                call.note_writes()
            if call.requested is not None and not call.training and losses:
                # It looked like training and was not, and evaluation must score its own batch.
                return self._function(*call.requested.args, **call.requested.kwargs)
            result, is_good = self._guard.finish(call, result, located, losses)
            if isinstance(result, Culprits):
                return result
            plan.has_worked.add(call.expected.training)
            trains = bool(call.training)
            is_needed = trains or self._policy.retries_exceptions
            if is_needed and is_good and not call.dummy and call.function is not None:
                self._guard.last_good.keep(self._function, call.kept, call.batches, trains)
            if call.gaps or call.places:
                self._guard.latest_gaps = call.gaps
                return stand_ins.in_their_places(call, result)
            if call.expected.training not in plan.totals and not call.is_remade:
                plan.totals[call.expected.training] = stand_ins.totals_in(call, result)
            return result
        except Exception as error:
            dump, where = functools.partial(dump_call, call), "when the guard read the loss"
            note_device_error(self._reporter, error, where, call.batches, dump)
            raise
        finally:
            call.release()
            # A function that is not kept may have a graph in its closure.
            call.before = call.before if call.function is not None else None
            thread.activity = outer

    def explain(self, call: Call, error: Exception) -> Any:
        return self._failures().explain(call, error)

    def recover(self, call: Call, failure: Any) -> tuple[Any, ...]:
        return self._failures().recover(call, failure)

    def repeat(self, culprits: Culprits) -> tuple[Call, Any]:
        return Retry(culprits.smaller, self.enter, self.leave).without(culprits)

    def _failures(self) -> Failures:
        return Failures(self._guard.errors, self._guard.last_good, self.enter, self.leave)


def _run_remade(function: Callable[..., Any], call: Call) -> Any:
    with any_size(call):
        if call.gaps:
            return stand_ins.run(function, call)
        return function(*call.arguments.args, **call.arguments.kwargs)


def _beside_batches(call: Call) -> list[Any]:
    batches = [batch.path[:2] for batch in call.batches if batch.path]
    return [value for path, value in call.arguments.each() if path not in batches]


def _without_graph(call: Call) -> Arguments:
    arguments = call.arguments
    for path, tensor in zip(call.paths, call.tensors):
        if tensor.grad_fn is not None:
            arguments = arguments.with_value(path, tensor.detach())
    return arguments


def _hold_graph(cells: Any) -> bool:
    for cell in cells:
        try:
            value = cell.cell_contents
        except ValueError:
            # The variable has no value yet.
            continue
        if isinstance(value, Tensor) and value.grad_fn is not None:
            return True
    return False
