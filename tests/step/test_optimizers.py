import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainguard import GuardError

from ..helpers import (
    DEVICE,
    NAN,
    TORCH_2,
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
from ..loops import steady_net

NAN_LOSS, NAN_GRAD = (with_fault(batch_of(), fault) for fault in ("nan-loss", "nan-grad"))
FUSED = pytest.param(True, marks=needs_torch_2)


def adam(model, fused=False):
    return torch.optim.Adam(model.parameters(), 0.01, **({"fused": True} if fused else {}))


@pytest.mark.parametrize("value", [NAN, 1e30])
@pytest.mark.parametrize("fused", [False, FUSED])
def test_the_parameters_are_named(guard, value, fused):
    model = steady_net()
    model, optimizer = train(batches(1), guard, model, adam(model, fused))
    before = state(model, optimizer)
    for parameter in (model.embed.bias, model.output.weight):
        parameter.register_hook(lambda gradient: torch.full_like(gradient, value))
    train(batches(1), guard, model, optimizer)
    assert same(state(model, optimizer), before)
    assert sorted(guard.incidents[0].details["parameters"]) == ["embed.bias", "output.weight"]
    assert "output.weight" in guard.incidents[0].message and guard.summary().lost == 4


@needs_torch_2
@pytest.mark.parametrize("loss_too", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_the_optimizer_is_adopted(guard, loss_too, first):
    data = [NAN_GRAD, *batches(2)] if first else [*batches(2), NAN_GRAD]
    loss = guard.loss(compute_loss) if loss_too else compute_loss
    actual = train(data, model=guard.model(steady_net()), loss=loss)
    assert same(state(*actual), state(*train(batches(2), model=steady_net())))
    assert [(i.code, i.step) for i in guard.incidents] == [("non-finite-grad", 1 if first else 3)]


@needs_torch_2
def test_other_optimizers_are_left_alone(guard):
    guarded = guard.model(net())
    model, optimizer = train([NAN_GRAD])
    assert not finite(model) and "step" not in vars(optimizer) and finite(guarded)


@pytest.mark.skipif(TORCH_2, reason="is about torch 1.13")
def test_old_torch_says_once_that_it_cannot_adopt(guard, caplog):
    train(batches(2), model=guard.model(net()), loss=guard.loss(compute_loss))
    assert caplog.text.count("guard.optimizer(optimizer)") == 1


def test_statistics_are_checked_at_the_step_if_no_loss_is_guarded(guard):
    model = guard.model(net())
    train([with_fault(batch_of(), "huge")], model=model, optimizer=guard.optimizer(adam(model)))
    assert finite(model) and seen(guard) == [("non-finite-buffer", "repaired")]


@pytest.mark.skips
def test_a_bad_micro_batch_costs_only_itself(guard):
    actual = train([batch_of(0), NAN_LOSS, batch_of(1)], guard, steady_net(), accumulate=3)
    assert same(state(*actual), state(*train(batches(2), model=steady_net(), accumulate=2)))


def test_a_skipped_step_goes_back_to_before_its_first_micro_batch(guard):
    actual = train([*batches(3), NAN_GRAD], guard, steady_net(), accumulate=2)
    assert same(state(*actual), state(*train(batches(2), model=steady_net(), accumulate=2)))
    assert guard.summary().lost == 8


@pytest.mark.parametrize("sync", [True, False])
def test_an_honest_zero_gradient_still_steps(make_guard, sync):
    def loss(model, batch):
        return compute_loss(model, batch) * (batch[1][0] != 30)

    data = [batch_of(), batch_of(1, (30, 20))]
    guard = make_guard(sync=sync)
    assert same(state(*train(data, guard, loss=loss)), state(*train(data, loss=loss)))
    assert same(
        state(*train(data, make_guard("strict"), loss=loss)), state(*train(data, loss=loss))
    )


@pytest.mark.parametrize(
    "kind",
    [
        "adam",
        "lbfgs",
        pytest.param("fused", marks=needs_torch_2),
        pytest.param("adopted", marks=needs_torch_2),
    ],
)
@pytest.mark.skips
def test_closures(make_guard, kind):
    def run(data, guard=None):
        model, loss = steady_net(), compute_loss
        optimizer = adam(model, kind == "fused")
        if kind == "lbfgs":
            optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
        if guard:
            guard.model(model)
            loss, data = guard.loss(loss), guard.loader(data)
            optimizer = optimizer if kind == "adopted" else guard.optimizer(optimizer)
        for batch in data:

            def closure(batch=batch):
                optimizer.zero_grad()
                value = loss(model, batch)
                value.backward()
                return value

            assert optimizer.step(closure=closure).isfinite()
        return state(model)

    expected = run(batches(2))
    assert same(run(batches(2), make_guard("strict")), expected)
    assert same(
        run([NAN_GRAD, batch_of(0), NAN_GRAD, NAN_LOSS, batch_of(1)], make_guard()), expected
    )


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_schedulers_run_on_and_do_not_warn(guard, scheduler_first):
    model = net()
    optimizer = adam(model) if scheduler_first else guard.optimizer(adam(model))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for batch in (NAN_GRAD, batch_of()):
            train([batch], guard, model, optimizer)
            scheduler.step()
    assert finite(model) and optimizer.param_groups[0]["lr"] == 0.0025
    guard.close()
    assert not finite(train([NAN_GRAD], None, model, optimizer)[0])


class Noam:
    def __init__(self, model):
        self.optimizer, self.steps = adam(model), 0

    def step(self):
        self.steps += 1
        self.optimizer.step()

    def zero_grad(self):
        self.optimizer.zero_grad()

    def state_dict(self):
        return {"steps": self.steps, "inner": self.optimizer.state_dict()}


class NoamThatSavesAll(Noam):
    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}


def test_a_wrapper_that_is_no_optimizer(guard):
    def run(data, guard=None):
        model = steady_net()
        return train(data, guard, model, Noam(model))

    model, wrapper = run([batch_of(0), NAN_GRAD, batch_of(1)], guard)
    assert same(state(model, wrapper), state(*run(batches(2)))) and len(guard.incidents) == 1
    for twin in (copy.deepcopy(wrapper), pickle.loads(pickle.dumps(wrapper))):
        twin.step()
        assert (twin.steps, wrapper.steps) == (3, 2)


def test_the_guard_stays_out_of_a_wrappers_checkpoint(guard):
    model = net()
    _, wrapper = train([NAN_GRAD], guard, model, NoamThatSavesAll(model))
    assert finite(model) and list(wrapper.state_dict()) == ["steps"]


@on_cpu
def test_something_that_is_no_optimizer(guard):
    with pytest.raises(GuardError, match="cannot find the parameters of a Net"):
        guard.optimizer(net())


@pytest.mark.skips
def test_several_optimizers(guard):
    def run(data, guard=None):
        model, loss = steady_net(), compute_loss
        optimizers = [adam(model.embed), torch.optim.SGD(model.output.parameters(), 0.1, 0.9)]
        if guard:
            guard.model(model), [guard.optimizer(each) for each in optimizers]
            loss = guard.loss(loss)
        for batch in data:
            loss(model, batch).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return state(model, *optimizers)

    assert same(run([batch_of(0), NAN_LOSS, NAN_GRAD, batch_of(1)], guard), run(batches(2)))
    assert (guard.summary().steps, guard.summary().lost) == (4, 8)


@pytest.mark.parametrize("sync", [True, False])
@on_cpu
def test_sparse_half_and_strided_gradients(make_guard, sync):
    guard = make_guard(sync=sync)
    table, conv = (
        nn.Embedding(5, 2, sparse=True),
        nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last),
    )
    half = nn.Parameter(torch.ones(400, dtype=torch.bfloat16))
    optimizer = guard.optimizer(torch.optim.SGD([table.weight, half, *conv.parameters()], 0.1))
    for factor in (NAN, 1.0):
        optimizer.zero_grad()
        parts = table(torch.tensor([1])), half * 60000, conv(torch.ones(1, 2, 3, 3))
        (sum(part.sum() for part in parts) * factor).backward()
        optimizer.step()
    assert finite(table) and finite(conv) and half[0] < -5000 and len(guard.incidents) == 1


def scaled(data, guard, fused=False, overflow=(), clip=False):
    model, loss = steady_net(), compute_loss
    optimizer, scaler = adam(model, fused), torch.amp.GradScaler(DEVICE, init_scale=1024.0)
    if guard:
        guard.model(model), guard.optimizer(optimizer)
        loss, data = guard.loss(loss), guard.loader(data)
    for index, batch in enumerate(data):
        with torch.autocast(DEVICE, torch.float16):
            value = loss(model, batch)
        scaler.scale(value * (1e6 if index in overflow else 1)).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    assert not hasattr(optimizer, "found_inf")
    return state(model, optimizer), scaler.get_scale()


@needs_torch_2
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [False, True])
class TestGradScaler:
    @pytest.mark.parametrize("arguments", [{"mode": "strict"}, {}, {"sync": False}])
    def test_true_overflow_lowers_the_scale_and_is_no_incident(
        self, make_guard, fused, clip, arguments
    ):
        guard = make_guard(**arguments)
        expected = scaled(batches(3), None, fused, [1], clip)

        assert same(scaled(batches(3), guard, fused, [1], clip), expected)
        assert expected[1] == 512 and guard.incidents == []

    @pytest.mark.skips
    def test_a_bad_loss_does_not_lower_the_scale(self, guard, fused, clip):
        assert scaled([batch_of(), NAN_LOSS], None, fused, clip=clip)[1] == 512
        actual = scaled([batch_of(0), NAN_LOSS, batch_of(1)], guard, fused, clip=clip)
        assert same(actual, scaled(batches(2), None, fused, clip=clip)) and actual[1] == 1024

    @pytest.mark.skips
    def test_a_step_that_the_scaler_skipped_is_not_undone_later(self, guard, fused, clip):
        actual = scaled([*batches(2), NAN_LOSS], guard, fused, [1], clip)
        assert same(actual, scaled(batches(2), None, fused, [1], clip))


@pytest.mark.skips
def test_autocast(make_guard):
    def loss(model, batch):
        with torch.autocast(DEVICE, torch.bfloat16):
            return compute_loss(model, batch)

    actual = train([*batches(2), NAN_LOSS], make_guard(), loss=loss)
    assert same(state(*actual), state(*train(batches(2), loss=loss)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.skips
def test_checkpointing_around_batchnorm_and_the_loss(make_guard, reentrant, sync):
    def loss(model, batch):
        anchor = torch.ones((), requires_grad=True)
        return checkpoint(lambda a: compute_loss(model, batch) * a, anchor, use_reentrant=reentrant)

    expected = state(*train(batches(2), loss=loss))
    assert same(state(*train(batches(2), make_guard(sync=sync), loss=loss)), expected)
    for fault in ("nan-loss", "huge", "unalignable", "bad-token"):
        guard = make_guard(sync=sync)
        model, optimizer = train([*batches(2), with_fault(batch_of(), fault)], guard, loss=loss)
        assert finite(model) and len(guard.incidents) == 1
        assert not (sync and fault == "nan-loss") or same(state(model, optimizer), expected)


@needs_torch_2
@pytest.mark.parametrize("order", ["guard first", "compile first", "the loss too"])
@pytest.mark.skips
def test_compile(guard, order):
    from torch._dynamo.testing import CompileCounter

    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            return self.attention(x, x, x)[0]

    def run(data, guard=None):
        torch.compiler.reset()
        torch.manual_seed(0)
        counter, model, loss = CompileCounter(), steady_net(middle=Attending()), compute_loss
        optimizer = adam(model)
        if guard:
            loss = guard.loss(loss)
        if guard and order != "compile first":
            guard.model(model, shapes={"middle": "B T D -> B T D"})
        if order == "the loss too":
            loss = torch.compile(loss, backend=counter)
        else:
            model = torch.compile(model, backend=counter, fullgraph=True)
        if guard:
            guard.model(model)
        train(batches(1), None, model, optimizer, loss)
        compiled = counter.frame_count
        train(data, None, model, optimizer, loss)
        assert compiled > 0 and (order == "the loss too" or counter.frame_count == compiled)
        return model, optimizer

    assert same(state(*run([NAN_LOSS, *batches(2)], guard)), state(*run(batches(2))))
    assert finite(run([with_fault(batch_of(), "unalignable"), NAN_GRAD], guard)[0])
    assert [code for code, *_ in seen(guard)] == [
        "non-finite-loss",
        "unalignable",
        "non-finite-grad",
    ]


def test_a_skipped_step_is_seen_after_the_loop_has_divided_a_view_of_its_loss(guard):
    """ESPnet's loss is such a view."""
    model = guard.model(net())
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.1))
    loss_of = guard.loss(lambda batch: compute_loss(model, batch)[None])
    for batch in guard.loader([batch_of(0), with_fault(batch_of(1), "nan-grad"), batch_of(2)]):
        loss = loss_of(batch)
        loss /= 2
        loss.backward()
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()
    assert [each.code for each in guard.incidents] == ["skipped-step"]


@needs_torch_2
def test_the_optimizer_of_a_head_beside_a_frozen_model_is_found(guard):
    encoder, head = guard.model(torch.nn.Linear(6, 6).requires_grad_(False)), net()
    optimizer, loss = torch.optim.Adam(head.parameters()), guard.loss(compute_loss)
    for batch in guard.loader([batch_of(), with_fault(batch_of(), "nan-grad")]):
        optimizer.zero_grad()
        loss(head, batch).backward()
        optimizer.step()
    assert finite(encoder) and finite(head) and guard.summary().skipped_steps == 1


@needs_torch_2
def test_the_optimizer_of_a_parameter_outside_any_module_is_found(guard):
    model, gain = guard.model(net()), nn.Parameter(torch.ones((), device=DEVICE))
    optimizer = torch.optim.Adam([gain], 0.1)
    loss = guard.loss(lambda batch: compute_loss(lambda x: model(x) * gain, batch))
    for batch in guard.loader([batch_of(), with_fault(batch_of(), "nan-grad"), batch_of()]):
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert gain.isfinite() and int(optimizer.state[gain]["step"]) == 2
