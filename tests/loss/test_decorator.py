import dataclasses
import inspect
import traceback
from collections import defaultdict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainguard import GuardError, quarantined

from ..helpers import (
    NAN,
    Calls,
    batch_of,
    batches,
    compute_loss,
    finite,
    net,
    on_cpu,
    random_states,
    same,
    seen,
    state,
    train,
    with_fault,
)

NAN_LOSS = with_fault(batch_of(), "nan-loss")


class Metrics(defaultdict):
    """Like icefall's, it cannot be copied."""

    def __init__(self, **values):
        super().__init__(int, values)


INFO = Metrics(frames=3)
Frozen = dataclasses.make_dataclass("Frozen", ["logits", "loss"], frozen=True)
Named = namedtuple("Named", "count value")


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda loss: loss, lambda result: result),
        (lambda loss: (loss, INFO), lambda result: result[0]),
        (lambda loss: (INFO, loss), lambda result: result[1]),
        (lambda loss: [loss.expand(2, 3), torch.tensor(1.0), loss], lambda result: result[2]),
        (lambda loss: (loss * 2, loss * 3, loss), lambda result: result[2]),
        (lambda loss: {"ctc": loss.detach(), "loss": loss}, lambda result: result["loss"]),
        (lambda loss: Metrics(total=loss), lambda result: result["total"]),
        (lambda loss: Named(3, loss), lambda result: result.value),
        (lambda loss: Frozen(None, loss), lambda result: result.loss),
        (lambda loss: SimpleNamespace(loss=loss), lambda result: result.loss),
    ],
)
@pytest.mark.skips
def test_the_loss_is_found_in_any_structure(guard, pack, unpack):
    model, made = net(), Calls()

    @guard.loss
    def compute(batch):
        made.append(pack(compute_loss(model, batch)))
        return made[-1]

    assert compute(batch_of()) is made[0]
    result = compute(NAN_LOSS)
    assert type(result) is type(made[0]) and unpack(result) == 0
    unpack(result).backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


@on_cpu
def test_methods_keywords_and_other_names(guard):
    class Task(nn.Module):
        @guard.loss(batch="inputs")
        def step(self, scale, inputs):
            """Its own."""
            return inputs[0].sum() * scale, len(inputs[0])

    bad = with_fault(batch_of(), "nan-input")
    assert Task().step(2, bad)[1] == Task().step(inputs=bad, scale=2)[1] == 3
    assert Task.step.__doc__ == "Its own."
    assert list(inspect.signature(Task().step).parameters) == ["scale", "inputs"]
    with pytest.raises(GuardError, match=r"no such argument\. It has model, batch"):
        guard.loss(batch="inputs")(lambda model, batch: None)


def test_a_function_with_no_batch_argument_gets_the_loaders_ids(guard):
    model = guard.model(net())
    loss = guard.loss(lambda *parts: compute_loss(model, parts))
    for batch in guard.loader([batch_of(), with_fault(batch_of(), "unalignable")]):
        loss(*batch).backward()
    assert seen(guard) == [("unalignable", "dropped", "batch 2 row 1")]
    assert guard.summary().steps == 2


@pytest.mark.parametrize("change", [lambda b: b, lambda b: [part.clone() for part in b]])
def test_prefetched_and_copied_batches_keep_their_steps(guard, change):
    model, loss = guard.model(net()), guard.loss(compute_loss)
    data = [batch_of(0, (30, 9)), with_fault(batch_of(), "unalignable"), batch_of(0, (28, 9))]
    for batch in list(guard.loader(data)):
        loss(model, change(batch)).backward()
    assert [(i.step, i.ids) for i in guard.incidents] == [(2, ("batch 2 row 1",))]
    assert (guard.summary().steps, guard.summary().seen) == (3, 8)


def test_nested_guarded_functions_count_once(guard):
    inner = guard.loss(compute_loss)
    train(
        [with_fault(batch_of(), "unalignable")],
        guard,
        loss=lambda model, batch: inner(model, batch),
    )
    assert len(guard.incidents) == guard.summary().steps == 1


@pytest.mark.parametrize("how", ["no_grad", "eval", "inside"])
def test_in_evaluation_a_bad_loss_is_returned_as_it_is(make_guard, how):
    guard = make_guard("strict")
    model = guard.model(net(norm=False)).train(how != "eval")

    @guard.loss
    def compute(batch):
        with torch.set_grad_enabled(how == "eval"):
            return compute_loss(model, batch)

    with torch.set_grad_enabled(how != "no_grad"):
        loss = compute(NAN_LOSS)
    assert loss.isnan() and loss.requires_grad == (how == "eval")
    assert seen(guard)[0][:2] == ("non-finite-loss", "logged") and guard.summary().steps == 0


@pytest.mark.skips
def test_training_in_eval_mode_is_still_guarded(guard):
    model = net().eval()
    assert finite(train([NAN_LOSS, batch_of(), NAN_LOSS], guard, model)[0])
    assert seen(guard)[-1][:2] == ("non-finite-loss", "skipped") and guard.summary().steps == 3


def test_a_bad_loss_that_is_never_used_costs_the_next_nothing(guard):
    model, loss = guard.model(net()), guard.loss(compute_loss)
    loss(model, NAN_LOSS)
    loss(model, batch_of()).backward()
    assert model.output.weight.grad.any() and finite(model)


def test_a_backward_pass_that_raises_leaves_no_gate(guard):
    model, loss, original = guard.model(net()), guard.loss(compute_loss), torch.ctc_loss
    handle = model.output.weight.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss(model, NAN_LOSS).backward()
    handle.remove()
    loss(model, batch_of()).backward()
    assert model.output.weight.grad.any() and torch.ctc_loss is original


def test_non_finite_buffer(guard):
    huge = with_fault(batch_of(), "huge")
    assert compute_loss(net(), huge).isfinite()
    model, _ = train([huge], guard)
    assert same(state(model.norm)[0]["running_var"], torch.ones(8))
    assert (guard.incidents[0].code, guard.incidents[0].module) == ("non-finite-buffer", "norm")


def test_statistics_poisoned_outside_the_loss_function(guard):
    model, loss = guard.model(net()), guard.loss(lambda output: output.mean())
    for batch in (batch_of(), with_fault(batch_of(), "nan-input")):
        loss(model(batch[0])).backward()
    assert finite(model) and model.norm.num_batches_tracked == 1


@on_cpu
def test_a_batch_that_bypasses_the_loader_is_repaired(guard, tmp_path):
    from ..speech import loader_of, make_cut, make_cuts

    cuts = [*make_cuts(tmp_path, 2), make_cut(tmp_path, "two", 1.0, extra=[(0.5, 0.25)])]
    loader = guard.loader(loader_of(cuts))
    loader.dataset.return_cuts = True
    rows = guard.loss(lambda batch: (batch["inputs"].sum(), len(batch["inputs"])))
    assert rows(loader.dataset[next(iter(loader.sampler))])[1] == 4
    assert seen(guard) == [("supervision-mismatch", "repaired", "two")]


def train_without_loader(guard, data, loss=compute_loss):
    model = guard.model(net())
    optimizer = guard.optimizer(torch.optim.Adam(model.parameters(), 0.01))
    return train(data, None, model, optimizer, guard.loss(loss))


@pytest.mark.parametrize("good", [0, 2])
def test_with_nothing_left_the_last_good_batch_runs_for_nothing(guard, good):
    lost, given = with_fault(batch_of(), "all-nan"), []

    def loss(model, batch):
        given.append(batch)
        return compute_loss(model, batch)

    result = train_without_loader(guard, [*batches(good), lost], loss)
    assert same(state(*result), state(*train(batches(good))))
    assert same(given[-1], batch_of(1) if good else lost)
    assert [row[:2] for row in seen(guard)] == [("non-finite-input", "skipped")]


def test_evaluation_never_repeats_a_batch(guard):
    model, _ = train(batches(1), guard)
    with torch.no_grad():
        assert guard.loss(compute_loss)(model.eval(), with_fault(batch_of(), "all-nan")).isnan()
    assert {row[1] for row in seen(guard)} == {"logged"}


def everything_about(error):
    return "".join([str(error), *getattr(error, "__notes__", ())])


@pytest.mark.parametrize("mode", ["repair", "log", "strict"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.cuda.OutOfMemoryError("CUDA out of memory"),
        AssertionError,
        lambda: KeyError(3),
    ],
)
def test_an_exception_keeps_its_type_and_gains_context(make_guard, tmp_path, mode, make):
    guard, error = make_guard(mode, run_dir=tmp_path), make()

    def fail(x):
        if len(x) == 2:
            x = x[0]
            raise error
        return x

    with pytest.raises(type(error)) as caught:
        train([batch_of(), batch_of(0, (20, 18))], guard, net(middle=fail))
    assert caught.value is error and traceback.extract_tb(error.__traceback__)[-1].name == "fail"
    assert (
        "trainguard: step 2: raised in module middle (Apply), called with shapes (2, 10, 8). "
        f"The batch holds batch 2 row 0, batch 2 row 1. It is saved in {tmp_path}/dumps/"
    ) in everything_about(error)
    assert (guard.incidents[0].code, guard.incidents[0].module) == ("exception", "middle")
    assert "called with shapes (2, 10, 8)" in guard.incidents[0].message


def late_failure(model, batch):
    """Fails only once it has changed its batch, the statistics and the random state."""
    poisoned = (batch[0][:, 1, 0] > 1000).any()
    batch[0].clamp_(max=9).mul_(2)
    loss = compute_loss(model, batch)
    if poisoned:
        raise KeyError("no such word")
    return loss


REPAIR = {"exception": "repair"}


def test_exception_repair_drops_the_causes_and_leaves_no_trace(make_guard):
    guard, bad = (
        make_guard(overrides=REPAIR),
        with_fault(with_fault(batch_of(1), "exception"), "exception", 3),
    )
    actual = state(*train([batch_of(), bad], guard, loss=late_failure)), random_states()
    rest = tuple(part[[0, 2]] for part in batch_of(1))
    assert same(actual, (state(*train([batch_of(), rest], loss=late_failure)), random_states()))
    assert seen(guard) == [("exception", "dropped", "batch 2 row 1", "batch 2 row 3")]


def test_exception_repair_skips_a_batch_of_which_nothing_is_left(make_guard):
    guard, bad = make_guard(overrides=REPAIR), with_fault(batch_of(), "exception", slice(None))
    assert same(state(*train([batch_of(), bad], guard)), state(*train([batch_of()])))
    assert seen(guard)[0][:2] == ("exception", "skipped")


@pytest.mark.parametrize("good", [0, 1])
def test_a_fault_in_the_code_raises_the_first_error(make_guard, tmp_path, good):
    calls = Calls()

    def loss(model, batch):
        calls.append(1)
        if len(calls) > good:
            raise ValueError(f"call {len(calls)}")
        return compute_loss(model, batch)

    guard = make_guard(overrides=REPAIR, run_dir=tmp_path)
    with pytest.raises(ValueError, match=f"^call {good + 1}"):
        train(batches(2), guard, loss=loss)
    assert seen(guard)[0][:2] == ("exception", "raised") and quarantined(tmp_path) == set()


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("CUDA error: illegal memory access"),
        RuntimeError("CUDA out of memory"),
    ],
)
def test_device_errors_are_never_retried(make_guard, error):
    calls = Calls()

    def loss(model, batch):
        calls.append(1)
        raise error

    with pytest.raises(type(error)):
        train(batches(1), make_guard(overrides=REPAIR), loss=loss)
    assert calls == [1]


@on_cpu
def test_a_result_with_no_loss_gets_one_warning(guard, caplog):
    compute = guard.loss(lambda: {"value": NAN})
    compute(), compute()
    assert caplog.text.count("finds no loss in the dict") == 1


def test_a_function_never_gets_the_spare_batch_of_another(guard):
    train_without_loader(guard, batches(1))
    weight = torch.ones(1, requires_grad=True)
    assert guard.loss(lambda batch: batch["x"] * weight)({"x": torch.tensor([NAN])}) == 0


def test_evaluation_that_looked_like_training_gets_its_own_batch(guard):
    model = net(norm=False)

    @guard.loss
    def compute(batch, learn):
        with torch.set_grad_enabled(learn):
            return compute_loss(model, batch)

    compute(batch_of(), True)
    assert compute(with_fault(batch_of(), "all-nan"), False).isnan()


def test_a_guarded_function_inside_a_checkpoint(guard):
    model, loss = guard.model(net()), guard.loss(compute_loss)
    checkpoint(loss, model, with_fault(batch_of(), "bad-token"), use_reentrant=False).backward()
    assert model.embed.weight.grad.isfinite().all() and model.embed.weight.grad.any()
    assert len(guard.incidents) == guard.summary().steps == 1


@pytest.mark.skips
def test_training_on_one_batch_for_ever_still_meets_the_budget(guard):
    batch = next(iter(guard.loader([NAN_LOSS])))
    with pytest.raises(GuardError, match="step 25: 25 batches"):
        train_without_loader(guard, [batch] * 30)


@pytest.mark.parametrize("group", [dict, lambda **terms: list(terms.values())])
def test_terms_one_level_down_are_losses(guard, group):
    @guard.loss
    def terms(model, batch):
        return batch[0], group(ctc=compute_loss(model, batch), small=model.embed.weight.norm())

    model = guard.model(net())
    for batch in guard.loader([batch_of(), with_fault(batch_of(), "nan-loss")]):
        found = terms(model, batch)[1]
        total = sum(found.values() if isinstance(found, dict) else found)
    assert total.isfinite() and seen(guard) == [("non-finite-loss", "dropped", "batch 2 row 1")]


@pytest.mark.parametrize(("overrides", "lost"), [({}, 0), ({"skipped-step": "skip"}, 8)])
def test_none_in_place_of_a_loss_is_on_record_and_leaves_no_nan(make_guard, overrides, lost):
    guard, model, kept = make_guard(overrides=overrides), net(norm=False), {"mean": 0.0}

    @guard.loss
    def unless_nan(model, batch):
        loss = compute_loss(model, batch)
        kept["mean"] += loss.item()
        return None if loss.isnan() else loss

    bad = with_fault(batch_of(), "nan-loss")
    results = [unless_nan(guard.model(model), b) for b in guard.loader([batch_of(), bad, bad])]
    assert results[1:] == [None, None] and kept["mean"] == results[0].item()
    assert {code for code, *_ in seen(guard)} == {"skipped-step"} and guard.summary().lost == lost
