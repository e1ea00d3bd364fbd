"""Where no loss is guarded, each forward pass of a guarded model marks a micro-batch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import tree
from ..incidents.reporter import Reporter
from ..model.guard import ModelGuard
from ..step.accumulation import MicroBatch, next_order
from ..step.backward import BackwardPass
from ..step.guard import StepGuard
from ..step.optimizers import Optimizers
from ..tracker import CallBatch, certain_utterances
from .arguments import Arguments
from .finder import BatchFinder


class ForwardPasses:
    def __init__(
        self, reporter: Reporter, models: ModelGuard, steps: StepGuard, optimizers: Optimizers
    ) -> None:
        self._reporter, self._tracker = reporter, reporter.tracker
        self._models, self._steps, self._optimizers = models, steps, optimizers
        self._finder = BatchFinder(reporter.tracker, None)
        # By the `id` of the model, since one guarded model may run inside another.
        self._running: dict[int, MicroBatch] = {}

    def before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> Sequence[CallBatch]:
        if self._steps.passes.under_way():
            # Checkpointing is running the model again.
            return ()
        batches: list[CallBatch] = []
        with self._reporter.log.survives("find the batch of a forward pass"):
            training = torch.is_grad_enabled() and self._models.training()
            arguments = Arguments(args, kwargs)
            located = arguments.tensors(None, self._tracker.handouts.batch_types)
            found = self._finder.find(arguments, located, None, training)
            batches = [each.batch for each in found]
            for batch in batches:
                self._tracker.computed(batch, id(self._finder), None)
                self._tracker.place(batch.info)
                self._reporter.note_in_flight(batch.info, certain_utterances(batches))
        if torch.is_grad_enabled():
            before = self._models.statistics.before_forward()
            self._running[id(model)] = MicroBatch(batches, next_order(), before)
        return batches

    def after_forward(self, model: nn.Module, output: Any) -> None:
        micro_batch = self._running.pop(id(model), None)
        if micro_batch is not None:
            outputs = [tensor for _, tensor in tree.find_tensors(output) if tensor.grad_fn]
            self._steps.passes.on_backward(outputs, partial(self._on_backward, micro_batch))

    def _on_backward(self, micro_batch: MicroBatch, running: BackwardPass) -> None:
        self._optimizers.warn_if_blind()
        self._steps.add(micro_batch, running)
