"""k2's transducer losses. They must pass on k2 1.23 and on 1.24, whose checks differ."""

import importlib.util

import pytest
import torch

from trainguard import GuardError

from ..helpers import DEVICE, NAN, quarantine, same, seen
from ..loops import lhotse_batch, named
from .test_k2 import IS_NEW, TOKENS, VOCABULARY, new_k2, old_k2, with_row

pytestmark = [pytest.mark.k2, pytest.mark.on("cpu", "cuda")]
if importlib.util.find_spec("k2"):
    import k2
    from k2 import get_rnnt_prune_ranges, rnnt_loss_pruned


# The width of each prune range that k2 has given.
widths = []


def rnnt(
    tokens,
    kind,
    wrap=lambda f: f,
    reduction="none",
    frames=(10, 5, 3, 4),
    spoil=None,
    batch=None,
    **options,
):
    width, generator = max(map(len, tokens)), torch.Generator().manual_seed(0)
    am = torch.randn(4, 10, VOCABULARY, generator=generator).to(DEVICE).requires_grad_()
    lm = torch.randn(4, 20, VOCABULARY, generator=generator).to(DEVICE).requires_grad_()

    def compute(batch):
        symbols = torch.tensor([row + [0] * (width - len(row)) for row in tokens], dtype=torch.long)
        boundary = torch.tensor([[0, 0, len(row), n] for row, n in zip(tokens, frames)])
        symbols, boundary = symbols.to(DEVICE), boundary.to(DEVICE)
        own_lm = lm[:, : width + 1]
        own_am = am if spoil is None else am.index_fill(0, torch.tensor([spoil]).to(DEVICE), NAN)
        common = {"boundary": boundary, "reduction": reduction, **options}
        if kind == "joint":
            return k2.rnnt_loss(own_am[:, :, None] + own_lm[:, None], symbols, 0, **common)
        if kind == "simple":
            return k2.rnnt_loss_simple(own_lm, own_am, symbols, 0, **common)
        smoothed, grads = k2.rnnt_loss_smoothed(
            own_lm, own_am, symbols, 0, return_grad=True, **common
        )
        if kind == "smoothed":
            return smoothed
        ranges = get_rnnt_prune_ranges(*grads, boundary, 3)
        widths.append(ranges.shape[2])
        logits = sum(k2.do_rnnt_pruning(own_am, own_lm, ranges))
        common.update({"use_hat_loss": True} if kind == "hat" else {})
        return rnnt_loss_pruned(logits, symbols, ranges, 0, **common)

    loss = wrap(compute)(batch or lhotse_batch([10 * n for n in (10, 5, 3, 4)]))
    loss.sum().backward()
    return loss.detach(), am.grad, lm.grad


KINDS = ["simple", "smoothed", "pruned", "joint", pytest.param("hat", marks=new_k2)]
TYPES = ["regular", "modified", "constrained"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("rnnt_type", TYPES)
def test_clean_rnnt_is_bit_identical(make_guard, kind, reduction, rnnt_type):
    guard, options = make_guard("strict"), {"reduction": reduction, "rnnt_type": rnnt_type}
    assert same(rnnt(TOKENS, kind, guard.loss, **options), rnnt(TOKENS, kind, **options))
    assert guard.incidents == []


def left_out(result, row):
    losses, am, lm = result
    others = [index for index in range(4) if index != row]
    return (
        losses[row] == 0
        and (losses[others] > 0).all()
        and not am[row].any()
        and lm.isfinite().all()
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("token", [-3, 10**8])
@pytest.mark.parametrize("rnnt_type", TYPES)
def test_rnnt_bad_token(guard, kind, token, rnnt_type):
    assert left_out(rnnt(with_row(1, [1, token]), kind, guard.loss, rnnt_type=rnnt_type), 1)
    assert seen(guard) == [("bad-token", "dropped", "batch 1 row 1")]


@old_k2
def test_pruned_rnnt_with_too_many_tokens_a_frame(guard):
    tokens = with_row(2, [1, 2, 3] * 3)
    unguarded = rnnt(tokens, "pruned")[0]
    assert unguarded.isinf().tolist() == [False, False, True, False]
    assert left_out(rnnt(tokens, "pruned", guard.loss), 2)
    assert seen(guard) == [("unalignable", "dropped", "batch 1 row 2")]
    assert "has 3 output frames, and its 9 tokens need 5" in guard.incidents[0].message
    assert rnnt(tokens, "pruned", guard.loss, "mean")[0] == unguarded.nan_to_num(posinf=0).mean()


CROWDED, NAMES = with_row(2, [1, 2, 3] * 3), named("a", (100, 50, 30, 40))


@new_k2
@pytest.mark.parametrize("kind", ["pruned", "hat"])
@pytest.mark.parametrize("mode", ["repair", "skip", "strict"])
def test_a_row_that_widens_the_range_is_named_and_trains(make_guard, mode, kind):
    guard = make_guard(mode)
    assert same(rnnt(CROWDED, kind, guard.loss, batch=NAMES), rnnt(CROWDED, kind))
    assert seen(guard) == [("prune-range", "logged", "a2")] and quarantine(guard) == set()
    assert "9 tokens in 3 output frames, which widened the prune range from 3 to 4" in str(
        guard.incidents[0]
    )
    assert guard.incidents[0].details["range"] == widths[-1:] == [4]


@pytest.mark.parametrize("others", ["repair", "log"])
def test_a_row_that_would_widen_the_range_is_dropped_on_request(make_guard, others):
    guard = make_guard(others, overrides={"prune-range": "repair"})
    assert left_out(rnnt(CROWDED, "pruned", guard.loss, batch=NAMES), 2) and widths[-1] == 3
    assert seen(guard) == [("prune-range", "dropped", "a2")] and quarantine(guard) == {"a2"}
    with pytest.raises(GuardError, match="needs a prune range of 4, not 3"):
        rnnt(CROWDED, "pruned", make_guard(overrides={"prune-range": "strict"}).loss)


def test_a_row_that_is_left_out_does_not_widen_the_range(guard):
    assert left_out(rnnt(with_row(2, [1, 2, 99] * 3), "pruned", guard.loss), 2) and widths[-1] == 3
    assert seen(guard) == [("bad-token", "dropped", "batch 1 row 2")]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rnnt_type", TYPES)
def test_a_row_with_no_frames(guard, kind, rnnt_type):
    result = rnnt(TOKENS, kind, guard.loss, frames=(10, 5, 0, 4), rnnt_type=rnnt_type)
    assert left_out(result, 2) and result[1].isfinite().all()
    assert [row[:2] for row in seen(guard)] == [("unalignable", "dropped")]


def test_k2_is_as_it_was_after_the_call(guard):
    code = get_rnnt_prune_ranges.__code__
    rnnt(TOKENS, "pruned", guard.loss)
    assert get_rnnt_prune_ranges.__code__ is code


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rnnt_type", TYPES[1:])
@pytest.mark.parametrize("count", [4, 15])
def test_modified_rnnt_needs_a_frame_for_each_token(guard, kind, rnnt_type, count):
    tokens = with_row(2, ([1, 2, 3] * 5)[:count])
    result = rnnt(tokens, kind, guard.loss, rnnt_type=rnnt_type)
    assert left_out(result, 2) and result[1].isfinite().all()
    assert seen(guard) == [("unalignable", "dropped", "batch 1 row 2")]
    assert f"3 output frames, and its {count} tokens need {count}" in guard.incidents[0].message


@pytest.mark.parametrize("kind", KINDS)
def test_more_tokens_than_the_batch_has_frames(guard, kind):
    tokens = with_row(1, [1, 2, 3] * 5)
    if IS_NEW:
        assert same(rnnt(tokens, kind, guard.loss), rnnt(tokens, kind))
        return
    with pytest.raises(AssertionError):
        rnnt(tokens, kind)
    assert left_out(rnnt(tokens, kind, guard.loss), 1)
    assert seen(guard) == [("unalignable", "dropped", "batch 1 row 1")]


@pytest.mark.parametrize("kind", KINDS)
def test_rnnt_nan(guard, kind):
    assert not any(part.any() for part in rnnt(TOKENS, kind, guard.loss, spoil=3))
    assert seen(guard) == [("non-finite-loss", "skipped", "batch 1 row 3")]


def test_a_boundary_past_the_output(guard):
    with pytest.raises(GuardError, match=r"boundary is \[0, 0, 2, 12\].*That is batch 1 row 0"):
        rnnt(TOKENS, "smoothed", guard.loss, frames=(12, 5, 3, 4))


@pytest.mark.parametrize("kind", [pytest.param("simple", marks=old_k2), "pruned"])
def test_all_empty_batches_are_skipped_once_rnnt_is_in_use(guard, kind):
    empty = [lhotse_batch([20, 20], texts=["", ""])]
    assert len(list(guard.loader(empty))) == 1
    with pytest.raises(GuardError, match="every transcript of the batch is empty"):
        rnnt([[]] * 4, kind, guard.loss)
    assert list(guard.loader(empty)) == [] and seen(guard)[-1][:2] == ("empty-text", "skipped")


@new_k2
def test_all_empty_batches_train_where_k2_takes_them(guard):
    assert same(rnnt([[]] * 4, "simple", guard.loss), rnnt([[]] * 4, "simple"))
    assert len(list(guard.loader([lhotse_batch([20, 20], texts=["", ""])]))) == 1
