"""Losses with a term that is empty at times, and calls that hold two batches."""

import pytest
import torch
from torch.nn import functional as F

from trainguard import Limits

from ..helpers import (
    batch_of,
    batches,
    compute_loss,
    finite,
    net,
    on_cpu,
    quarantine,
    same,
    seen,
    state,
    train,
    with_fault,
)

EMPTY = {
    "mean": lambda x: x[x > 1e9].mean(),
    "mse": lambda x: F.mse_loss(x[:0], x[:0].detach()),
    "l1": lambda x: F.l1_loss(x[:0], x[:0].detach()),
    "ignored": lambda x: F.cross_entropy(x, torch.full((len(x),), -100, device=x.device)),
}


@pytest.mark.parametrize("term", EMPTY)
def test_a_term_that_is_a_mean_over_nothing_leaves_the_others_to_train(make_guard, term):
    def loss(model, batch):
        return compute_loss(model, batch) + EMPTY[term](model.embed.weight * 2)

    guard = make_guard("strict")
    assert same(state(*train(batches(), guard, loss=loss)), state(*train(batches(), loss=loss)))
    assert seen(guard) == [("non-finite-loss", "logged")] and guard.summary().lost == 0


def test_a_row_that_is_pooled_over_no_frames_is_no_empty_term(guard):
    def loss(model, batch):
        rows = zip(model(batch[0]), batch[1].tolist())
        return torch.stack([row[: length // 8].mean(0) for row, length in rows]).exp().mean()

    train([batch_of(), batch_of(lengths=(24, 4, 16, 12))], guard, loss=loss)
    assert seen(guard) == [("non-finite-loss", "dropped", "batch 2 row 1")]


def test_bad_gradients_beside_an_empty_term_do_not_reach_the_weights(guard):
    def loss(model, batch):
        return compute_loss(model, batch) + EMPTY["mean"](model.embed.weight)

    model, _ = train([batch_of(), with_fault(batch_of(), "nan-loss")], guard, loss=loss)
    assert finite(model) and guard.summary().skipped_steps == 1


def test_a_loss_that_is_often_only_an_empty_term_does_not_stop_the_run(guard):
    def loss(model, batch):
        return EMPTY["mean"](model.embed.weight)

    assert same(state(*train(batches(30), guard, loss=loss)), state(*train(batches(30), loss=loss)))


@pytest.mark.parametrize("fault", ["nan-loss", "exception"])
@pytest.mark.parametrize("side", [0, 1])
def test_a_bad_row_in_either_of_two_batches_costs_that_row(guard, fault, side):
    data, model = [batches(2), [batch_of(5), batch_of(6)]], guard.model(net())
    data[side][1] = with_fault(data[side][1], fault, row=2)
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01))
    loss = guard.loss(lambda model, a, b: compute_loss(model, a) + compute_loss(model, b))
    for first, second in zip(*map(guard.loader, data)):
        optimizer.zero_grad()
        loss(model, first, second).backward()
        optimizer.step()
    assert [each[1:] for each in seen(guard)] == [("dropped", f"batch {3 + side} row 2")]
    assert finite(model) and (guard.summary().lost, guard.summary().updates) == (1, 2)


@pytest.mark.parametrize("fault", ["nan-loss", "exception"])
@pytest.mark.parametrize("rows", [(1, 1), (3, 1), (None, 2, 1), (1, 3, 2), (2, None, 2)])
def test_so_does_a_bad_row_in_each_of_several_batches(guard, fault, rows):
    def gradients(loss, model, given):
        loss(model, *given).backward()
        return [each.grad for each in model.parameters()], state(model)

    def total(model, *given):
        return sum(compute_loss(model, each) for each in given)

    def without(batch, row):
        return [torch.cat([each[:row], each[row + 1 :]]) for each in batch]

    whole = [batch_of(number) for number in range(len(rows))]
    faulty = [b if row is None else with_fault(b, fault, row=row) for b, row in zip(whole, rows)]
    sound = [b if row is None else without(b, row) for b, row in zip(whole, rows)]
    given = next(zip(*(guard.loader([each]) for each in faulty)))
    actual = gradients(guard.loss(total), guard.model(net()), given)
    assert same(actual, gradients(total, net(), sound))
    named = [f"batch {at} row {row}" for at, row in enumerate(rows, 1) if row is not None]
    assert sorted(each[1:] for each in seen(guard)) == [("dropped", name) for name in named]
    assert guard.summary().lost == len(named)


@on_cpu
def test_a_part_of_a_batch_is_not_taken_for_state_and_put_back(guard):
    loss = guard.loss(lambda model, views: F.mse_loss(model(views[0]), model(views[1])))
    model, data = guard.model(torch.nn.Linear(6, 2)), [([b[0], b[0] + 1], 0) for b in batches(3)]
    data[2][0][0][1, 3] = float("inf")
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01))
    for views, _ in guard.loader(data):
        optimizer.zero_grad()
        loss(model, views).backward()
        optimizer.step()
    assert views[0].isinf().any() and seen(guard) == [
        ("non-finite-input", "dropped", "batch 3 row 1")
    ]


def test_a_function_that_fails_in_eval_mode_is_repaired_in_train_mode(guard):
    def with_pseudo_labels(model, batch):
        was = model.training
        with torch.no_grad():
            compute_loss(model.eval(), batch)
        return compute_loss(model.train(was), batch)

    data = [batch_of(), with_fault(batch_of(), "exception")]
    model, _ = train(data, guard, loss=with_pseudo_labels)
    assert model.training and seen(guard) == [("exception", "dropped", "batch 2 row 1")]


def test_the_parts_of_a_split_batch_count_once(guard):
    model, loss = guard.model(net()), guard.loss(compute_loss)
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 0.01))
    for batch in guard.loader(batches(3)):
        optimizer.zero_grad()
        for part in zip(*(each.chunk(2) for each in batch)):
            loss(model, part).backward()
        optimizer.step()
    assert (guard.summary().steps, guard.summary().seen, guard.incidents) == (3, 12, [])


def test_rows_that_zero_infinity_covers_stop_no_run(make_guard):
    guard = make_guard(limits=Limits(budget_warmup=8))
    data = [with_fault(each, "unalignable") for each in batches(12)]
    train(data, guard, loss=lambda model, batch: compute_loss(model, batch, zero_infinity=True))
    assert (guard.summary().steps, guard.summary().lost) == (12, 12)


@on_cpu
def test_a_row_that_a_second_pass_trains_on_is_not_lost(guard):
    def hybrid(model, batch):
        scores = model.embed(batch[0]).mean(1)
        return compute_loss(model, batch, zero_infinity=True) + F.cross_entropy(
            scores, batch[2][:, 0] % 8
        )

    train([with_fault(batch_of(), "unalignable")], guard, loss=hybrid)
    assert guard.summary().lost == 0 and not quarantine(guard)
