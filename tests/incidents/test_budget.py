"""One skipped step counts once, however many batches it holds."""

import pytest

from trainguard import GuardError, Limits

from ..helpers import batch_of, finite, train, with_fault

GOOD, BAD = batch_of(), with_fault(batch_of(), "nan-grad")
SMALL = Limits(budget_window=40, budget_warmup=8, max_lost_batches=4)


def steps(pattern, accumulate):
    """An "x" is a step with one bad gradient in it."""
    return [
        each
        for mark in pattern
        for each in [BAD if mark == "x" else GOOD] + [GOOD] * (accumulate - 1)
    ]


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("pattern", ["x..", ".x.", "..........x.x"])
def test_a_bad_step_that_is_larger_than_the_budget_does_not_end_the_run(make_guard, pattern, sync):
    guard = make_guard(limits=SMALL, sync=sync, locate=False)
    assert finite(train(steps(pattern, 8), guard, accumulate=8)[0])
    assert guard.summary().lost == 32 * pattern.count("x")


def test_the_default_budget_survives_accumulation_over_32(guard):
    assert finite(train(steps(".x.", 32), guard, accumulate=32)[0])


def test_an_earlier_small_loss_does_not_let_one_step_end_the_run(make_guard):
    data = [with_fault(GOOD, "nan-input"), *steps(".x", 8)[1:]]
    assert finite(train(data, make_guard(limits=SMALL), accumulate=8)[0])


@pytest.mark.parametrize(
    ("pattern", "limits", "words"),
    [
        ("xxxxx", Limits(max_lost_batches=4), "step 16: 4 batches in a row"),
        ("......" + ".x" * 5, SMALL, "step 48: 48 of the last 160"),
    ],
)
def test_bad_steps_that_recur_still_spend_it(make_guard, pattern, limits, words):
    with pytest.raises(GuardError, match=words):
        train(steps(pattern, 4), make_guard(limits=limits, locate=False), accumulate=4)


def test_skipped_steps_count_once_after_a_resume_too(make_guard):
    first, second = (make_guard(limits=Limits(max_lost_batches=3)) for _ in range(2))
    train(steps("xx", 4), first, accumulate=4)
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == first.state_dict()
    with pytest.raises(GuardError, match="step 12: 3 batches in a row"):
        train(steps("x", 4), second, accumulate=4)
