"""Legitimate set-ups that a careless guard trips on. Others are tested beside their feature."""

import pytest
import torch
from torch import nn

from .helpers import (
    DEVICE,
    INF,
    TORCH_2,
    batch_of,
    batches,
    compute_loss,
    random_states,
    same,
    state,
    train,
)
from .loops import steady_net


def with_minus_inf_parameter():
    model = steady_net()
    model.floor = nn.Parameter(torch.tensor([0.0, -INF], device=DEVICE))

    def loss(model, batch):
        return compute_loss(model, batch) * model.floor.softmax(0)[0]

    return {"data": batches(), "model": model, "loss": loss}


def float16_weights():
    if not TORCH_2:
        pytest.skip("torch 1.13 has no float16 Adam on the CPU")
    torch.manual_seed(0)
    model = nn.ParameterList([nn.Parameter(torch.randn(6).half())]).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)

    def loss(model, batch):
        return (batch[0].to(DEVICE) * model[0].float()).square().mean()

    return {"data": batches(), "model": model, "optimizer": optimizer, "loss": loss}


def frozen_and_unused_layers():
    model = steady_net()
    model.embed.requires_grad_(False)
    model.unused = nn.Linear(2, 2).to(DEVICE)
    return {"data": batches(), "model": model, "accumulate": 2}


def blank_penalty():
    def loss(model, batch):
        return compute_loss(lambda x: model(x) - torch.eye(8)[0].to(DEVICE), batch)

    return {"data": batches(), "loss": loss}


def rows_removed_in_place():
    def loss(model, batch):
        batch[:] = [part[:-1] for part in batch]
        return compute_loss(model, batch)

    return {"data": list(map(list, batches())), "loss": loss}


def gradient_penalty():
    def loss(model, batch):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs)[..., 0].sum(), inputs, create_graph=True)
        return compute_loss(model, batch) + slope.square().mean()

    return {"data": batches(), "loss": loss, "accumulate": 2}


def one_batch_for_ever():
    return {"data": [batch_of()] * 30}


def a_change_of_corpus():
    return {"data": [*batches(2), batch_of(0, (200, 150)), batch_of(1, (12,) * 9)]}


@pytest.mark.parametrize("arguments", [{"mode": "strict"}, {"sync": False}])
@pytest.mark.parametrize(
    "setup",
    [
        *(with_minus_inf_parameter, float16_weights, frozen_and_unused_layers, blank_penalty),
        *(rows_removed_in_place, gradient_penalty, one_batch_for_ever, a_change_of_corpus),
    ],
)
def test_training_is_bit_identical_with_one_line_of_advice_at_most(make_guard, setup, arguments):
    expected = state(*train(**setup())), random_states()
    guard = make_guard(**arguments)
    assert same((state(*train(guard=guard, **setup())), random_states()), expected)
    advice = {"not-log-probs": {"logged": 1}} if setup is blank_penalty else {}
    assert guard.summary().counts == advice
