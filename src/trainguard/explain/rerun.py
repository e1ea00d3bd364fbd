"""The one way to run a call again. Tracing, halving and retrying all come through here."""

from __future__ import annotations

import inspect
import io
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from .. import compat, tree
from ..parallel import ddp, fsdp
from ..watch.loss.arguments import with_batches_copied
from ..watch.loss.call import Call
from ..watch.loss.results import find_losses
from ..watch.loss.running import standing_in
from .model_state import ModelState


def why_not_again(call: Call) -> str | None:
    """The reason follows the word "since"."""
    if call.function is None:
        return "the function was given the model's outputs"
    if call.random_state is None:
        return "its random state was not kept"
    if _may_advance_iterator(call):
        return "the function may take something from an iterator"
    if call.plan.models and not call.models():
        return "other threads train too, and the function's arguments do not show its model"
    # FSDP follows the order of the passes, so even one that is abandoned would upset it.
    if compat.in_process_group() and fsdp.is_sharded([*call.models(), *call.modules()]):
        return "FSDP cannot repeat a pass on one rank"
    return None


def _may_advance_iterator(call: Call) -> bool:
    """Looks at the arguments, and at the variables and attributes that the function names."""
    function = inspect.unwrap(getattr(call.function, "forward", call.function))  # type: ignore[arg-type]
    values = [value for _, value in call.kept.each()]
    if inspect.isfunction(function) or inspect.ismethod(function):
        with suppress(ValueError):
            values += inspect.getclosurevars(function).nonlocals.values()
        owners = [*values, getattr(function, "__self__", None)]
        tables = [
            getattr(function, "__globals__", {}),
            *(getattr(each, "__dict__", {}) for each in owners),
        ]
        values += [table.get(name) for table in tables for name in function.__code__.co_names]
    # An open file is an iterator too, and is there to be written to.
    return any(isinstance(each, Iterator) and not isinstance(each, io.IOBase) for each in values)


def rewind(call: Call) -> None:
    """Put the models and the random streams back to where the call found them."""
    if call.model_state is not None:
        call.model_state.restore()
    if call.random_state is not None:
        call.random_state.restore()


def run_again(call: Call) -> Any:
    """Call the function as it was called. It gets its own batches, since it may change them."""
    if call.function is None:
        raise LookupError("this call was not kept")
    given = with_batches_copied(call.kept, call.batches, tree.clone)
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(call.grad_enabled))
        for kind, dtype in call.autocast:
            stack.enter_context(torch.autocast(kind, dtype))
        return call.function(*given.args, **given.kwargs)


@contextmanager
def trial(
    call: Call, around_forward: AbstractContextManager[Any] | None = None
) -> Iterator[list[Tensor]]:
    """Run the call again so that no model, random stream, optimizer or other rank can notice.

    It gives the second run's losses, on which the block may run a backward pass.
    It raises `BackwardInRerun` or `CollectiveRefused` where the function would leave a trace.
    """
    again, modules = call.again(), [*call.models(), *call.modules()]
    again.is_trial = True
    parameters = [parameter for module in modules for parameter in module.parameters()]
    with ExitStack() as stack:
        present = ModelState(modules)
        stack.callback(present.restore)
        if call.model_state is not None:
            call.model_state.restore()
        present.lend_copies()
        if call.random_state is not None:
            stack.enter_context(call.random_state.borrowed())
        stack.enter_context(standing_in(again))
        stack.enter_context(compat.unseen_by_checkpointing())
        # The function may clear the gradients itself, and then it must find none to clear.
        with gradients_set_aside(parameters), ddp.bypassed(), around_forward or nullcontext():
            losses = [loss for _, loss in find_losses(run_again(again))]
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
