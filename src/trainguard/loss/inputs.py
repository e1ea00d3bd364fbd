"""Before the loss function runs: finds its batches, and checks those that no loader has."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import tree
from ..batch.expected import ExpectedShape
from ..batch.guard import NOTHING, Options
from ..incidents.record import UsageError
from ..tracker import CallBatch
from . import findings
from .arguments import Arguments, Signature
from .finder import BatchFinder, Found
from .guard import LossGuard


class Prepared(NamedTuple):
    """What the function is to be called with."""

    arguments: Arguments
    batches: tuple[CallBatch, ...]
    tensors: list[tuple[tree.Path, Tensor]]
    # The call is expected to train.
    training: bool
    # It trains if its loss needs a gradient. The function may switch gradients on by itself.
    may_train: bool
    has_model: bool
    # A batch was lost, so the call runs only so that the caller gets a result.
    dummy: bool
    # The user's own arguments, if the last good batch has taken the place of a lost one.
    requested: Arguments | None


class CallInputs:
    """There is one for each guarded function."""

    def __init__(
        self, function: Callable[..., Any], signature: Signature, guard: LossGuard
    ) -> None:
        self._function, self._signature, self._guard = function, signature, guard
        self._reporter, self._tracker = guard.reporter, guard.reporter.tracker
        self._own_modules = [function] if isinstance(function, nn.Module) else []
        self._finder = BatchFinder(self._tracker, guard.batches)
        self.key = id(self._finder)
        self._trains_in_eval_mode = False

    def expected(self, path: tree.Path) -> ExpectedShape:
        return self._finder.expected(path)

    def on_backward(self, expected: bool) -> Callable[[], None]:
        """What to call when a backward pass shows that a call did train."""
        # The user's loss keeps the callback, and must not keep the function's model through it.
        reference = weakref.ref(self)

        def note_training() -> None:
            if not expected and (inputs := reference()) is not None:
                inputs._trains_in_eval_mode = True

        return note_training

    def prepare(self, arguments: Arguments) -> Prepared:
        named, declared = self._signature.read(arguments)
        models = self._guard.models.alive() or [*self._own_modules, *arguments.modules()]
        in_training = not models or any(model.training for model in models)
        # A validation loop may forget `no_grad`, but hardly `eval`.
        may_train = (in_training or self._trains_in_eval_mode) if declared is None else declared
        training = may_train and (declared or torch.is_grad_enabled())
        located, found = self._find(arguments, named, training)
        loaded = [each.batch.info for each in found if each.batch.info.source is not None]
        if loaded and declared is None:
            may_train = any(self._tracker.may_train(info, in_training) for info in loaded)
            training = may_train and torch.is_grad_enabled()

        given, batches, lost = arguments, [], []
        for each in found:
            batch = each.batch
            self._tracker.place(batch.info)
            if each.unchecked and batch.path is not None:
                arguments, batch, is_lost = self._check(arguments, each, found, located, training)
                lost += [batch] * is_lost
            batches.append(batch)
        requested = None
        for batch in lost:
            last_good = self._guard.last_good.of(self._function, batch.path or ())
            if last_good:
                arguments = arguments.with_value(batch.path or (), last_good.take().batch)
                requested = given
        dummy = bool(lost) or any(batch.info.dummy for batch in batches)
        if dummy and len(batches) > 1:
            self._report_bystanders(batches)
        if arguments is not given:
            located = arguments.tensors(named, self._tracker.handouts.batch_types)
        return Prepared(
            arguments, tuple(batches), located, training, may_train, bool(models), dummy, requested
        )

    def _find(
        self, arguments: Arguments, named: tree.Path | None, training: bool
    ) -> tuple[list[tuple[tree.Path, Tensor]], list[Found]]:
        located, found = [], []
        try:
            located = arguments.tensors(named, self._tracker.handouts.batch_types)
            found = self._finder.find(arguments, located, named, training)
        except UsageError:
            raise
        except Exception as error:
            self._reporter.log.trouble("find the batch among the arguments", error)
        return located, found or [Found(CallBatch(self._tracker.open(1, training), ()))]

    def _check(
        self,
        arguments: Arguments,
        found: Found,
        every: Sequence[Found],
        located: Sequence[tuple[tree.Path, Tensor]],
        training: bool,
    ) -> tuple[Arguments, CallBatch, bool]:
        """The arguments with this batch repaired, the batch, and whether nothing of it is left."""
        batch, view = found.batch, found.view
        path = batch.path or ()
        others = [each.batch for each in every if each is not found]
        separate = [b.path for b in others if b.path is not None and b.info is not batch.info]
        # A tensor beside the batch with one entry for each of its rows would lose its pairing.
        paired = view is not None and any(
            tensor.shape[:1] == (view.row_count,)
            for place, tensor in located
            if not any(place[: len(own)] == own for own in (path, *separate))
        )
        options = Options(training, not paired, self._guard.batches.gathers(training))
        node = arguments.get(path)
        checked = self._guard.batches.check(node, view, batch.info, self.expected(path), options)
        self._reporter.enforce_budget(batch.info)
        if checked.batch is NOTHING or checked.batch is node:
            return arguments, batch, checked.batch is NOTHING
        repaired = arguments.with_value(path, checked.batch)
        return repaired, batch._replace(utterances=checked.utterances), False

    def _report_bystanders(self, batches: Sequence[CallBatch]) -> None:
        infos = [batch.info for batch in batches]
        others = [info for info in infos if info.lost < info.size]
        lost = next((info for info in infos if info.skipped_for), None)
        if others and lost is not None:
            self._reporter.record(others, findings.lost_with(lost, "shares its loss call with"))
