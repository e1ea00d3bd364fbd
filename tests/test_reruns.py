"""A rerun leaves no trace. Where that cannot be ensured, there is none."""

import gc
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from .helpers import (
    VERSION,
    batch_of,
    batches,
    compute_loss,
    finite,
    net,
    same,
    seen,
    state,
    train,
    with_fault,
)
from .loops import Marked, collector_off

BAD_LOSS, BAD_GRADIENT = (with_fault(batch_of(), each) for each in ("nan-loss", "nan-grad"))


@pytest.mark.skipif(VERSION < (2, 1), reason="hooks after accumulation came with torch 2.1")
@pytest.mark.parametrize("reentrant", [False, True])
def test_no_optimizer_in_a_gradient_hook_steps(guard, reentrant):
    def loss(model, batch):
        one = torch.ones((), requires_grad=True)
        return checkpoint(lambda x: compute_loss(model, batch) * x, one, use_reentrant=reentrant)

    model, loss, fired = guard.model(net(norm=False)), guard.loss(loss), []
    optimizers = {p: guard.optimizer(torch.optim.Adam([p])) for p in model.parameters()}

    def step(parameter):
        fired.append(parameter)
        optimizers[parameter].step()
        parameter.grad = None

    for each in model.parameters():
        each.register_post_accumulate_grad_hook(step)
    for batch in guard.loader([batch_of(), BAD_GRADIENT, batch_of()]):
        loss(model, batch).backward()
    assert finite(model) and len(fired) == 3 * len(optimizers)


def by_argument(data):
    return lambda model, data: compute_loss(model, next(data)), (data,)


def by_closure(data):
    return lambda model: compute_loss(model, next(data)), ()


def by_attribute(data):
    class Task:
        def loss(self, model):
            return compute_loss(model, next(self.data))

    task = Task()
    task.data = data
    return task.loss, ()


def by_another_function(data):
    take = data.__next__
    return lambda model: compute_loss(model, take()), ()


@pytest.mark.parametrize("way", [by_argument, by_closure, by_attribute, by_another_function])
def test_no_batch_is_taken_from_an_iterator(guard, way):
    data = [BAD_LOSS, *batches(2)]
    data = iter(guard.loader(data) if way is by_another_function else data)
    model, (loss, arguments) = guard.model(net()), way(data)
    guard.loss(loss)(model, *arguments).backward()
    assert len(list(data)) == 2 and [each[0] for each in seen(guard)] == ["non-finite-loss"]


@pytest.mark.parametrize("is_given", [True, False])
def test_the_model_of_another_thread_is_left_alone(guard, is_given):
    own, other, calls = guard.model(net()), guard.model(net()), []

    def loss(batch, *given):
        calls.append(all(each.grad is not None for each in own.parameters()))
        return compute_loss(other, batch)

    guard.loss(compute_loss)(own, batch_of()).backward()
    thread = threading.Thread(target=guard.loss(loss), args=(BAD_LOSS, *[other] * is_given))
    thread.start()
    thread.join()
    assert calls == [True] * (1 + is_given)


def test_an_interrupt_leaves_the_statistics_as_they_were(guard):
    def loss(model, batch):
        calls.append(compute_loss(model, batch))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls[-1]

    model, calls = guard.model(net()), []
    before = state(model)
    with pytest.raises(KeyboardInterrupt):
        guard.loss(loss)(model, BAD_LOSS)
    assert same(state(model), before)


def test_a_repaired_exception_frees_its_graph_at_once(make_guard):
    def loss(model, batch):
        hidden = model(batch[0])
        return compute_loss(lambda _: hidden, batch)

    gc.collect()
    marked, guard = Marked(), make_guard(overrides={"exception": "repair"})
    with collector_off():
        train(
            [batch_of(), with_fault(batch_of(), "exception")], guard, net(middle=marked), loss=loss
        )
        assert marked.alive() == 0 and seen(guard)[0][:2] == ("exception", "dropped")


def test_a_buffer_that_the_first_graph_holds_is_not_written_to(guard):
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(()))

        def forward(self, x):
            return x * self.gain.add_(1)

    model, _ = train([batch_of(), BAD_LOSS, batch_of()], guard, net(middle=Counts()))
    assert model.middle.gain == 3 and "cause" in guard.incidents[0].details
