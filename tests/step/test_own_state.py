"""Optimizers through which a NaN could reach the weights, or outlive its step."""

import inspect

import pytest
import torch
from torch import nn

from trainguard import GuardError

from ..helpers import (
    DEVICE,
    NAN,
    VERSION,
    batch_of,
    batches,
    compute_loss,
    finite,
    needs_torch_2,
    net,
    on_cpu,
    same,
    seen,
    state,
    train,
    with_fault,
)

BAD_GRADIENT = with_fault(batch_of(), "nan-grad")
needs_cpu_amp = pytest.mark.skipif(VERSION < (2, 4), reason="GradScaler on a CPU")


@pytest.mark.parametrize("rate", [NAN, float("inf"), (-0.5) ** 0.9, torch.tensor(NAN)])
def test_a_learning_rate_that_is_not_finite_stops_the_run_before_its_step(guard, rate):
    model, optimizer = train(batches(2), guard)
    optimizer.param_groups[0]["lr"] = rate
    with pytest.raises(GuardError, match="the learning rate is"):
        train(batches(1), guard, model, optimizer)
    assert finite(model)


@on_cpu
@needs_torch_2
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
def test_only_a_gradient_that_would_overflow_float16_moments_is_skipped(guard, kind):
    model = guard.model(nn.Linear(400, 1, bias=False).half())
    optimizer = guard.optimizer(kind(model.parameters(), 1e-3, eps=1e-4))
    for value in (1.0, 100.0, 2e4, 1.0):
        optimizer.zero_grad()
        (model.weight.float() * value).sum().backward()
        optimizer.step()
    assert all(each.isfinite().all() for each in optimizer.state[model.weight].values())
    assert seen(guard) == [("non-finite-grad", "skipped")] and guard.incidents[0].step == 3


class Ascending(torch.optim.SGD):
    """As sharpness-aware minimisation, it moves the weights before it calls its closure."""

    def step(self, closure):
        for each in self.param_groups[0]["params"]:
            each.data.add_(each.grad, alpha=0.01)
        self.zero_grad()
        closure()
        super().step()


def test_gradients_that_wait_when_a_closure_begins_are_checked(guard):
    model, loss = guard.model(net()), guard.loss(compute_loss)
    optimizer = guard.optimizer(Ascending(model.parameters(), 0.01))
    for batch in guard.loader([batch_of(), BAD_GRADIENT]):
        before = [each.clone() for each in model.parameters()]
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step(lambda batch=batch: loss(model, batch).backward())
        assert same(list(model.parameters()), before) == (batch is BAD_GRADIENT)
    assert [each[:2] for each in seen(guard)] == [("non-finite-grad", "skipped")]


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, {}
        self.zero_grad = inner.zero_grad

    def step(self):
        self.inner.step()
        for each in self.param_groups[0]["params"]:
            each.data.mul_(0.99)


@needs_torch_2
def test_the_wrapper_of_an_optimizer_that_was_found_skips_too(guard):
    model, loss = guard.model(net()), guard.loss(compute_loss)
    optimizer = Lookahead(torch.optim.SGD(model.parameters(), 0.01))
    train(batches(2), model=model, optimizer=optimizer, loss=loss)
    before = state(model)
    train([BAD_GRADIENT], model=model, optimizer=optimizer, loss=loss)
    assert same(state(model), before)


@on_cpu
@needs_cpu_amp
def test_fused_sgd_makes_no_momentum_in_a_first_step_that_overflows(guard):
    model, loss = guard.model(net()), guard.loss(compute_loss)
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True))
    scaler = torch.amp.GradScaler(DEVICE, 2.0**127, backoff_factor=2.0**-120)
    for has_stepped in (False, True):
        optimizer.zero_grad()
        scaler.scale(loss(model, batch_of()) * 100).backward()
        scaler.step(optimizer)
        scaler.update()
        assert bool(optimizer.state) == has_stepped
    assert finite(model) and scaler.get_scale() == 2.0**7


@on_cpu
@needs_cpu_amp
def test_a_scaler_with_its_own_update_keeps_its_scale_where_no_scale_helps(guard):
    class Sharded(torch.amp.GradScaler):
        update = inspect.unwrap(torch.amp.GradScaler.update)

    model, loss, scaler = guard.model(net()), guard.loss(compute_loss), Sharded("cpu", 1024.0)
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01))
    for batch in guard.loader([*batches(6), BAD_GRADIENT]):
        optimizer.zero_grad()
        scaler.scale(loss(model, batch)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 1024 and "update" not in vars(scaler)
