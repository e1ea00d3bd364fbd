"""The advice on an exception fits its cause."""

import pytest
import torch

from ..helpers import (
    batch_of,
    batches,
    compute_loss,
    net,
    quarantine,
    same,
    seen,
    state,
    train,
    with_fault,
)
from ..loops import guarded, step
from .test_decorator import everything_about


@pytest.mark.parametrize("overrides", [{}, {"exception": "repair"}])
def test_lengths_that_were_not_subsampled(make_guard, overrides):
    def loss(model, batch):
        inputs, lengths, targets, counts = batch
        log_probs = model(inputs)[:, ::2].transpose(0, 1)
        return torch.nn.functional.ctc_loss(
            log_probs, targets.to(log_probs.device), lengths, counts
        )

    guard = make_guard(overrides=overrides)
    with pytest.raises(RuntimeError, match="at most 15") as caught:
        train([batch_of(0, (60, 14, 12))], guard, loss=loss)
    for text in (everything_about(caught.value), guard.incidents[0].message):
        assert "length of 60 for 15 output frames, so these lengths were not subsampled" in text
        assert "drop" not in text.lower()
    assert seen(guard) == [("exception", "raised")] and quarantine(guard) == set()


def test_a_function_that_has_never_worked_is_not_blamed_on_the_data(guard):
    with pytest.raises(KeyError):
        train([with_fault(batch_of(), "exception", slice(None))], guard)
    assert "To skip" not in guard.incidents[0].message


def test_an_error_in_backward_names_its_batch_and_advises_no_dropping(guard):
    model, optimizer = train(batches(1), guard, net())
    model.output.bias.register_hook(lambda gradient: {}["no such word"])
    with pytest.raises(KeyError) as caught:
        train(batches(1), guard, model, optimizer)
    assert "step 2: raised in the backward pass. The batch holds batch 2 row 0" in everything_about(
        caught.value
    )
    assert "To skip" not in guard.incidents[0].message


def test_an_error_in_somebody_elses_backward_is_left_alone(guard):
    train(batches(1), guard)
    other = torch.ones((), requires_grad=True)
    other.register_hook(lambda gradient: {}["no such word"])
    with pytest.raises(KeyError) as caught:
        other.exp().backward()
    assert guard.incidents == [] and "trainguard" not in everything_about(caught.value)


def test_the_search_for_culprits_never_trains(make_guard):
    def run(guard, data):
        model, optimizer = guarded(guard)
        training_step = guard.loss(lambda batch: step(optimizer, compute_loss(model, batch)))
        for batch in data:
            training_step(batch)
        return state(model, optimizer)

    guard = make_guard(overrides={"exception": "repair"})
    actual = run(guard, [batch_of(), with_fault(batch_of(1), "exception")])
    rest = tuple(part[[0, 2, 3]] for part in batch_of(1))
    assert same(actual, run(make_guard("off"), [batch_of(), rest]))


def test_a_criterion_is_not_called_the_model(guard):
    criterion = torch.nn.Linear(3, 1)
    with pytest.raises(RuntimeError):
        train(batches(1), guard, loss=lambda model, batch: criterion(model(batch[0]).cpu()))
    assert guard.incidents[0].module is None
    assert "raised in Linear, called with shapes (4, 12, 8)" in guard.incidents[0].message
