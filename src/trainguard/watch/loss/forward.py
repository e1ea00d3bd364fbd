"""Where no loss is guarded, each forward pass of a guarded model marks a micro-batch."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ... import tree
from ...explain.loss.finder import BatchFinder
from ...incidents.reporter import Reporter
from .. import training
from ..batch_info import CallBatch, certain_utterances
from ..model.models import ModelGuard
from ..step.optimizers import Optimizers
from ..step.passes import BackwardPass, MicroBatch, next_order
from ..step.steps import StepGuard
from .arguments import Arguments
from .inputs import as_handed_out


class ForwardPasses:
    def __init__(
        self, reporter: Reporter, models: ModelGuard, steps: StepGuard, optimizers: Optimizers
    ) -> None:
        self._reporter, self._tracker = reporter, reporter.tracker
        self._models, self._steps, self._optimizers = models, steps, optimizers
        self._finder = BatchFinder(reporter.tracker, id(self))
        # By the `id` of the model, since one guarded model may run inside another.
        self._running: dict[int, MicroBatch] = {}

    def before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> Sequence[CallBatch]:
        if self._steps.passes.under_way():
            # Checkpointing is running the model again.
            return ()
        batches: list[CallBatch] = []
        with self._reporter.log.survives("find the batch of a forward pass"):
            batches = self._find(Arguments(args, kwargs))
            for batch in batches:
                self._tracker.computed(batch, id(self), None)
                self._tracker.place(batch.info)
                self._reporter.note_in_flight(batch.info, certain_utterances(batches))
        if torch.is_grad_enabled():
            self._running[id(model)] = MicroBatch(
                batches, next_order(), self._models.before_forward()
            )
        return batches

    def after_forward(self, model: nn.Module, output: Any) -> None:
        micro_batch = self._running.pop(id(model), None)
        if micro_batch is not None:
            outputs = [tensor for _, tensor in tree.find_tensors(output) if tensor.grad_fn]
            micro_batch.prepare = (self._optimizers.warn_if_blind,)
            infos = [info for b in micro_batch.batches for info in (b.info, *b.rivals)]
            if infos and all(info.dummy for info in infos):
                self._as_dummy(micro_batch, model)
            self._steps.passes.on_backward(outputs, micro_batch)

    def _as_dummy(self, micro_batch: MicroBatch, model: nn.Module) -> None:
        """The batch only takes a lost one's turn, so its whole backward pass adds nothing."""
        self._models.statistics.restore(micro_batch.statistics)
        micro_batch.grad_masked, reference = True, weakref.ref(self._models)

        def zero(backward: BackwardPass) -> None:
            models = reference()
            backward.zero_gradients(models.parameters() if models else ())

        micro_batch.prepare += (zero,)

    def _find(self, arguments: Arguments) -> list[CallBatch]:
        located = arguments.tensors(None, self._tracker.handouts.batch_types)
        batch, _ = as_handed_out(self._tracker.handouts, located, id(self))
        if batch is not None:
            return [batch]
        trains = training.of_forward(self._models.alive())
        return [each.batch for each in self._finder.find(arguments, located, None, trains)]
