"""An accelerator runs backward on its own thread, and checkpointing runs the loss again there."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ..helpers import (
    DEVICE,
    Calls,
    batch_of,
    batches,
    compute_loss,
    finite,
    same,
    seen,
    state,
    with_fault,
)
from ..loops import guarded, step

REENTRANT = pytest.mark.parametrize("reentrant", [False, True])


def checkpointed(model, batch, reentrant):
    anchor = torch.ones((), requires_grad=True, device=DEVICE)
    return checkpoint(lambda a: compute_loss(model, batch) * a, anchor, use_reentrant=reentrant)


@REENTRANT
def test_backward_inside_the_function(make_guard, reentrant):
    def run(guard, data):
        model, optimizer = guarded(guard)

        @guard.loss
        def training_step(batch):
            loss = checkpointed(model, batch, reentrant)
            step(optimizer, loss)
            return loss.detach()

        for batch in data:
            training_step(batch)
        return model

    assert same(
        state(run(make_guard("strict"), batches())), state(run(make_guard("off"), batches()))
    )
    guard = make_guard()
    assert finite(run(guard, [with_fault(batch_of(), "bad-token")]))
    assert seen(guard) == [("bad-token", "dropped", "batch 1 row 1")]


@REENTRANT
def test_a_bad_token_does_not_reach_the_kernel_in_a_rerun(guard, reentrant):
    model, optimizer = guarded(guard)
    batch = with_fault(with_fault(batch_of(), "bad-token"), "nan-grad", 2)
    calls = Calls()
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    step(optimizer, guard.loss(checkpointed)(model, batch, reentrant))
    assert [code for code, *_ in seen(guard)] == ["bad-token", "non-finite-grad"]
    assert len(calls) == 4 and finite(model)
