"""Evaluation never gets a better score than it earned, and training is known by what happens."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import DataLoader
from torchaudio.functional import rnnt_loss

from trainguard import GuardError

from ..batch.test_items import collate, items
from ..helpers import (
    DEVICE,
    INF,
    batch_of,
    batches,
    compute_loss,
    finite,
    quarantine,
    same,
    seen,
    state,
    train,
    with_fault,
)
from ..loops import LONG, ctc, guarded, named, parts, plain_loss, rows_of, steady_net, step

SYNC = pytest.mark.parametrize("sync", [True, False])


def setting_its_mode(model, batch, trains):
    with torch.set_grad_enabled(trains):
        return compute_loss(model.train(trains), batch)


@pytest.mark.parametrize("fault", ["unalignable", "exception"])
def test_a_function_that_sets_the_mode_gives_the_score_of_the_other_rows(guard, fault):
    model, loss = guard.model(steady_net()), guard.loss(setting_its_mode)
    held_out = guard.loader([with_fault(batch_of(), fault), batch_of(1)])
    for loader, trains in (held_out, False), (guard.loader(batches(2)), True), (held_out, False):
        scores = [loss(model, batch, trains) for batch in loader]
        if trains:
            sum(scores).backward()
    others = [each[[0, 2, 3]] for each in batch_of()]
    assert torch.allclose(scores[0], setting_its_mode(model, others, False))


def test_a_batch_that_cannot_be_sliced_is_collated_again_for_its_score(guard):
    def with_indexes(rows):
        translated = [at for at, row in enumerate(rows) if len(row["audio"]) < 22]
        return dict(zip("wxyz", collate(rows)), translated=torch.tensor(translated))

    def per_row(model, batch):
        return compute_loss(model, [batch[key] for key in "wxyz"], reduction="sum") / len(
            batch["w"]
        )

    data, model = items(4, lengths=(24, 20, 18, 16)), guard.model(steady_net()).eval()
    data[2]["tokens"] = [1, 2] * 9
    loader = DataLoader(data, batch_sampler=[[3, 1, 0], [0, 1, 2, 3]], collate_fn=with_indexes)
    with torch.no_grad():
        scores = [guard.loss(per_row)(model, batch) for batch in guard.loader(loader)]
    assert torch.allclose(*scores)


def collapsed(model, batch, **options):
    """Row 1 gives every token but the blank a score of -inf."""
    inputs, texts, frames = parts(batch)
    scores = model(inputs).clone()
    scores[1, :, 1:] = -INF
    return ctc(scores, texts, frames, **options)


@SYNC
@pytest.mark.parametrize("mode", ["repair", "skip", "strict"])
@pytest.mark.parametrize("how", ["no_grad", "inference_mode", "eval alone"])
def test_an_infinite_score_that_the_model_earned_stays(make_guard, how, mode, sync):
    guard = make_guard(mode, sync=sync)
    model = guard.model(steady_net()).eval()
    with getattr(torch, how, torch.enable_grad)():
        assert guard.loss(collapsed)(model, named("a")) == INF
    assert guard.summary().lost == 0 and quarantine(guard) == set()
    assert seen(guard) == [("non-finite-loss", "logged", "a1")]


@SYNC
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_an_unalignable_row_is_left_out_but_no_row_left_is_not_zero(make_guard, reduction, sync):
    guard = make_guard(sync=sync)
    model, loss = guard.model(steady_net()).eval(), guard.loss(plain_loss)
    with torch.no_grad():
        expected = plain_loss(model, named("a", long=1), reduction=reduction, zero_infinity=True)
        # The mean is that of the two rows that are left, and counts no third as perfect.
        expected = expected.item() * (1.5 if reduction == "mean" else 1)
        actual = loss(model, named("a", long=1), reduction=reduction)
        assert actual.item() == pytest.approx(expected)
        assert loss(model, named("b", texts=[LONG] * 3), reduction=reduction) == INF
    assert guard.summary().lost == 4 and quarantine(guard) == {"a1", "b0", "b1", "b2"}
    assert "No row is left, so the loss is infinite" in guard.incidents[1].message
    assert [each.code for each in guard.incidents] == ["unalignable"] * 2


def test_a_score_for_each_row_keeps_its_inf(guard):
    model = guard.model(steady_net()).eval()
    with torch.no_grad():
        expected = plain_loss(model, named("a", long=1), reduction="none")
        assert same(guard.loss(plain_loss)(model, named("a", long=1), reduction="none"), expected)
    assert seen(guard)[0] == ("unalignable", "logged", "a1") and quarantine(guard) == {"a1"}


@pytest.mark.parametrize(("reduction", "infinite"), [("none", [False, True]), ("sum", False)])
def test_a_bad_token_in_an_rnnt_score_is_no_zero(guard, reduction, infinite):
    numbers = [torch.tensor(each).int().to(DEVICE) for each in ([[1], [99]], [3, 3], [1, 1])]
    score = guard.loss(
        lambda: rnnt_loss(torch.randn(2, 3, 2, 5).to(DEVICE), *numbers, 0, -1, reduction)
    )
    with torch.no_grad():
        assert score().isinf().tolist() == infinite
    assert guard.incidents[0].code == "bad-token"


def best_of_two(model, batch, detach=False, reduction="none"):
    inputs, texts, frames = parts(batch)
    log_probs, choices = model(inputs), [texts, [LONG] * 3]
    with torch.set_grad_enabled(detach):
        scores = [ctc(log_probs.detach(), each, frames, reduction) for each in choices]
    best = torch.stack(scores).argmin(0).expand(3)
    return ctc(log_probs, [choices[pick][row] for row, pick in enumerate(best)], frames)


@pytest.mark.parametrize("options", [{}, {"detach": True}, {"reduction": "sum"}])
@pytest.mark.parametrize("mode", ["repair", "skip", "strict"])
def test_ranking_alternatives_inside_training_is_no_fault(make_guard, mode, options):
    def loss(model, batch):
        return best_of_two(model, batch, **options)

    guard, data = make_guard(mode), [named("a"), named("b")]
    assert same(state(*train(data, guard, loss=loss)), state(*train(data, loss=loss)))
    assert guard.incidents == []


def test_ranking_alternatives_in_evaluation_quarantines_nothing(guard):
    model = guard.model(steady_net()).eval()
    with torch.no_grad():
        assert guard.loss(best_of_two)(model, named("a")) == best_of_two(model, named("a"))
    assert quarantine(guard) == set()


class Mount:
    def __init__(self, gone=False):
        self.gone = gone

    def __len__(self):
        return 30

    def __getitem__(self, index):
        if self.gone:
            raise FileNotFoundError("the mount is gone")
        return batch_of(index)


@pytest.mark.parametrize("loss_guarded", [True, False])
@pytest.mark.parametrize("from_the_start", [False, True])
def test_training_in_eval_mode_has_a_budget(guard, from_the_start, loss_guarded):
    data = Mount(gone=from_the_start)
    model, optimizer = guarded(guard, steady_net().eval())
    loss = guard.loss(compute_loss) if loss_guarded else compute_loss
    loader = guard.loader(DataLoader(data, batch_size=None))
    with pytest.raises(GuardError, match="25 batches in a row"):
        for _ in range(2):
            for batch in loader:
                step(optimizer, loss(model, batch))
            data.gone = True


@pytest.mark.parametrize("mode", ["repair", "strict"])
def test_training_in_eval_mode_is_bit_identical_and_counts_its_steps(make_guard, mode):
    guard = make_guard(mode)
    actual = train(batches(3), guard, steady_net().eval())
    assert same(state(*actual), state(*train(batches(3), None, steady_net().eval())))
    assert guard.summary().steps == 3 and guard.incidents == []


def test_a_bad_first_batch_in_eval_mode_costs_only_itself(guard):
    data = [with_fault(batch_of(), "nan-loss"), batch_of()]
    actual = train(data, guard, steady_net().eval(), accumulate=2)
    assert same(state(*actual), state(*train(batches(1), None, steady_net().eval())))
    assert [(i.action, i.step) for i in guard.incidents] == [("logged", 0), ("skipped", 1)]


def test_validation_beside_training_in_eval_mode_is_still_validation(guard):
    model, optimizer = guarded(guard, steady_net().eval())
    loss = guard.loss(collapsed)
    for batch in guard.loader([named("a", (24, 20), texts=["ab", ""])] * 2):
        step(optimizer, loss(model, batch))
    assert [loss(model, batch).item() for batch in guard.loader([named("v")])] == [INF]
    assert guard.summary().steps == 2


@pytest.mark.parametrize("inside", [False, True])
def test_validation_that_forgets_eval_takes_no_steps_and_no_budget(guard, inside):
    model = guard.model(steady_net())
    loss = guard.loss(torch.no_grad()(plain_loss) if inside else plain_loss)
    with torch.set_grad_enabled(inside):
        for batch in guard.loader([named("a"), *[named("b", nan=slice(None))] * 30]):
            loss(model, batch)
    assert (guard.summary().steps, guard.summary().lost) == (0, 90)


@SYNC
@pytest.mark.parametrize("fused", [False, True])
def test_validation_under_inference_mode_may_come_first(make_guard, sync, fused):
    if fused and torch.__version__ < "2.4":
        pytest.skip("needs fused Adam on the CPU")

    def run(guard):
        model, optimizer = guarded(guard, **({"fused": True} if fused else {}))
        loss = guard.loss(compute_loss)
        # This moves the buffers, so the guard finds them anew in inference mode.
        model.double().float()
        with torch.inference_mode():
            loss(model.eval(), batch_of(9))
        return train(guard.loader(batches(3)), None, model.train(), optimizer, loss)

    actual = run(make_guard(sync=sync))
    assert same(state(*actual), state(*run(make_guard("off")))) and finite(actual[0])


@pytest.mark.parametrize("count", ["frames", "rows", "alone"])
@pytest.mark.parametrize("locate", [True, False])
def test_a_row_that_the_loss_leaves_out_leaves_the_count_beside_it_too(make_guard, locate, count):
    guard = make_guard(locate=locate)

    def validate(model, batch):
        frames = torch.div(parts(batch)[2], 4, rounding_mode="floor").sum().item()
        rows = len(parts(batch)[1])
        info = {"frames": frames} if count == "frames" else {"rows": rows, "errors": 3}
        return plain_loss(model, batch), frames if count == "alone" else info

    with torch.no_grad():
        _, info = guard.loss(validate)(guard.model(steady_net()).eval(), named("a", long=1))
    assert info == {"frames": {"frames": 10}, "rows": {"rows": 2, "errors": 3}, "alone": 10}[count]


def test_a_score_with_a_divisor_of_its_own_is_that_of_the_other_rows(guard):
    calls = []

    def score(model, batch):
        inputs, texts, frames = parts(batch)
        calls.append(len(texts))
        loss = ctc(model(inputs), texts, frames, reduction="sum") / len(texts)
        return loss, {"letters": sum(map(len, texts))}, inputs[:, 0]

    model, data = guard.model(steady_net()).eval(), [named("a", long=2)]
    with torch.no_grad():
        (actual,) = [guard.loss(score)(model, batch) for batch in guard.loader(data)]
        inputs, texts, frames = parts(data[0])
        expected = ctc(model(inputs[:2]), texts[:2], frames[:2], reduction="sum") / 2
    assert torch.allclose(actual[0], expected) and actual[1] == {"letters": len("".join(texts[:2]))}
    assert torch.equal(actual[2], inputs[:, 0]) and calls == [2]


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_row_that_zero_infinity_takes_is_named_and_stays_in_the_evaluation_set(guard, reduction):
    model, loss = guard.model(steady_net()).eval(), guard.loss(plain_loss)
    with torch.no_grad():
        loss(model, named("a", long=1), reduction=reduction, zero_infinity=True)
    assert [(i.code, *i.ids) for i in guard.incidents] == [("unalignable", "a1")]
    assert quarantine(guard) == set()


def test_a_loss_that_an_unalignable_row_makes_infinite_gets_that_rows_advice(guard):
    model = guard.model(steady_net()).eval()
    loss = guard.loss(lambda model, batch: plain_loss(model, batch, reduction="none").sum())
    with torch.no_grad():
        assert loss(model, named("a", long=1)) == INF
    row, total = guard.incidents
    assert (total.code, total.ids) == ("non-finite-loss", ("a1",))
    assert total.details["fix"] == row.details["fix"]


@pytest.mark.parametrize("has_rows", [False, True])
def test_a_batch_that_fails_once_a_row_is_dropped_adds_to_no_total(guard, has_rows):
    model, optimizer = guarded(guard)
    scored = []

    @guard.loss
    def needs_pairs(model, batch):
        inputs, texts, _ = parts(batch)
        scored.extend(texts)
        total, extra = plain_loss(model, batch), 0 / (len(inputs) - 1)
        return total, {"utterances": len(inputs), "more": texts if has_rows else extra}

    step(optimizer, needs_pairs(model, named("a"))[0])
    scored.clear()
    (batch,) = guard.loader([named("b", frames=(24, 20), nan=1)], training=False)
    model.eval()
    with torch.no_grad(), pytest.raises(ZeroDivisionError) if has_rows else nullcontext():
        loss, info = needs_pairs(model, batch)
        assert (loss, info["utterances"], scored, guard.summary().lost) == (0, 0, [], 2)


def test_a_meter_that_the_function_keeps_leaves_an_unalignable_row_out(guard):
    def kept_for(batch, wrap):
        meter = {"loss": 0.0, "rows": 0, "frames": torch.zeros(()), "each": [], "texts": []}

        def validate(model, batch):
            loss, (_, texts, frames) = plain_loss(model, batch), parts(batch)
            meter["loss"] += loss.item()
            meter["rows"] += len(texts)
            meter["frames"].add_(frames.sum().cpu())
            meter["each"].append((loss.item(), len(texts)))
            meter["texts"].extend(texts)
            return loss

        validate = wrap(validate)
        with torch.no_grad():
            for each in (named("a"), named("b"), batch):
                validate(model, each)
        return meter

    model, batch = guard.model(steady_net()).eval(), named("c", long=1)
    actual, expected = kept_for(batch, guard.loss), kept_for(rows_of(batch, [0, 2]), lambda f: f)
    assert actual == expected


def test_on_request_a_row_that_raises_alone_in_its_batch_keeps_its_place(make_guard):
    guard = make_guard(overrides={"exception": "repair"})
    model = guard.model(steady_net()).eval()

    @guard.loss
    def decode(model, batch):
        return plain_loss(model, batch), [{"ab": "AB"}[text] for text in parts(batch)[1]]

    data = [named(name, (24,), texts=[text]) for name, text in zip("abc", ("ab", "cd", "ab"))]
    with torch.no_grad():
        assert [decode(model, each)[1] for each in guard.loader(data)] == [["AB"], [None], ["AB"]]
    assert guard.summary().lost == 1


def test_a_row_that_holds_inf_in_an_unknown_layout_is_left_out_of_the_score(guard):
    model, inputs = guard.model(steady_net()).eval(), batch_of()[0]
    inputs[2, 2, 0] = INF

    def score(model, batch):
        return model(batch["x"].to(DEVICE)).mean()

    with torch.no_grad():
        actual = guard.loss(score)(model, {"x": inputs, "id": list("abcd")})
        assert actual == score(model, {"x": inputs[[0, 1, 3]]})
    assert seen(guard) == [("non-finite-input", "dropped", "c")] and quarantine(guard) == {"c"}


@pytest.mark.parametrize("as_pair", [False, True])
def test_a_loss_that_is_returned_as_a_float_is_that_of_the_other_rows(guard, as_pair):
    def score(model, batch):
        rows = len(parts(batch)[1])
        loss = plain_loss(model, batch).item() / rows
        return (loss, rows) if as_pair else loss

    model, batch = guard.model(steady_net()).eval(), named("a", long=1)
    with torch.no_grad():
        assert guard.loss(score)(model, batch) == score(model, rows_of(batch, [0, 2]))


def test_the_ids_of_a_batch_that_comes_in_every_pass_lose_their_row_too(guard):
    model, pairs = guard.model(steady_net()).eval(), []
    data = [dict(zip(("w", "x", "y", "z", "id"), (*batch_of(), list("abcd"))))]
    data[0]["w"][1, 2] = INF

    @guard.loss
    def score(model, batch):
        pairs.extend(zip(batch["id"], batch["x"].tolist()))
        return model(batch["w"].to(DEVICE)).mean()

    batches = guard.loader(data)
    with torch.no_grad():
        for _ in range(4):
            score(model, *batches)
    assert pairs == [("a", 24), ("c", 16), ("d", 12)] * 4


def test_a_baseline_with_other_rows_transcripts_gets_no_row_named(guard):
    def with_baseline(model, batch):
        inputs, texts, frames = parts(batch)
        scores = model(inputs)
        return ctc(scores, texts, frames), ctc(scores, texts[1:] + texts[:1], frames).item()

    model, batch = (
        guard.model(steady_net()).eval(),
        named("a", (24, 20, 10), texts=["abcdefg", "ab", "a"]),
    )
    with torch.no_grad():
        assert guard.loss(with_baseline)(model, batch)[0] == plain_loss(model, batch)
    assert [each.ids for each in guard.incidents] == [()] and quarantine(guard) == set()


def test_a_longest_row_that_ends_in_nan_is_dropped_from_a_score(guard):
    data = [{"sound": torch.ones(4, 9, device=DEVICE)} for _ in range(2)]
    data[1]["sound"][2, -3:] = torch.nan
    score = guard.loss(lambda batch: batch["sound"].mean())
    with torch.no_grad():
        assert [score(batch).item() for batch in guard.loader(data)] == [1, 1]
    assert [each.action for each in guard.incidents] == ["dropped"] and guard.summary().lost == 1


def test_a_vector_of_totals_leaves_out_an_unalignable_row(guard):
    def totals(model, batch):
        return torch.stack([plain_loss(model, batch), parts(batch)[2].sum().float().to(DEVICE)])

    model, batch = guard.model(steady_net()).eval(), named("a", long=1)
    with torch.no_grad():
        assert guard.loss(totals)(model, batch)[1].item() == parts(batch)[2][::2].sum()
