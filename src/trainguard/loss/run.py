"""One call of a guarded loss function, and what is in place while that function runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..device import any_of
from ..progress import LOSS, Activity
from ..step.accumulation import MicroBatch
from ..step.backward import Attachments
from ..tracker import candidate_ids
from . import call as calls
from .call import LossCall
from .guard import LossGuard
from .inputs import Prepared
from .recovery import Start
from .saved import SavedCall


@dataclass
class Run:
    """One call, from its arguments to its result. The decorator and its retries assign to it."""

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


def enter(guard: LossGuard, run: Run) -> None:
    names = functools.partial(candidate_ids, run.saved.batches)
    run.outer_activity = guard.reporter.enter_phase(LOSS, names)
    if run.start is not None:
        run.start.passes.start_attempt()
    guard.models.enter_loss(run.saved.batches, run.saved.dump)
    guard.steps.enter_call(functools.partial(_so_far, run))
    if run.dummy:
        # The function may run its own backward pass, as under manual optimization.
        modules = (*guard.models, *run.saved.modules())
        run.attached.zero_gradients({p for module in modules for p in module.parameters()})
    calls.start(run.call)


def leave(guard: LossGuard, run: Run) -> None:
    calls.stop(run.call)
    run.attached.end()
    run.stepped = guard.steps.leave_call()
    run.model_inputs = guard.models.leave_loss()
    if run.start is not None:
        run.start.passes.end_attempt()
    guard.reporter.progress.leave(run.outer_activity)


def _so_far(run: Run) -> MicroBatch:
    """For an optimizer that steps before the function has returned."""
    masks = (each.left_out for each in run.call.row_losses)
    masked = any_of([run.dummy, *(mask.any() for mask in masks if mask is not None)])
    return run.micro_batch._replace(grad_masked=masked)
