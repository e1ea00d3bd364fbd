"""Buffers beside BatchNorm's, and modules beside the guarded one."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from benchmarks.counting import OpCounter

from ..hazards import Codebook
from ..helpers import (
    DEVICE,
    INF,
    NAN,
    batch_of,
    batches,
    compute_loss,
    finite,
    net,
    on_cpu,
    run_python,
    same,
    seen,
    state,
    train,
    with_fault,
)

WAYS = ["in place", "data", "replaced"]


def steady(middle):
    model = net(middle=middle)
    model.dropout.p = 0.0
    return model


@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.skips
def test_a_skipped_batch_leaves_a_codebook_as_it_was(guard, way, at):
    data = batches(4)
    spoilt = [*data[:at], with_fault(batch_of(9), "nan-loss"), *data[at:]]
    guarded, _ = train(spoilt, guard, steady(Codebook(way)))
    assert same(state(guarded), state(train(data, model=steady(Codebook(way)))[0]))
    assert [each[0] for each in seen(guard)] == ["non-finite-loss"]


@pytest.mark.parametrize("at", [0, 1, 3])
def test_an_observer_that_begins_at_infinity_is_no_fault_and_is_protected(guard, at):
    data = batches(5)
    data[at] = with_fault(data[at], "nan-loss")
    model, _ = train(data, guard, steady(Codebook("observed", INF)))
    assert finite(model) and [each[0] for each in seen(guard)] == ["non-finite-loss"]


@pytest.mark.parametrize("way", ["in place", "replaced"])
def test_a_buffer_that_begins_to_change_later_is_protected_from_its_second_change(guard, way):
    model, loss = guard.model(steady(Codebook(way))), guard.loss(compute_loss)
    model.middle.eval()
    train(batches(3), model=model, loss=loss)
    model.middle.train()
    train([batch_of(), with_fault(batch_of(), "nan-loss")], model=model, loss=loss)
    assert finite(model) and model.middle.average.any()


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", None)

    def forward(self, x):
        self.table = torch.full((x.shape[1],), -INF, device=x.device)
        return x


def test_a_cache_that_is_rebuilt_in_each_pass_is_left_alone(guard):
    data = [batch_of(n, (24 + 2 * (n // 2), 20)) for n in range(8)]
    guarded, _ = train(data, guard, steady(Cache()))
    assert same(state(guarded), state(train(data, model=steady(Cache()))[0])) and not seen(guard)


@on_cpu
def test_a_codebook_adds_no_op_of_the_guards(make_guard):
    def ops(middle, guard):
        model, loss = steady(middle), guard.loss(compute_loss) if guard else compute_loss
        train(batches(4), model=guard.model(model) if guard else model, loss=loss)
        with OpCounter() as counter:
            loss(model, batch_of())
        return counter.total

    added = [ops(make(), make_guard()) - ops(make(), None) for make in (nn.Identity, codebook)]
    assert added[0] == added[1]


def codebook():
    return Codebook("data")


@pytest.mark.skips
def test_a_teacher_among_the_arguments_is_protected_and_not_kept(guard):
    model = guard.model(net())
    teacher = copy.deepcopy(model).to(DEVICE)
    loss = guard.loss(lambda m, t, batch: compute_loss(m, batch) + compute_loss(t, batch).detach())
    loss(model, teacher, with_fault(batch_of(), "nan-loss")).backward()
    assert finite(teacher) and teacher.norm.num_batches_tracked == 0
    loss(model, model, batch_of()).backward()
    reference = weakref.ref(teacher)
    del teacher
    gc.collect()
    assert reference() is None


class Initialises(nn.Module):
    """Fills its buffer in its first pass, and remembers that in an attribute or in a buffer."""

    def __init__(self, value, flag):
        super().__init__()
        self.value = value
        self.register_buffer("table", torch.zeros(3))
        self.register_buffer("done", torch.tensor(False)) if flag else setattr(self, "done", False)

    def forward(self, x):
        if not self.done:
            self.table[0] = self.value
            self.done |= True
        return x


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("fault", [None, "nan-loss", "nan-grad"])
@pytest.mark.parametrize("value", [1.0, -INF, INF])
def test_what_a_first_pass_fills_in_ends_up_filled(make_guard, value, fault, flag, sync):
    guard, first = make_guard(sync=sync), with_fault(batch_of(), fault) if fault else batch_of()
    model, _ = train([first, *batches(3)], guard, steady(Initialises(value, flag)))
    guard.summary()
    assert model.middle.table.tolist() == [value, 0, 0] and len(seen(guard)) == bool(fault)


class Streams(nn.Module):
    """Its cache is a view of an activation, and its queue has a pointer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(4, 1, 8))
        self.register_buffer("pointer", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        earlier, self.cache = self.cache, x[:, -1:].detach()
        self.pointer += 1
        return x + earlier


@pytest.mark.parametrize("at", [0, 3])
def test_a_cache_and_a_pointer_go_back_too(guard, at):
    data = batches(5)
    spoilt = [*data[:at], with_fault(batch_of(9), "nan-loss"), *data[at:]]
    guarded, _ = train(spoilt, guard, steady(Streams()))
    assert same(state(guarded), state(train(data, model=steady(Streams()))[0]))


@on_cpu
@pytest.mark.parametrize("at", [0, 1, 4])
def test_torchs_own_observer_for_each_channel_stays_finite(guard, at):
    observer, data = torch.ao.quantization.MovingAveragePerChannelMinMaxObserver, batches(6)
    data[at] = with_fault(data[at], "nan-loss")
    model, _ = train(data, guard, steady(observer(ch_axis=2)))
    assert finite(model) and model.middle.min_val.shape == (8,) and len(seen(guard)) == 1


@on_cpu
def test_a_guard_that_is_never_closed_exits_quietly():
    code = "import trainguard; from tests.helpers import *; g = trainguard.Guard(); m = net()"
    done = run_python("-c", f"{code}; g.loss(compute_loss)(g.model(m), batch_of())")
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)


class Centre(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.register_buffer("mean", first)

    def update(self, x):
        now = x.detach().mean()
        self.mean = now if self.mean is None else 0.9 * self.mean + 0.1 * now

    def forward(self, x):
        self.update(x)
        return x - self.mean


@pytest.mark.skips
def test_a_criterion_that_is_no_argument_is_protected(guard):
    centre = Centre(torch.zeros(())).to(DEVICE)
    data = [batch_of(), with_fault(batch_of(), "nan-loss"), batch_of()]
    train(data, guard, loss=lambda model, batch: compute_loss(lambda x: centre(model(x)), batch))
    assert finite(centre) and guard.summary().lost == 4


@pytest.mark.skips
def test_an_empty_buffer_is_not_filled_from_a_bad_first_batch(guard):
    model, _ = train(
        [with_fault(batch_of(), "nan-loss"), *batches(2)], guard, net(middle=Centre(None))
    )
    assert finite(model) and guard.summary().lost == 4


def test_a_buffer_that_the_loop_updates_between_calls_recovers(guard):
    centre = Centre(torch.zeros(()))
    centre.forward = lambda x: x - centre.mean
    model, loss = guard.model(net(middle=centre)), guard.loss(compute_loss)
    for number, batch in enumerate(batches(7)):
        loss(model, batch)
        centre.update(torch.full((2,), NAN if number == 3 else 1.0).to(DEVICE))
    assert finite(model) and guard.summary().lost == 4


class WritesThroughData(nn.Module):
    """As EnCodec updates its codebook."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.zeros(8))

    def forward(self, x):
        self.codes.data.mul_(0.9).add_(x.detach().mean((0, 1)), alpha=0.1)
        return x - self.codes


@pytest.mark.parametrize("has_critic", [False, True])
def test_a_write_through_data_outside_the_loss_function_keeps_no_nan(guard, has_critic):
    model = guard.model(net(norm=False, middle=WritesThroughData()))
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.1))
    criterion = guard.loss(lambda scores: scores.square().mean())
    critic = guard.loss(lambda scores: scores.mean())
    for number, batch in enumerate(guard.loader(batches(6))):
        scores = model(batch[0] * (NAN if number == 2 else 1))
        if has_critic:
            critic(scores.detach().requires_grad_()).backward()
        criterion(scores).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert finite(model) and guard.summary().lost == 4


def test_a_teacher_that_the_function_only_names_keeps_the_update_of_a_repaired_step(guard):
    def run(guard, second):
        teacher = net().requires_grad_(False)

        def loss(model, batch):
            teacher(batch[0])
            return compute_loss(model, batch)

        return state(teacher, *train([batch_of(0), second, batch_of(2)], guard, loss=loss))

    rest = tuple(part[[0, 2, 3]] for part in batch_of(1))
    assert same(run(guard, with_fault(batch_of(1), "nan-loss")), run(None, rest))


def test_a_buffer_that_is_found_in_a_bad_pass_resets_no_other(guard):
    model = guard.model(net(norm=False, middle=WritesThroughData()))
    critic = guard.model(nn.utils.spectral_norm(nn.Linear(8, 2)).to(DEVICE))
    criterion = guard.loss(lambda critic, scores: critic(scores).mean())
    for number, batch in enumerate(guard.loader(batches(4))):
        criterion(critic, model(batch[0] * (NAN if number == 1 else 1))).backward()
    assert critic.weight_u.norm().item() == pytest.approx(1) and guard.summary().lost == 4
