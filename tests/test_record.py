"""What the record says is what was done, in loops of unusual shapes."""

import inspect

import pytest
import torch

from trainguard import GuardError, Limits

from .helpers import (
    INF,
    Calls,
    batch_of,
    batches,
    compute_loss,
    finite,
    needs_torch_2,
    same,
    seen,
    state,
    train,
    with_fault,
)
from .loops import ctc, guarded, named, parts, steady_net, step

NAN_LOSS, NAN_GRAD = (with_fault(batch_of(), fault) for fault in ("nan-loss", "nan-grad"))
SYNC = pytest.mark.parametrize("sync", [True, False])


@SYNC
@pytest.mark.parametrize("logged", ["unalignable", "non-finite-loss"])
def test_an_infinite_row_is_masked_only_if_its_own_code_says_so(make_guard, logged, sync):
    guard, kernel = make_guard(overrides={logged: "log"}, sync=sync), []
    model, _ = guarded(guard)

    @guard.loss
    def loss(batch):
        inputs, texts, frames = parts(batch)
        scores = model(inputs).clone()
        scores[0, :, 1:] = -INF
        kernel.append(ctc(scores, texts, frames, "none"))
        return kernel[0].nan_to_num(posinf=0).sum()

    loss(named("a", long=2))
    actions = {
        incident.ids: incident.action for incident in (guard.summary(), *guard.incidents)[1:]
    }
    masked = [row for row, value in enumerate(kernel[0]) if value == 0]
    assert masked == ([0] if logged == "unalignable" else [2])
    assert {ids for ids, action in actions.items() if action == "dropped"} == {(f"a{masked[0]}",)}
    assert guard.summary().lost == 1


def test_log_mode_admits_that_it_clamped_a_token(make_guard):
    guard = make_guard("log")
    train([with_fault(batch_of(), "bad-token")], guard)
    assert "Clamped the id" in guard.incidents[0].message


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.skips
def test_a_good_loss_that_cannot_be_kept_apart_from_a_bad_one_is_on_record(guard, order):
    model, optimizer = guarded(guard)
    before, loss = state(model), guard.loss(compute_loss)
    total = sum(loss(model, batch) for batch in [batch_of(), NAN_LOSS][::order])
    # As after `from torch.autograd import backward`, which hides the roots of the pass.
    inspect.unwrap(torch.autograd.backward)(total)
    optimizer.step()
    assert same(state(model), before) and guard.summary().lost == 8
    assert "had its loss added to batch" in guard.incidents[-1].message


def test_without_sync_and_without_a_guarded_optimizer_the_loss_is_read_at_once(make_guard):
    loss = make_guard(sync=False).loss(compute_loss)
    assert finite(train([batch_of(), NAN_LOSS], model=steady_net(norm=False), loss=loss)[0])


@SYNC
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("moved", [False, True])
def test_a_forward_pass_outside_the_loss_leaves_no_nan(make_guard, first, moved, sync):
    def run(data, guard):
        model, optimizer = guarded(guard)
        model = model.double().float() if moved else model
        criterion = guard.loss(ctc)
        for inputs, texts, frames in map(parts, data):
            step(optimizer, criterion(model(inputs), texts, frames))
        return state(model.norm)[0]

    data = [*[named("a")] * (not first), named("b", nan=1)]
    actual, expected = run(data, make_guard(sync=sync)), run(data[:-1], make_guard("off"))
    assert all(same(actual[key], expected[key]) for key in actual if key not in ("weight", "bias"))


def test_statistics_that_were_loaded_after_guarding_are_not_undone(guard):
    model, optimizer = guarded(guard, steady_net().eval())
    model.load_state_dict(train(batches(2))[0].state_dict())
    before = state(model)
    train([NAN_LOSS, NAN_GRAD], guard, model, optimizer)
    assert same(state(model), before)


@needs_torch_2
def test_reading_the_incidents_never_runs_the_model(guard):
    calls = Calls()
    model, optimizer = guarded(guard, fused=True)
    loss = guard.loss(lambda model, batch: calls.append(1) or compute_loss(model, batch))
    train([batch_of(), NAN_GRAD], None, model, optimizer, loss)
    before = len(calls)
    guard.summary()
    assert seen(guard)[0][:2] == ("non-finite-grad", "skipped") and len(calls) == before


@SYNC
@pytest.mark.parametrize("loss_guarded", [True, False])
@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_a_step_that_somebody_else_skipped_is_not_undone_later(
    make_guard, owner, to_none, loss_guarded, sync
):
    guard = make_guard(sync=sync)
    model, optimizer = guarded(guard)
    loss = guard.loss(compute_loss) if loss_guarded else compute_loss
    for index, batch in enumerate(guard.loader([*batches(2), NAN_GRAD])):
        loss(model, batch).backward()
        # GradScaler leaves a step out in just this way.
        if index != 1:
            optimizer.step()
        (model if owner == "model" else optimizer).zero_grad(set_to_none=to_none)
    assert model.norm.num_batches_tracked == 2 and guard.summary().lost == 4


def test_clipping_each_micro_batch_is_not_taken_for_clearing(guard):
    model, optimizer = guarded(guard)
    for batch in guard.loader([batch_of(), NAN_GRAD]):
        guard.loss(compute_loss)(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    assert model.norm.num_batches_tracked == 0 and guard.summary().lost == 8


@pytest.mark.parametrize("inside", ["backward", "backward and step"])
@pytest.mark.parametrize("fault", ["nan-loss", "nan-grad", "all-nan", "all-unalignable"])
def test_a_function_that_runs_backward_and_steps_by_itself(make_guard, fault, inside):
    def run(data, guard):
        model, optimizer = guarded(guard)

        @guard.loss
        def training_step(batch):
            loss = compute_loss(model, batch)
            optimizer.zero_grad()
            loss.backward()
            if inside != "backward":
                optimizer.step()
            return loss.detach()

        for batch in data:
            training_step(batch)
            if inside == "backward":
                optimizer.step()
        return state(model, optimizer)

    guard, data = make_guard(), [batch_of(0), with_fault(batch_of(), fault), batch_of(1)]
    assert same(run(data, guard), run(batches(2), make_guard("off")))
    assert (guard.summary().steps, guard.summary().lost) == (3, 4)


@pytest.mark.parametrize(
    ("error", "folder", "replay", "drop"),
    [
        (KeyError, True, True, True),
        (KeyError, False, False, True),
        (MemoryError, True, True, False),
        (NameError, True, True, False),
    ],
)
def test_advice_on_an_exception_is_given_only_where_it_works(
    make_guard, tmp_path, error, folder, replay, drop
):
    def loss(model, batch):
        if len(batch[0]) == 2:
            raise error
        return compute_loss(model, batch)

    guard = make_guard(run_dir=tmp_path if folder else None)
    with pytest.raises(error):
        train([batch_of(), batch_of(0, (20, 18))], guard, loss=loss)
    message = guard.incidents[0].message
    assert ("trainguard.replay" in message, "To skip" in message) == (replay, drop)


def test_strict_mode_leaves_no_trace_in_the_statistics(make_guard):
    model = steady_net()
    with pytest.raises(GuardError):
        train([with_fault(batch_of(), "unalignable")], make_guard("strict"), model)
    assert same(state(model), state(steady_net()))


def test_a_function_that_only_clears_the_gradients_has_run_no_backward(make_guard):
    def loss(model, batch):
        model.zero_grad(set_to_none=False)
        return compute_loss(model, batch)

    guard, data = make_guard("skip"), [batch_of(), with_fault(batch_of(), "unalignable")]
    assert same(state(*train(data, guard, loss=loss)), state(*train(data[:1], loss=loss)))
    assert seen(guard)[0][:2] == ("unalignable", "skipped")


def test_an_update_by_hand_that_took_in_a_nan_is_not_called_skipped(guard):
    model, loss = guard.model(steady_net()), guard.loss(compute_loss)
    with pytest.raises(GuardError, match="an update by hand"):
        for batch in guard.loader([batch_of(), NAN_GRAD, batch_of()]):
            model.zero_grad(set_to_none=True)
            loss(model, batch).backward()
            for each in model.parameters():
                each.data -= 0.01 * each.grad
    assert "skipped-step" not in [each.code for each in guard.incidents]


def test_a_new_model_is_not_stopped_for_what_the_last_one_lost(make_guard):
    guard = make_guard(limits=Limits(budget_warmup=100))
    train([batch_of(), *[with_fault(batch_of(), "all-nan")] * 20], guard)
    train([*batches(5), with_fault(batch_of(), "nan-input")], guard)
    assert guard.summary().steps == 27 and "budget" not in {each.code for each in guard.incidents}
