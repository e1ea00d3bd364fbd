"""One guard may serve a sweep or several folds, and one model's losses say nothing of the next."""

import pytest
import torch
from torch import nn

from ..helpers import DEVICE, batches, compute_loss, net, same, seen, state, train
from ..loops import guarded, named, plain_loss, steady_net, step

FALL = [max(0.14, 3 - n / 20) for n in range(113)]


def follow(loss, model, optimizer, values):
    for value in values:
        step(optimizer, loss(model, value))


def at_level(model, value):
    return (model.weight - model.weight.detach()).sum() + value


def scalar(guard):
    return guard.model(nn.Linear(1, 1, bias=False).to(DEVICE))


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("is_new_model", [True, False])
def test_a_stage_that_begins_at_a_high_loss_does_not_diverge(make_guard, is_new_model, sync):
    guard = make_guard(sync=sync)
    loss, model = guard.loss(at_level), scalar(guard)
    follow(loss, model, guard.optimizer(torch.optim.SGD(model.parameters(), 0.3)), FALL)
    model = scalar(guard) if is_new_model else model
    follow(loss, model, guard.optimizer(torch.optim.SGD(model.parameters(), 0.3)), [9.0] * 99)
    assert guard.summary().steps == 212 and guard.incidents == []


def test_a_later_stage_diverges_from_its_own_loss_at_its_own_rate(guard):
    loss, kept = guard.loss(at_level), []
    for rate, values in ((0.3, FALL), (0.2, [5.0, *[900.0] * 10])):
        model = scalar(guard)
        kept += model, guard.optimizer(torch.optim.SGD(model.parameters(), rate))
        follow(loss, *kept[-2:], values)
    (incident,) = guard.incidents
    assert (incident.code, incident.details["best"]) == ("divergence", 5)
    assert incident.details["rate"] == 0.2


def test_two_optimizers_of_one_loop_are_one_stage(guard):
    loss, models = guard.loss(at_level), [scalar(guard), scalar(guard)]
    first = guard.optimizer(torch.optim.SGD(models[0].parameters(), 0.3))
    follow(loss, models[0], first, [5.0])
    second = guard.optimizer(torch.optim.SGD(models[1].parameters(), 0.2))
    follow(loss, models[1], second, [900.0] * 10)
    assert [(each.code, each.details["rate"]) for each in guard.incidents] == [("divergence", 0.3)]


def test_a_finished_model_that_is_kept_in_eval_mode_does_not_train(guard):
    loss, kept = guard.loss(compute_loss), []
    for _ in range(2):
        model, optimizer = guarded(guard)
        for batch in guard.loader(batches(3)):
            step(optimizer, loss(model, batch))
        kept.append(model.eval())
    assert kept[0].output.weight.grad is not None and guard.incidents == []


def test_a_row_that_spoilt_one_models_gradients_trains_the_next(guard):
    def kink(x):
        return x + (x.abs() * (x.detach().abs().amax((1, 2), keepdim=True) < 100)).sqrt()

    data = [named("a"), named("b")] * 3
    data[1]["inputs"][1] *= 1e4
    train(data, guard, net(middle=kink), loss=plain_loss)
    assert seen(guard)[-1] == ("non-finite-grad", "dropped", "b1")
    plain, second = (train(data, each, steady_net(), loss=plain_loss) for each in (None, guard))
    assert same(state(*second), state(*plain))
