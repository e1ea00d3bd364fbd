import signal
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from trainguard import GuardError

from ..helpers import DEVICE, INF, NAN, on_cpu, run_python, same, seen
from ..loops import lhotse_batch

pytestmark = [pytest.mark.k2, pytest.mark.on("cpu", "cuda")]
IS_NEW = find_spec("k2") is not None and hasattr(
    import_module("k2.rnnt_loss"), "get_hat_logprobs_pruned"
)
# These tests are for one k2 or the other. They are deselected, since --require-k2 allows no skip.
old_k2, new_k2 = (pytest.mark.on(*["cpu", "cuda"] * holds) for holds in (not IS_NEW, IS_NEW))
VOCABULARY = 8
# Not sorted, so that k2's rows are not the batch's.
FRAMES = [10, 20, 12, 16]
TOKENS = [[1, 2], [3, 4, 5], [6], [2, 2]]


@pytest.fixture
def k2():
    import k2

    return k2


def with_row(row, tokens):
    return [tokens if index == row else each for index, each in enumerate(TOKENS)]


def run(score, wrap=lambda f: f, batch=None, spoil=None, segments=None):
    """`score` gets the dense FSA, and the order that sorted its rows."""
    import k2

    batch = batch or lhotse_batch(FRAMES, features=VOCABULARY)
    logits = batch["inputs"].to(DEVICE, copy=True).requires_grad_()

    def compute(batch):
        keys = ("sequence_idx", "start_frame", "num_frames")
        table = torch.stack([batch["supervisions"][key] for key in keys], 1)
        order = table[:, 2].argsort(descending=True)
        scores = (
            logits if spoil is None else logits.index_fill(0, torch.tensor([spoil]).to(DEVICE), NAN)
        )
        table = table[order] if segments is None else torch.tensor(segments, dtype=torch.int32)
        return score(k2.DenseFsaVec(scores.log_softmax(-1), table), order.tolist())

    loss = wrap(compute)(batch)
    loss.sum().backward()
    return loss.detach(), logits.grad


def ctc(tokens, reduction="sum", module=False, graphs=None):
    import k2

    def score(dense, order):
        graph = (graphs or k2.ctc_graph([tokens[row] for row in order])).to(DEVICE)
        counts = torch.tensor([len(tokens[row]) for row in order], device=DEVICE)
        if module:
            return k2.CtcLoss(10, reduction)(graph, dense, target_lengths=counts)
        return k2.ctc_loss(graph, dense, reduction=reduction, target_lengths=counts)

    return score


@pytest.mark.parametrize("module", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_clean_ctc_is_bit_identical(make_guard, module, reduction):
    score = ctc(TOKENS, reduction, module)
    assert same(run(score, make_guard("strict").loss), run(score))


@pytest.mark.parametrize("module", [False, True])
@pytest.mark.parametrize(
    ("tokens", "code", "words"),
    [
        ([4] * 6, "unalignable", "has 10 output frames, and its graph needs 11"),
        ([1, 10**8], "bad-token", "token id 100000000, outside the vocabulary of 8"),
        ([1, 8], "bad-token", "token id 8"),
    ],
)
def test_the_right_cut_is_named_and_left_out(guard, module, tokens, code, words):
    losses, gradient = run(ctc(TOKENS, "none"))
    losses[3] = gradient[0] = 0
    assert same(run(ctc(with_row(0, tokens), "none", module), guard.loss), (losses, gradient))
    assert (
        seen(guard) == [(code, "dropped", "batch 1 row 0")] and words in guard.incidents[0].message
    )
    mean = run(ctc(with_row(0, tokens), "mean", module), guard.loss)[0]
    assert mean == (losses / torch.tensor([3, 2, 1, 1], device=DEVICE)).mean()


@on_cpu
def test_unguarded_an_unalignable_row_is_inf():
    assert run(ctc(with_row(0, [4] * 6)))[0] == INF


@old_k2
@on_cpu
def test_unguarded_a_large_id_segfaults():
    script = "from tests.loss.test_k2 import *; run(ctc(with_row(0, [10**8])))"
    assert run_python("-c", script).returncode == -signal.SIGSEGV


def test_every_row_unalignable(guard):
    loss, gradient = run(ctc([[4] * 15] * 4), guard.loss)
    assert loss == 0 and not gradient.any() and guard.summary().lost == 4


def test_packed_rows_are_told_apart(make_guard):
    guard = make_guard(overrides={"supervision-mismatch": "ignore"})
    batch = lhotse_batch([10, 20, 12], 30, [0, 0, 1], [0, 10, 0], features=VOCABULARY)
    run(ctc([[1], [2], [4] * 7]), guard.loss, batch)
    assert seen(guard) == [("unalignable", "dropped", "batch 1 row 1")]


def pathless(k2, kind):
    graphs = [k2.ctc_graph([TOKENS[row]])[0] for row in (1, 3, 2, 0)]
    graphs = [k2.Fsa(graph.arcs) for graph in graphs]
    stuck = k2.Fsa.from_str("0 0 0 0\n0 1 1 0\n2 3 -1 0\n3")
    graphs[1] = k2.connect(stuck) if kind == "empty" else stuck
    return k2.create_fsa_vec(graphs)


@pytest.mark.parametrize("kind", ["empty", "stuck"])
def test_no_path(guard, k2, kind):
    losses, _ = run(ctc(TOKENS, "none", graphs=pathless(k2, kind)), guard.loss)
    assert (losses == 0).tolist() == [False, True, False, False]
    assert seen(guard) == [("no-path", "dropped", "batch 1 row 3")]


def test_nan_is_not_taken_for_unalignable(guard):
    loss, gradient = run(ctc(TOKENS), guard.loss, spoil=2)
    assert loss == 0 and not gradient.any()
    assert seen(guard) == [("non-finite-loss", "skipped", "batch 1 row 2")]


def mmi(tokens, paired):
    """Masks `num - den` itself, as icefall's LF-MMI does."""
    import k2
    from k2 import intersect_dense

    def total(graphs, dense, **options):
        return intersect_dense(graphs, dense, 10.0, **options).get_tot_scores(True, True)

    def score(dense, order):
        num = k2.Fsa(k2.ctc_graph([tokens[row] for row in order]).arcs)
        den = k2.Fsa(k2.create_fsa_vec([k2.ctc_topo(VOCABULARY - 1)]).arcs)
        if paired:
            picks = torch.tensor([0, 4, 1, 4, 2, 4, 3, 4], dtype=torch.int32)
            a_to_b_map = torch.arange(4, dtype=torch.int32).repeat_interleave(2)
            both = total(k2.index_fsa(k2.cat([num, den]), picks), dense, a_to_b_map=a_to_b_map)
            scores = both[::2] - both[1::2]
        else:
            shared = k2.intersect_dense_pruned(den, dense, 20.0, 8.0, 30, 1000)
            scores = total(num, dense) - shared.get_tot_scores(True, True)
        return -scores[scores.isfinite()].sum()

    return score


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("tokens", [TOKENS, with_row(2, [4] * 7)])
@on_cpu
def test_lattices_are_reported_and_never_altered(make_guard, paired, tokens):
    guard = make_guard("strict")
    assert same(run(mmi(tokens, paired), guard.loss), run(mmi(tokens, paired)))
    assert seen(guard) == ([] if tokens is TOKENS else [("unalignable", "logged", "batch 1 row 2")])


def test_one_shared_graph(make_guard, k2, caplog):
    score = ctc(TOKENS, graphs=k2.ctc_graph([[1, 2]]))
    assert same(run(score, make_guard("strict").loss), run(score))
    assert run(ctc(TOKENS, "none", graphs=k2.ctc_graph([[1, 2]])))[0].shape == (1,)
    assert "scored only the first of 4 segments" in caplog.text


@on_cpu
def test_a_bad_token_in_a_lattice_of_your_own_raises(guard):
    with pytest.raises(GuardError, match=r"token id 100000000.*That is batch 1 row 2\."):
        run(mmi(with_row(2, [10**8]), paired=True), guard.loss)


@pytest.mark.parametrize("mode", ["repair", "log"])
@pytest.mark.parametrize(
    ("graphs", "segments", "words"),
    [
        (3, [[1, 0, 20], [0, 0, 10]], "3 graphs for 2 segments.*batch 1 row 0, batch 1 row 1"),
        (2, [[0, 0, 10], [1, 0, 20]], "unsorted: 10, 20 frames. That is batch 1 row 1"),
        (2, [[1, 0, 25], [0, 0, 10]], r"\[1, 0, 25\].*20 frames.*That is batch 1 row 1"),
        (2, [[1, 0, 20], [2, 0, 10]], r"\[2, 0, 10\].*2 rows"),
    ],
)
def test_bad_loss_input_never_reaches_k2(make_guard, k2, mode, graphs, segments, words):
    score, batch = (
        ctc(TOKENS, graphs=k2.ctc_graph(TOKENS[:graphs])),
        lhotse_batch([10, 20], features=8),
    )
    with pytest.raises(GuardError, match=words) as caught:
        run(score, make_guard(mode).loss, batch, segments=segments)
    assert caught.value.incident.code == "bad-loss-input"


@pytest.mark.parametrize(("reduction", "infinite"), [("none", 1), ("sum", 0)])
@on_cpu
def test_evaluation_leaves_a_row_out_only_of_a_sum(guard, k2, reduction, infinite):
    def scores(batch):
        dense = k2.DenseFsaVec(
            batch["inputs"].log_softmax(-1), torch.tensor([[0, 0, 20], [1, 0, 10]]).int()
        )
        return k2.ctc_loss(k2.ctc_graph([[1], [4] * 6]), dense, reduction=reduction)

    def rnnt_scores(batch):
        boundary = torch.tensor([[0, 0, 1, 20], [0, 0, 11, 10]])
        lm, symbols = torch.randn(2, 12, VOCABULARY), torch.ones(2, 11).long()
        options = {"boundary": boundary, "rnnt_type": "modified", "reduction": reduction}
        return k2.rnnt_loss_simple(lm, batch["inputs"], symbols, 0, **options)

    for function in (scores, rnnt_scores):
        with torch.no_grad():
            result = guard.loss(function)(lhotse_batch([20, 10], features=VOCABULARY))
        assert result.isinf().sum() == infinite
    action = "logged" if infinite else "dropped"
    assert [row[:2] for row in seen(guard) if row[0] == "unalignable"] == [
        ("unalignable", action)
    ] * 2


@on_cpu
def test_evaluation_keeps_an_infinite_score_that_the_model_earned(guard, k2):
    def score(batch):
        scores = batch["inputs"].log_softmax(-1).index_fill(2, torch.tensor([1]), -INF)
        dense = k2.DenseFsaVec(scores, torch.tensor([[0, 0, 20], [1, 0, 10]]).int())
        return k2.ctc_loss(k2.ctc_graph([[1], [2]]), dense)

    with torch.no_grad():
        assert guard.loss(score)(lhotse_batch([20, 10], features=VOCABULARY)) == INF
    assert guard.summary().lost == 0


@pytest.mark.parametrize(("logged", "masked"), [("no-path", 3), ("unalignable", 1)])
def test_each_cause_of_an_empty_lattice_follows_its_own_override(make_guard, k2, logged, masked):
    guard, graphs = (
        make_guard(overrides={logged: "log", "non-finite-loss": "log"}),
        pathless(k2, "stuck"),
    )
    long = k2.Fsa(k2.ctc_graph([[4] * 6])[0].arcs)
    graphs = k2.create_fsa_vec([graphs[0], graphs[1], graphs[2], long])
    losses, _ = run(ctc(TOKENS, "none", graphs=graphs), guard.loss)
    assert (losses == 0).nonzero().flatten().tolist() == [masked] and losses.isinf().sum() == 1
    assert guard.summary().lost == 1


def test_a_segment_with_no_frames(guard, k2):
    score, batch = ctc(TOKENS, graphs=k2.ctc_graph(TOKENS[:2])), lhotse_batch([10, 20], features=8)
    segments = [[1, 0, 20], [0, 0, 0]]
    try:
        run(score, batch=batch, segments=segments)
    except AssertionError:
        # k2 1.23 rejects it.
        with pytest.raises(GuardError, match=r"\[0, 0, 0\].*That is batch 1 row 0"):
            run(score, guard.loss, batch, segments=segments)
    else:
        assert run(score, guard.loss, batch, segments=segments)[0].isfinite()
        assert seen(guard) == [("unalignable", "dropped", "batch 1 row 0")]


@pytest.mark.parametrize("has_decoder", [True, False])
def test_a_row_that_still_trains_a_decoder_is_not_counted_as_lost(guard, has_decoder):
    def score(dense, order):
        loss = ctc(with_row(0, [1, 2] * 6))(dense, order)
        return loss + dense.scores[:, 1:].exp().square().sum() if has_decoder else loss

    run(score, guard.loss)
    assert ("still trains the other terms" in guard.incidents[0].message) == has_decoder
    assert guard.summary().lost == (not has_decoder)
