"""Weights or optimizer state that are ruined before training starts."""

import pytest
import torch
from torch import nn

from trainguard import GuardError

from ..helpers import (
    DEVICE,
    INF,
    NAN,
    VERSION,
    batches,
    compute_loss,
    finite,
    needs_torch_2,
    net,
    same,
    seen,
    state,
    train,
)


def checkpoint(key=None, value=NAN):
    model, optimizer = state(*train(batches(2)))
    if key is not None:
        optimizer["state"][0][key].view(-1)[3] = value
    return model, optimizer


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    ("key", "value"), [("exp_avg", NAN), ("exp_avg", -INF), ("exp_avg_sq", INF)]
)
def test_a_resumed_optimizer(make_guard, key, value, steps_before, sync):
    guard = make_guard(sync=sync)
    model, optimizer = train(batches(steps_before), guard)
    optimizer.load_state_dict(checkpoint(key, value)[1])
    before = state(model.embed)
    with pytest.raises(
        GuardError, match=f"optimizer's {key} of embed.weight .* new optimizer"
    ) as caught:
        train(batches(1), guard, model, optimizer)
    assert caught.value.incident.code == "non-finite-state" and same(state(model.embed), before)


def test_unguarded_a_nan_moment_ruins_the_weights():
    model, optimizer = train([])
    optimizer.load_state_dict(checkpoint("exp_avg")[1])
    assert not finite(train(batches(1), None, model, optimizer)[0])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_weights(guard, steps_before, frozen):
    model = net()
    model.embed.requires_grad_(not frozen)
    _, optimizer = train(batches(steps_before), guard, model)
    weights = checkpoint()[0]
    weights["embed.bias"][1] = NAN
    model.load_state_dict(weights)
    with pytest.raises(GuardError, match=rf"step {steps_before + 1}: embed\.bias holds NaN"):
        train(batches(3), guard, model, optimizer)
    assert guard.incidents[-1].details["parameters"] == ["embed.bias"]


def test_a_parameter_that_nothing_uses_may_hold_anything(make_guard):
    model = net()
    model.never_initialised = nn.Parameter(torch.full((2,), NAN, device=DEVICE))
    assert finite(train(batches(2), make_guard("strict"), model)[0].embed)


def test_a_sound_resume_is_bit_identical(make_guard):
    def run(guard):
        model, optimizer = train(batches(1), guard)
        for owner, saved in zip((model, optimizer), checkpoint()):
            owner.load_state_dict(saved)
        return state(*train(batches(2), guard, model, optimizer))

    assert same(run(make_guard("strict")), run(None))


@needs_torch_2
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_an_eps_that_is_zero_in_float16(make_guard, kind):
    def run(guard):
        torch.manual_seed(0)
        model = nn.Linear(6, 2).to(DEVICE).half()
        optimizer = kind(model.parameters())
        loss = lambda model, batch: model(batch[0].to(DEVICE).half()).float().mean() * 1e-3  # noqa: E731
        return train(batches(1), guard, model, optimizer, loss)[0]

    assert not finite(run(None))
    with pytest.raises(
        GuardError, match=r"eps=1e-08 rounds to zero .* weight, bias.* use autocast"
    ):
        run(make_guard())
    guard = make_guard("log")
    assert not finite(run(guard)) and seen(guard) == [("non-finite-state", "logged")]


@pytest.mark.skipif(VERSION < (2, 3), reason="GradScaler needs a GPU before torch 2.3")
def test_it_is_found_although_a_scaler_never_calls_the_optimizer(guard):
    model, scaler = guard.model(net()), torch.amp.GradScaler(DEVICE)
    model.output.bias.data[0] = NAN
    scaler.scale(compute_loss(model, batches(1)[0])).backward()
    with pytest.raises(GuardError, match=r"output\.bias holds NaN"):
        scaler.step(torch.optim.Adam(model.parameters()))
