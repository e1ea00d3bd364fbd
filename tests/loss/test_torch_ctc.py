import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import ctc_loss

from trainguard import Guard, GuardError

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
    same,
    seen,
    state,
    train,
    with_fault,
)


def case(rows):
    """A batch with no subsampling, from the frames and the tokens of each row."""
    frames, tokens = zip(*rows)
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(len(rows), max(*frames, 1), 6, generator=generator)
    width = max(*map(len, tokens), 1)
    padded = torch.tensor([[*row, *[-100] * (width - len(row))] for row in tokens])
    return logits, torch.tensor(frames), padded, torch.tensor([len(row) for row in tokens])


def loss_and_gradient(batch, form="function", flat=False, wrap=lambda f: f, **options):
    logits = batch[0].to(DEVICE, copy=True).requires_grad_()

    def compute(batch):
        _, frames, targets, counts = batch
        targets = (targets[targets != -100] if flat else targets).to(DEVICE)
        log_probs = logits.log_softmax(-1).transpose(0, 1)
        if form == "module":
            return nn.CTCLoss(**options)(log_probs, targets, frames, counts)
        if form == "lists":
            return F.ctc_loss(
                log_probs, targets.int(), frames.tolist(), tuple(counts.tolist()), **options
            )
        return ctc_loss(log_probs, targets, frames, counts, **options)

    loss = wrap(compute)(batch)
    loss.sum().backward()
    return loss.detach(), logits.grad


ROWS = [(9, [1, 2, 3]), (3, [1, 2, 3, 4, 5]), (6, [4, 4, 4, 4]), (7, [4, 4, 4, 4]), (5, [])]


@pytest.mark.parametrize("form", ["function", "module", "lists"])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("flat", [False, True])
def test_unalignable_rows_count_as_under_zero_infinity(guard, form, reduction, flat):
    batch = case(ROWS)
    assert loss_and_gradient(batch, form, flat, reduction=reduction)[1].isnan().any()
    expected = loss_and_gradient(batch, form, flat, reduction=reduction, zero_infinity=True)
    assert same(loss_and_gradient(batch, form, flat, guard.loss, reduction=reduction), expected)
    assert seen(guard)[-1] == ("unalignable", "dropped", "batch 1 row 1", "batch 1 row 2")
    assert (
        "row 1 has 3 output frames, and its 5 tokens need 5; "
        "batch 1 row 2 has 6 output frames, and its 4 tokens need 7."
    ) in guard.incidents[-1].message


@pytest.mark.parametrize("mode", ["repair", "log", "strict"])
def test_the_users_zero_infinity_gives_the_same_numbers_and_names(make_guard, mode):
    guard, batch = make_guard(mode), case(ROWS)
    expected = loss_and_gradient(batch, zero_infinity=True)
    assert same(loss_and_gradient(batch, wrap=guard.loss, zero_infinity=True), expected)
    assert guard.incidents[-1].ids == ("batch 1 row 1", "batch 1 row 2")


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(1, 8), st.lists(st.integers(1, 3), max_size=6)),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
    st.sampled_from(["none", "mean", "sum"]),
)
def test_the_verdict_agrees_with_torchs(rows, flat, reduction):
    batch, guard = case(rows), Guard(overrides={"empty-text": "ignore"})
    infinite = loss_and_gradient(batch, reduction="none")[0].isinf().nonzero().flatten().tolist()
    expected = loss_and_gradient(batch, flat=flat, reduction=reduction, zero_infinity=True)
    assert same(loss_and_gradient(batch, flat=flat, wrap=guard.loss, reduction=reduction), expected)
    names = tuple(f"batch 1 row {row}" for row in infinite)
    assert seen(guard) == ([("unalignable", "dropped", *names)] if names else [])


@pytest.mark.parametrize("token", [-1, 6, 10**8])
@pytest.mark.parametrize("flat", [False, True])
def test_a_bad_token_never_reaches_the_kernel(guard, token, flat):
    good = case([(9, [1, 2]), (8, [3, 2, 1]), (7, [5])])
    losses, gradient = loss_and_gradient(good, reduction="none")
    losses[1] = gradient[1] = 0
    bad = case([(9, [1, 2]), (8, [3, 2, token]), (7, [5])])
    assert same(
        loss_and_gradient(bad, flat=flat, wrap=guard.loss, reduction="none"), (losses, gradient)
    )
    assert seen(guard) == [("bad-token", "dropped", "batch 1 row 1")]
    assert f"token id {token}, outside the vocabulary of 6" in guard.incidents[0].message


def test_log_mode_does_not_segfault_either(make_guard):
    guard = make_guard("log")
    assert loss_and_gradient(case([(9, [10**8])]), wrap=guard.loss)[0] > 0
    assert seen(guard) == [("bad-token", "logged", "batch 1 row 0")]


def test_the_blank_inside_a_target_is_logged(make_guard):
    guard, batch = make_guard("strict"), case([(9, [1, 5, 2]), (8, [0])])
    assert same(
        loss_and_gradient(batch, wrap=guard.loss, blank=5), loss_and_gradient(batch, blank=5)
    )
    assert seen(guard) == [("bad-token", "logged", "batch 1 row 0")]


@pytest.mark.parametrize("frames", [0, -1])
def test_a_row_with_no_output_frames(guard, frames):
    def compute(batch):
        log_probs = batch[0].to(DEVICE).log_softmax(-1).transpose(0, 1)
        return ctc_loss(log_probs, batch[2], torch.tensor([9, frames]), batch[3], reduction="none")

    assert guard.loss(compute)(case([(9, [1]), (2, [2])]))[1] == 0
    assert seen(guard) == [("unalignable", "dropped", "batch 1 row 1")]


def test_unbatched(guard):
    logits = torch.randn(3, 6, requires_grad=True, device=DEVICE)

    def compute(tokens):
        lengths = torch.tensor(3), torch.tensor(len(tokens))
        return ctc_loss(logits.log_softmax(-1), torch.tensor(tokens), *lengths, reduction="none")

    assert same(guard.loss(compute)([1, 2]), compute([1, 2]))
    assert same(guard.loss(compute)([1, 1, 1]).detach(), torch.zeros(()))


def test_minus_inf_scores_are_not_called_unalignable(guard):
    batch = case([(9, [1]), (8, [2])])

    def compute(batch):
        log_probs = batch[0].requires_grad_().log_softmax(-1).index_fill(2, torch.tensor([2]), -INF)
        log_probs = log_probs.to(DEVICE)
        return ctc_loss(log_probs.transpose(0, 1), *(batch[i] for i in (2, 1, 3)))

    assert guard.loss(compute)(batch).isfinite()
    assert seen(guard) == [("non-finite-loss", "dropped", "batch 1 row 1")]


def test_nan_rows_are_named_without_a_rerun_even_if_the_user_masks_them(make_guard):
    guard = make_guard(locate=False)

    def loss(model, batch):
        return compute_loss(model, batch, reduction="none").nan_to_num(0).sum()

    assert finite(
        train([with_fault(batch_of(), "nan-loss", 2)], guard, net(norm=False), loss=loss)[0]
    )
    assert seen(guard) == [("non-finite-loss", "skipped", "batch 1 row 2")]


@pytest.mark.parametrize("rows", [[0, 1, 2, 3] * 2, [0, 1, 2], [3, 2, 1, 0], [0, 2, 3, 1]])
def test_loss_rows_that_are_not_batch_rows(make_guard, rows):
    def loss(model, batch):
        return compute_loss(model, [part[rows] for part in batch])

    clean = state(*train(batches(), make_guard("strict"), loss=loss))
    assert same(clean, state(*train(batches(), loss=loss)))
    guard = make_guard()
    assert finite(train([with_fault(batch_of(), "unalignable")], guard, loss=loss)[0])
    # Only a batch that is repeated whole shows which row is whose.
    assert seen(guard) == [("unalignable", "dropped", *["batch 1 row 1"] * (len(rows) == 8))]
    assert guard.incidents[0].details["loss_rows"] == [i for i, row in enumerate(rows) if row == 1]


def test_intermediate_losses_report_a_row_once(guard):
    train(
        [with_fault(batch_of(), "unalignable")],
        guard,
        loss=lambda model, batch: sum(compute_loss(model, batch) for _ in "ab"),
    )
    assert len(guard.incidents) == 1 and guard.summary().lost == 1


def test_other_threads_and_later_calls_get_torchs_own(guard):
    original, batch, results = torch.ctc_loss, case(ROWS), []

    def elsewhere():
        results.append(loss_and_gradient(batch)[0])

    @guard.loss
    def compute():
        thread = threading.Thread(target=elsewhere)
        thread.start(), thread.join()
        raise KeyError

    with pytest.raises(KeyError):
        compute()
    assert results == [INF] and torch.ctc_loss is original


def test_scripting_works_inside_the_loss(guard):
    batch = case(ROWS[:1])
    arguments = batch[0].to(DEVICE).log_softmax(-1).transpose(0, 1), batch[2], batch[1], batch[3]
    assert guard.loss(lambda: torch.jit.script(nn.CTCLoss())(*arguments))() == ctc_loss(*arguments)


def test_skip_mode_loses_the_whole_batch(make_guard):
    for sync in (True, False):
        guard = make_guard("skip", sync=sync)
        loss, gradient = loss_and_gradient(case(ROWS[:2]), wrap=guard.loss)
        assert loss == 0 and not gradient.any() and guard.summary().lost == 2


@on_cpu
def test_torchs_own_errors_stay_its_own(guard):
    with pytest.raises(RuntimeError) as caught:
        guard.loss(
            lambda: ctc_loss(torch.full((3, 1, 4), NAN), torch.ones(1, 1).long(), [9], [1])
        )()
    assert not isinstance(caught.value, GuardError)


@pytest.mark.filterwarnings("ignore:Anomaly")
def test_anomaly_mode_does_not_raise_for_a_row_that_is_left_out(guard):
    with torch.autograd.detect_anomaly():
        model, _ = train([with_fault(batch_of(), "unalignable")], guard)
    assert finite(model) and seen(guard) == [("unalignable", "dropped", "batch 1 row 1")]
