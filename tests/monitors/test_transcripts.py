"""Wrong transcripts: scoring them in training, and leaving them out on request."""

import dataclasses

import pytest
import torch
import torchaudio

from benchmarks.counting import ReadCounter
from trainguard import Limits, quarantined, suspects

from ..helpers import DEVICE, accelerated, on_cpu, same, state
from .corpus import LAYOUT, WRONG, collate, corpus, ctc, recogniser, scores_of, train

LEAVE_OUT = {"suspect-transcript": "repair"}


@pytest.fixture
def scoring(make_guard, tmp_path):
    return lambda *args, **kwargs: make_guard(*args, run_dir=tmp_path, layout=LAYOUT, **kwargs)


def found(folder):
    return {each.id for each in suspects(folder)}


def rows(batch, order):
    return {k: [v[i] for i in order] if k == "ids" else v[order] for k, v in batch.items()}


def predicted(batch):
    """In place of a predictor, the token that came last is ruled out."""
    last = torch.nn.functional.one_hot(torch.nn.functional.pad(batch["y"], (1, 0)), 8)
    last[..., 0] = 0
    return -15.0 * last


def torchaudio_rnnt(model, batch):
    scores, frames = scores_of(model, batch)
    logits = (scores[:, :, None] + predicted(batch)[:, None].to(DEVICE)).contiguous()
    numbers = (each.int().to(DEVICE) for each in (batch["y"], frames, batch["counts"]))
    return torchaudio.functional.rnnt_loss(logits, *numbers, 0)


def k2_ctc(model, batch):
    import k2

    scores, frames = scores_of(model, batch)
    order = frames.argsort(descending=True)
    segments = torch.stack([order, order * 0, frames[order]], 1).int()
    graphs = k2.ctc_graph([batch["y"][row, : batch["counts"][row]].tolist() for row in order])
    return k2.ctc_loss(graphs, k2.DenseFsaVec(scores.log_softmax(-1), segments))


def k2_pruned(model, batch):
    import k2

    (am, frames), zeros = scores_of(model, batch), batch["counts"] * 0
    lm = predicted(batch)
    boundary = torch.stack([zeros, zeros, batch["counts"], frames], 1)
    simple, grads = k2.rnnt_loss_simple(lm, am, batch["y"], 0, boundary, return_grad=True)
    ranges = k2.get_rnnt_prune_ranges(*grads, boundary, 3)
    logits = sum(k2.do_rnnt_pruning(am, lm, ranges))
    return simple + k2.rnnt_loss_pruned(logits, batch["y"], ranges, 0, boundary)


def repeated(model, batch):
    return ctc(model, rows(batch, [*range(len(batch["x"]))] * 2))


def twice(model, batch):
    return ctc(model, batch) + 0.3 * ctc(model, batch)


K2 = [pytest.param(each, marks=[pytest.mark.k2, on_cpu]) for each in (k2_ctc, k2_pruned)]
LOSSES = pytest.mark.parametrize("loss", [ctc, torchaudio_rnnt, repeated, twice, *K2])


@LOSSES
@pytest.mark.parametrize("sync", [True, False])
def test_the_wrong_ones_are_found_and_training_is_unchanged(
    scoring, make_guard, tmp_path, loss, sync
):
    guard = scoring("strict") if sync else scoring(sync=False)
    model = train(guard, corpus(), 7, loss)
    assert same(state(model), state(train(make_guard("off"), corpus(), 7, loss)))
    assert found(tmp_path) == WRONG and quarantined(tmp_path) == set()
    assert [each.visits for each in suspects(tmp_path)] == [7] * 3
    (incident,) = guard.incidents
    assert (incident.code, incident.action, incident.ids) == ("suspect-transcript", "logged", ())
    assert f"trainguard report {tmp_path} --cuts" in incident.message


def test_the_advised_command_quotes_the_run_folder(make_guard, tmp_path):
    guard = make_guard(run_dir=tmp_path / "my run; 2", layout=LAYOUT)
    train(guard, corpus(), 7)
    (incident,) = guard.incidents
    assert f"trainguard report '{tmp_path}/my run; 2' --cuts" in incident.message


def test_a_clean_corpus_gets_no_advice(scoring, tmp_path):
    guard = scoring()
    train(guard, corpus(wrong=()), 15)
    assert guard.incidents == [] and suspects(tmp_path) == []


@pytest.mark.parametrize("overrides", [{}, LEAVE_OUT])
@pytest.mark.parametrize(
    "reorder", [lambda frames: frames.argsort(), lambda frames: torch.arange(len(frames)).flip(0)]
)
def test_a_loss_that_moves_its_rows_gives_no_wrong_name(scoring, tmp_path, reorder, overrides):
    guard = scoring(overrides=overrides)
    train(
        guard, corpus(), 7, lambda m, batch: ctc(m, rows(batch, reorder(batch["frames"]).tolist()))
    )
    assert found(tmp_path) <= WRONG and guard.summary().lost == 0


def test_restarts_are_merged_and_too_few_visits_are_said_to_be(scoring, tmp_path, caplog):
    with scoring() as guard:
        model = train(guard, corpus(), 1)
    assert suspects(tmp_path) == [] and "Too few visits" in caplog.text
    with open(tmp_path / "scores-rank0.bin", "ab") as file:
        file.write(b"a kill")
    train(scoring(), corpus(), 3, model=model)
    assert {(each.id, each.visits) for each in suspects(tmp_path)} == {(name, 4) for name in WRONG}


@pytest.mark.parametrize("wrong", [WRONG, ()])
def test_a_restart_warns_only_of_what_it_has_scored_itself(scoring, wrong):
    with scoring() as guard:
        model = train(guard, corpus(), 7)
    with scoring() as guard:
        train(guard, corpus(wrong), 4, model=model)
    assert [each.code for each in guard.incidents] == ["suspect-transcript"] * bool(wrong)


def test_evaluation_is_no_visit(scoring, tmp_path):
    guard = scoring()
    model, loss = train(guard, corpus(), 3).eval(), guard.loss(ctc)
    with torch.no_grad():
        loss(model, collate(corpus()))
    assert {each.visits for each in suspects(tmp_path)} == {3}


def test_the_file_has_a_cap_and_ignore_turns_it_off(scoring, tmp_path, caplog):
    train(scoring(overrides={"suspect-transcript": "ignore"}), corpus(), 1)
    assert not list(tmp_path.glob("scores*"))
    train(scoring(limits=Limits(max_score_bytes=1000)), corpus(), 2)
    assert 800 < (tmp_path / "scores-rank0.bin").stat().st_size <= 1000
    assert caplog.text.count("max_score_bytes") == 1


@accelerated
def test_scoring_adds_no_read(scoring, make_guard):
    def reads(guard):
        with ReadCounter(DEVICE) as counter:
            train(guard, corpus(), 1, model=recogniser())
        return counter.reads

    assert reads(scoring()) == reads(make_guard(layout=LAYOUT))


@LOSSES
def test_on_request_they_are_left_out_and_still_scored(scoring, tmp_path, loss):
    guard, gradients = (
        scoring(overrides=LEAVE_OUT, limits=Limits(max_lost_share=0, budget_warmup=0)),
        [],
    )

    def watched(model, batch):
        batch = {**batch, "x": batch["x"].clone().requires_grad_()}
        batch["x"].register_hook(
            lambda g: gradients.extend(zip(batch["ids"], g.flatten(1).any(1).tolist()))
        )
        return loss(model, batch)

    train(guard, corpus(), 8, watched)
    assert {name for name, trained in gradients[-96:] if not trained} == WRONG
    assert {(i.code, i.action) for i in guard.incidents} == {("suspect-transcript", "dropped")}
    named = [name for incident in guard.incidents for name in incident.ids]
    assert sorted(named) == sorted(name for name, trained in gradients if not trained)
    assert guard.summary().lost == len(named) and quarantined(tmp_path) == set()
    assert {(each.id, each.visits) for each in suspects(tmp_path)} == {(name, 8) for name in WRONG}


@pytest.mark.parametrize("ids", [True, False])
def test_a_corrected_transcript_and_an_index_of_another_item_start_afresh(
    make_guard, tmp_path, ids
):
    layout = LAYOUT if ids else dataclasses.replace(LAYOUT, ids=None)
    options = {"run_dir": tmp_path, "layout": layout, "overrides": LEAVE_OUT}

    def fit(items, model=None):
        with make_guard(**options) as guard:
            model, loss = guard.model(model or recogniser()), guard.loss(ctc)
            optimizer = guard.optimizer(torch.optim.Adam(model.parameters(), 0.1))
            loader = guard.loader(torch.utils.data.DataLoader(items, 8, True, collate_fn=collate))
            for batch in (batch for _ in range(5) for batch in loader):
                loss(model, batch).backward()
                optimizer.step(), optimizer.zero_grad()
        return model, guard.summary().lost

    model, lost = fit(corpus())
    assert lost and len(suspects(tmp_path)) == 3
    sound = corpus(()) if ids else [each for each in corpus() if each[0] not in WRONG]
    assert fit(sound, model)[1] == 0 and suspects(tmp_path) == []


def test_leaving_out_has_its_own_cap(scoring):
    guard = scoring(overrides=LEAVE_OUT, limits=Limits(max_suspect_share=0.01))
    train(guard, corpus({f"u{number}" for number in range(12)}), 10)
    assert 0 < guard.summary().lost <= 0.01 * guard.summary().seen
