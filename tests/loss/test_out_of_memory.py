"""Out of memory, planted so that it strikes at a known place. devices/ has it with a real limit."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ..hazards import short_net
from ..helpers import (
    DEVICE,
    batch_of,
    batches,
    compute_loss,
    finite,
    quarantine,
    random_states,
    same,
    seen,
    state,
    train,
    with_fault,
)
from ..loops import Marked, collector_off, guarded, step
from .test_decorator import everything_about

REPAIR = {"out-of-memory": "repair"}
WHEN = pytest.mark.parametrize("when", ["forward", "backward"])
OOM = torch.cuda.OutOfMemoryError
LONG = batch_of(7, (24, 4000, 16, 12))


def run(data, guard, *plan, **options):
    model, shortage = short_net()
    shortage.is_random = True
    shortage.arm(*plan or [None])
    return train(data, guard, model, **options)


@WHEN
def test_by_default_it_is_raised_with_the_sizes(guard, when):
    with pytest.raises(OOM, match=r"^CUDA out of memory") as caught:
        run([batch_of(), batch_of(1, (30, 9, 9, 9, 9)), batch_of(), LONG], guard, when, 1, 100)
    for text in (everything_about(caught.value), guard.incidents[0].message):
        assert (
            "The longest of its 4 rows is batch 4 row 1, with a length of 4000. "
            "The largest batch that passed had 5 rows of up to 30."
        ) in text
        assert "Lower the batch's duration" in text and "To drop" not in text
    assert seen(guard)[0][:2] == ("exception", "raised") and quarantine(guard) == set()


@WHEN
def test_a_tuner_can_catch_it_and_go_on(guard, when):
    model, shortage = short_net(norm=False)
    shortage.arm(when, 1, 100)
    with pytest.raises(OOM):
        train([LONG], guard, model)
    model.zero_grad()
    assert finite(train(batches(2), guard, model)[0]) and len(guard.incidents) == 1


def scaled_in_place(model, batch):
    batch[0].mul_(2)
    return compute_loss(model, batch)


def checkpointed(model, batch):
    return checkpoint(
        lambda x: compute_loss(model.eval(), [x, *batch[1:]]), batch[0], use_reentrant=False
    )


@WHEN
@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("loss", [compute_loss, scaled_in_place, checkpointed])
def test_on_request_the_run_is_as_if_it_had_the_memory(make_guard, when, sync, accumulate, loss):
    def result(guard, *plan):
        data = [batch_of(0), batch_of(1, (24, 400, 16, 12)), batch_of(2), batch_of(3)]
        return state(*run(data, guard, *plan, loss=loss, accumulate=accumulate)), random_states()

    guard = make_guard(overrides=REPAIR, sync=sync)
    assert same(result(guard, when, 1, 100), result(None))
    assert guard.summary().lost == 0 and seen(guard) == [("out-of-memory", "repaired")]
    assert "lower the batch's duration" not in guard.incidents[0].message


@WHEN
@pytest.mark.parametrize("fault", ["unalignable", "bad-token", "nan-loss", "huge"])
def test_beside_another_fault(make_guard, when, fault):
    data = [batch_of(), with_fault(batch_of(1, (400, 20, 16)), fault), batch_of(2)]
    guard, control = make_guard(overrides=REPAIR, locate=False), make_guard(locate=False)
    assert same(state(*run(data, guard, when, 1, 100)), state(*run(data, control)))
    assert sorted(seen(guard)) == sorted([*seen(control), ("out-of-memory", "repaired")])


def test_the_users_weights_on_several_losses_are_kept(make_guard):
    def result(guard, when):
        (model, shortage), loss = (
            short_net(),
            guard.loss(lambda model, batch: (compute_loss(model, batch), model(batch[0]).mean())),
        )
        model, optimizer = guarded(guard, model)
        shortage.arm(when)
        first, second = loss(model, batch_of())
        step(optimizer, (first * 3 + second * 0.5) / 7)
        return state(model, optimizer)

    assert same(result(make_guard(overrides=REPAIR), "backward"), result(make_guard("off"), None))


@WHEN
def test_if_that_fails_too_the_longest_rows_are_dropped(make_guard, when):
    guard, data = make_guard(overrides=REPAIR), [batch_of(7, (24, 400, 16, 300, 12))]
    model, optimizer = run(data, guard, when, 99, 100)
    assert seen(guard) == [("out-of-memory", "dropped", "batch 1 row 1", "batch 1 row 3")]
    assert guard.summary().lost == 2 and quarantine(guard) == set()
    assert finite(model) and all(each["exp_avg"].any() for each in optimizer.state.values())
    if when == "forward":
        inputs, *rest = (part[[0, 2, 4]] for part in data[0])
        assert same(state(model), state(run([(inputs[:, :24], *rest)], None)[0]))


@WHEN
def test_if_it_recurs_the_advice_is_a_lower_duration(make_guard, when):
    guard = make_guard(overrides=REPAIR)
    run([LONG, LONG], guard, when, 99, 100)
    assert "run out 2 times, so lower the batch's duration" in guard.incidents[1].message


@WHEN
def test_if_nothing_fits_the_first_error_is_raised(make_guard, when):
    guard = make_guard(overrides=REPAIR)
    with pytest.raises(OOM) as caught:
        run(batches(1), guard, when, 99)
    text = everything_about(caught.value)
    assert "even the least that it could run did not fit" in text and ", in check\n" in text
    assert [row[:2] for row in seen(guard)] == [("exception", "raised")]


def reentrant(model, batch):
    anchor = torch.ones((), requires_grad=True, device=DEVICE)
    return checkpoint(lambda a: compute_loss(model, batch) * a, anchor, use_reentrant=True)


def own_backward(model, batch):
    compute_loss(model, batch).backward()


@pytest.mark.parametrize(
    ("function", "use", "why"),
    [
        (reentrant, lambda loss, model: loss.backward(), "reentrant checkpointing"),
        (own_backward, lambda loss, model: None, "had begun its own backward pass"),
        (compute_loss, lambda loss, model: loss.backward(retain_graph=True), "retain_graph"),
        (
            compute_loss,
            lambda loss, model: (loss + model.embed.bias.sum()).backward(),
            "has a part that",
        ),
    ],
)
def test_where_a_retry_is_not_safe_it_says_why(make_guard, function, use, why):
    guard, (model, shortage) = make_guard(overrides=REPAIR), short_net()
    shortage.arm("backward")
    with pytest.raises(OOM) as caught:
        use(guard.loss(function)(guard.model(model), batch_of()), model)
    assert why in everything_about(caught.value) and len(guard.incidents) == 1


def test_a_function_that_steps_by_itself_is_retried_before_its_backward(make_guard):
    def result(guard, when):
        model, shortage = short_net()
        model, optimizer = guarded(guard, model)
        training_step = guard.loss(lambda batch: step(optimizer, compute_loss(model, batch)))
        for index, batch in enumerate(batches(3)):
            shortage.arm(when, index == 1)
            training_step(batch)
        return state(model, optimizer)

    guard = make_guard(overrides=REPAIR)
    assert same(result(guard, "forward"), result(make_guard("off"), None))
    assert guard.summary().steps == 3


@WHEN
@pytest.mark.parametrize("times", [1, 99])
def test_no_graph_outlives_the_retries(make_guard, when, times):
    guard, marked = make_guard(overrides=REPAIR), Marked()
    model, shortage = short_net(middle=marked)
    shortage.arm(when, times)
    with collector_off():
        try:
            train(batches(1), guard, model)
        except OOM:
            torch.ones((), requires_grad=True, device=DEVICE).exp().backward()
        assert marked.alive() == 0
