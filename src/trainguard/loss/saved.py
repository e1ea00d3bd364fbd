"""A loss call as it was before the function ran, for dumps, reruns and retries."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import compat, tree
from ..batch.expected import ExpectedShape
from ..batch.guard import Checked, dump_of, with_utterances
from ..batch.layouts import read_view
from ..batch.repair import Plan
from ..batch.view import BatchView
from ..device import read
from ..diagnosis.causes import Diagnosis
from ..diagnosis.rerun import Rerunner
from ..incidents.dumps import Dump
from ..incidents.findings import Finding
from ..incidents.record import UsageError
from ..randomness import RandomState
from ..tracker import BatchInfo, CallBatch
from . import findings
from .arguments import Arguments
from .call import CallContext, LossCall, standing_in
from .results import find_losses


class SavedCall(NamedTuple):
    """It holds no part of any graph, since it is kept until the optimizer steps."""

    context: CallContext
    # It is `None` if the function was given the model's outputs, so that a rerun could not help.
    function: Callable[..., Any] | None
    arguments: Arguments
    rerunner: Rerunner
    # It is kept only if a rerun, a dump or a retry could need it.
    random_state: RandomState | None
    autocast: list[tuple[str, torch.dtype]]
    grad_enabled: bool

    @property
    def batches(self) -> Sequence[CallBatch]:
        return self.context.batches

    def modules(self) -> list[nn.Module]:
        own = [self.function] if isinstance(self.function, nn.Module) else []
        return [*own, *self.arguments.modules()]

    def view(self, batch: CallBatch) -> BatchView | None:
        view = None
        with suppress(UsageError):
            layout = self.context.reporter.policy.settings.layout
            view = read_view(self.arguments.get(batch.path), layout) if batch.path else None
        if view is None or view.malformed or len(view.utterances) != len(batch.utterances):
            return None
        if batch.rivals and not batch.in_order:
            return None
        return with_utterances(view, batch.utterances)

    def dump(self, info: BatchInfo) -> Dump:
        batch = next((each for each in self.batches if each.info is info), self.batches[0])
        if batch.path is None:
            # The tensors that the function was given one by one are the batch.
            given = [value for _, value in self.arguments.each() if hasattr(value, "shape")]
            return dump_of(given, None, self.random_state)
        return dump_of(self.arguments.get(batch.path), self.view(batch), self.random_state)

    def explain(self, finding: Finding, backward: bool) -> list[Finding] | None:
        """The finding with where its NaN began, or `None` if no rerun shows that."""
        seed = 1.0 if backward else None
        with self._rerunning() as (run, call):
            diagnosis = self.rerunner.locate(run, self.modules(), seed) if run else None
        return self._located(finding, diagnosis, call) if diagnosis else None

    def explain_gradients(self, finding: Finding) -> list[Finding] | None:
        return self.explain(finding, backward=True)

    def explain_if_incurable(self, finding: Finding) -> list[Finding] | None:
        """Nothing can overflow at a scale of zero, so what is still non-finite has another cause.

        The list is empty if it is not known where that is.
        """
        with self._rerunning() as (run, call):
            rerun = self.rerunner.run_backward(run, self.modules(), 0.0) if run else None
        if rerun is None or rerun.gradients_are_finite:
            return None
        return self._located(finding, rerun.diagnosis, call) if rerun.diagnosis else []

    def overflowing_module(self, scale: float) -> str | None:
        with self._rerunning() as (run, _):
            rerun = run and self.rerunner.run_backward(run, self.modules(), scale, must_trace=True)
        return rerun.diagnosis.module if rerun and rerun.diagnosis else None

    def losses_again(self) -> list[Tensor]:
        """Call the function as it was called, with the random state that it had."""
        if self.function is None or self.random_state is None:
            raise LookupError("this call was not kept")
        given = self.copy_of_arguments()
        with self.random_state.borrowed(), self._same_modes():
            return [loss for _, loss in find_losses(self.function(*given.args, **given.kwargs))]

    def with_batch(self, checked: Checked) -> SavedCall:
        """The same call with another batch in place of its only one."""
        batch = self.batches[0]._replace(utterances=checked.utterances)
        arguments = self.arguments.with_value(batch.path or (), checked.batch)
        context = self.context._replace(batches=(batch,), unwanted=())
        return self._replace(context=context, arguments=arguments)

    def with_rows(self, keep: list[int], expected: ExpectedShape) -> SavedCall:
        (batch,) = self.batches
        view = self.view(batch)
        if view is None or batch.path is None:
            raise LookupError("the rows of this batch are not known")
        whole = self.arguments.get(batch.path)
        return self.with_batch(self.context.batch_guard.rebuilt(whole, view, Plan(keep), expected))

    @property
    def has_one_batch(self) -> bool:
        return len(self.batches) == 1 and self.batches[0].path is not None

    def can_drop_rows(self) -> bool:
        return self.has_one_batch and self.view(self.batches[0]) is not None

    @contextmanager
    def _rerunning(self) -> Iterator[tuple[Callable[[], list[Tensor]] | None, LossCall]]:
        call = LossCall(self.context)

        def run() -> list[Tensor]:
            call.forget()
            return self._replace(arguments=self.arguments.map(compat.uncompiled)).losses_again()

        with standing_in(call):
            yield None if self.function is None or self.random_state is None else run, call

    def _located(self, finding: Finding, diagnosis: Diagnosis, call: LossCall) -> list[Finding]:
        rows = [each.explain(read(each.numbers)) for each in call.row_losses]
        seen_in = findings.affected(self.context, diagnosis, rows)
        return findings.with_diagnosis(finding, self.batches, diagnosis, seen_in)

    def copy_of_arguments(self) -> Arguments:
        """The function may change its batches in place, so each run gets its own."""
        return with_batches_copied(self.arguments, self.batches, tree.clone)

    @contextmanager
    def _same_modes(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            yield


def with_batches_copied(
    arguments: Arguments, batches: Sequence[CallBatch], copy: Callable[[Any], Any]
) -> Arguments:
    for batch in batches:
        if batch.path is not None:
            given = arguments.get(batch.path)
            copied = copy(given)
            arguments = arguments if copied is given else arguments.with_value(batch.path, copied)
    return arguments


def without_graph(arguments: Arguments, located: Sequence[tuple[tree.Path, Tensor]]) -> Arguments:
    for path, tensor in located:
        if tensor.grad_fn is not None:
            arguments = arguments.with_value(path, arguments.get(path).detach())
    return arguments


def closes_over_graph(function: Callable[..., Any]) -> bool:
    for cell in getattr(function, "__closure__", None) or ():
        # A variable that has no value yet raises.
        with suppress(ValueError):
            if isinstance(cell.cell_contents, Tensor) and cell.cell_contents.grad_fn is not None:
                return True
    return False
