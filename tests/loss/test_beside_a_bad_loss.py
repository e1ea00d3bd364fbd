"""What shares a call, a result or a backward pass with a bad loss or a bad row."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from trainguard import GuardError, Limits
from trainguard.compat.versions import TORCH_2

from ..helpers import (
    DEVICE,
    batch_of,
    batches,
    compute_loss,
    on_cpu,
    quarantine,
    same,
    seen,
    train,
    with_fault,
)
from ..loops import steady_net

BAD = with_fault(batch_of(1), "nan-loss")


@on_cpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.skips
def test_a_good_loss_that_is_added_to_a_bad_one_trains_as_it_would_alone(guard, order, autocast):
    def gradients(model, loss, data):
        with torch.autocast(DEVICE, enabled=autocast):
            total = sum(loss(model, batch) for batch in data)
        total.backward()
        return [each.grad for each in model.parameters()]

    both = gradients(
        guard.model(steady_net()), guard.loss(compute_loss), [batch_of(), BAD][::order]
    )
    assert same(both, gradients(steady_net(), compute_loss, [batch_of()]))
    assert len(guard.incidents) == 1 and guard.summary().lost == 4


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.skips
def test_and_so_it_does_under_reentrant_checkpointing(guard, order):
    def checkpointed(model, batch):
        one = torch.ones((), requires_grad=True, device=DEVICE)
        return checkpoint(lambda x: compute_loss(model, batch) * x, one, use_reentrant=True)

    model, alone, loss = guard.model(steady_net()), steady_net(), guard.loss(checkpointed)
    sum(loss(model, batch) for batch in [batch_of(), BAD][::order]).backward()
    checkpointed(alone, batch_of()).backward()
    assert same(*([each.grad for each in owner.parameters()] for owner in (model, alone)))


@pytest.mark.skips
def test_a_penalty_that_is_added_to_a_bad_loss_does_not_train_alone(guard):
    model = guard.model(steady_net())
    (guard.loss(compute_loss)(model, BAD) + model.output.weight.square().sum()).backward()
    assert not any(each.grad.any() for each in model.parameters())


@pytest.mark.skips
@pytest.mark.skipif(not TORCH_2, reason="torch 1.13 takes such a gradient before its hooks")
def test_a_skipped_loss_has_a_finite_gradient_at_an_output(guard):
    @guard.loss
    def loss(model, batch):
        output = model(batch[0])
        return (output * torch.tensor(float("nan"))).mean(), output

    skipped, output = loss(guard.model(steady_net()), batch_of())
    assert not torch.autograd.grad(skipped, [output])[0].any()


@pytest.mark.skips
def test_the_numbers_beside_a_skipped_loss_are_finite(guard):
    def loss(model, batch):
        value = compute_loss(model, batch)
        return value, {"loss": value.item(), "detached": value.detach(), "frames": 7}, value.item()

    _, info, number = guard.loss(loss)(guard.model(steady_net()), BAD)
    assert (info, number) == ({"loss": 0.0, "detached": 0.0, "frames": 7}, 0.0)


@pytest.mark.parametrize("has_main_loss", [True, False])
def test_rows_that_train_by_another_loss_spend_no_budget(make_guard, has_main_loss):
    def loss(model, batch):
        too_short = with_fault(batch, "all-unalignable")
        other = compute_loss(model, too_short, zero_infinity=True)
        return other + compute_loss(model, batch) if has_main_loss else other

    guard = make_guard(limits=Limits(max_lost_batches=3))
    if has_main_loss:
        train(batches(6), guard, loss=loss)
        assert not guard.summary().lost and not quarantine(guard)
    else:
        with pytest.raises(GuardError, match="3 batches in a row"):
            train(batches(6), guard, loss=loss)
    assert seen(guard)[0][0] == "unalignable"


def test_a_vector_of_totals_beside_a_skipped_loss_is_finite(guard):
    @guard.loss
    def with_totals(model, batch):
        loss = compute_loss(model, batch) * torch.nan
        return loss, torch.stack([loss.detach(), loss.new_tensor(4)])

    assert with_totals(guard.model(steady_net()), batch_of())[1].tolist() == [0, 4]
