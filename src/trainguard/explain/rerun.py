"""The one way to run a call again. Tracing, halving and retrying all come through here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import tree
from ..compat.autograd import unseen_by_checkpointing
from ..compat.devices import in_process_group, rnn_dropout_untouched, world_size
from ..effects.outlets import muted
from ..parallel import ddp, fsdp
from ..reach import within_reach
from ..watch.loss.arguments import with_copies
from ..watch.loss.call import Call
from ..watch.loss.results import find_losses
from ..watch.loss.running import standing_in
from .iterators import is_iterator, iterators_barred
from .model_state import ModelState
from .resized import any_size
from .side_effects import SideEffects


class CannotRetry(Exception):
    """Its text says why, and follows the word "since"."""


def require_repeatable(call: Call) -> None:
    why_not = why_not_again(call) or (call.ddp_passes and call.ddp_passes.why_not_again)
    if why_not:
        raise CannotRetry(why_not)


def why_not_again(call: Call) -> str | None:
    """The reason follows the word "since"."""
    if call.function is None:
        return "the function was given the model's outputs"
    if call.random_state is None:
        return "its random state was not kept"
    if any(map(is_iterator, within_reach(call.function, call.kept.values()))):
        return "the function may take something from an iterator"
    if call.overwritten:
        return f"the function has changed {call.overwritten}"
    if call.plan.models and not call.models():
        return "other threads train too, and the function's arguments do not show its model"
    # FSDP follows the order of the passes, so even one that is abandoned would upset it.
    if in_process_group() and fsdp.is_sharded(call.all_modules()):
        return "FSDP and ZeRO 3 cannot repeat a pass on one rank"
    return None


def rewind(call: Call) -> None:
    """Put the models and the random streams back to where the call found them."""
    if call.model_state is not None:
        call.model_state.restore()
    else:
        take_back_statistics(call)
    if call.random_state is not None:
        call.random_state.restore()


def take_back_statistics(call: Call) -> None:
    if owns_buffer_changes(call):
        call.plan.models.statistics.restore(call.statistics)


def owns_buffer_changes(call: Call) -> bool:
    """BatchNorm in evaluation changes nothing, and what DDP has just sent from rank 0 must stay."""
    parts = (part for module in call.all_modules() for part in module.modules())
    has_others = call.plan.models.statistics.has_others
    return world_size() == 1 or has_others or any(part.training for part in parts)


def side_effects_of(call: Call) -> SideEffects:
    roots, models = call.roots(call.function, call.kept), call.all_modules()
    return SideEffects(roots, models, call.plan.habits, call.before)


def run_again(call: Call) -> Any:
    """Call the function as it was called. It gets its own batches, since it may change them."""
    if call.function is None:
        raise LookupError("this call was not kept")
    paths = dict.fromkeys([*call.copied, *(batch.path for batch in call.batches if batch.path)])
    given = with_copies(call.kept, paths, tree.clone)
    with ExitStack() as stack:
        stack.enter_context(any_size(call))
        stack.enter_context(torch.set_grad_enabled(call.grad_enabled))
        for kind, dtype in call.autocast:
            stack.enter_context(torch.autocast(kind, dtype))
        return call.function(*given.args, **given.kwargs)


@contextmanager
def trial(
    call: Call,
    around_forward: AbstractContextManager[Any] | None = None,
    undo: Callable[[], object] | None = None,
    on_result: Callable[[Any], object] = id,
    rewinds: bool = True,
) -> Iterator[list[Tensor]]:
    """Run the call again so that no model, random stream, optimizer or other rank can notice.

    It gives the second run's losses, on which the block may run a backward pass.
    `undo` is called first at its end, for those who make many trials with one `SideEffects`.
    Unless it `rewinds`, the function's own counters go on from where the first run left them.
    It raises `BackwardInRerun` or `CollectiveRefused` where the function would leave a trace.
    """
    again, modules = call.again(), call.all_modules()
    again.is_trial = True
    parameters = [parameter for module in modules for parameter in module.parameters()]
    with ExitStack() as stack:
        present = ModelState(modules)
        stack.callback(present.restore)
        if call.model_state is not None:
            call.model_state.restore()
        stack.callback(undo or side_effects_of(call).undo)
        if call.before is not None and rewinds:
            call.before.restore()
        present.lend_copies()
        if call.random_state is not None:
            stack.enter_context(call.random_state.borrowed())
        stack.enter_context(rnn_dropout_untouched(modules))
        stack.enter_context(standing_in(again))
        stack.enter_context(unseen_by_checkpointing())
        # The function may clear the gradients itself, and then it must find none to clear.
        with (
            gradients_set_aside(parameters),
            ddp.bypassed(),
            muted(),
            iterators_barred(call.roots(call.function, call.kept)),
            around_forward or nullcontext(),
        ):
            result = run_again(again)
        on_result(result)
        losses = [loss for _, loss in find_losses(result)]
        del result
        again.may_run_backward = True
        try:
            yield losses
        finally:
            again.release()


@contextmanager
def gradients_set_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    saved = [(leaf, leaf.grad) for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, gradient in saved:
            leaf.grad = gradient
