"""Runs that cannot learn are told so once, with what the numbers point at. Others are not."""

import random

import pytest
import torch
from torch import nn

from trainguard import GuardError, Limits, suspects

from ..helpers import DEVICE, Calls, batch_of, compute_loss, net, on_cpu, seed, seen
from ..helpers import train as train_net
from .corpus import LAYOUT, collate, corpus, ctc, recogniser, train


def permuted():
    items = corpus((), 2000)
    texts = random.sample([text for _, _, text in items], len(items))
    return [(name, inputs, text) for (name, inputs, _), text in zip(items, texts)]


def fit(guard, items, steps, rate=lambda step: 0.03, model=None, loss=ctc, every=1):
    model = guard.model(model or recogniser())
    optimizer, loss = guard.optimizer(torch.optim.Adam(model.parameters())), guard.loss(loss)
    draws = random.Random(0)
    data = (collate(draws.sample(items, 16)) for _ in range(steps))
    for step, batch in enumerate(guard.loader(data), 1):
        optimizer.param_groups[0]["lr"] = rate(step)
        loss(model, batch).backward()
        if step % every == 0:
            optimizer.step(), optimizer.zero_grad()
    guard.summary()
    return model


def deaf(model, batch):
    return ctc(model, {**batch, "x": batch["x"] * 0})


@pytest.fixture
def strict(make_guard):
    return make_guard("strict", layout=LAYOUT)


def told(guard):
    (incident,) = guard.incidents
    assert (incident.code, incident.action) == ("not-learning", "logged")
    return incident


def test_transcripts_of_other_audio(strict):
    fit(strict, permuted(), 600)
    assert told(strict).details["cause"] == "transcripts" and told(strict).step < 600
    assert "may belong to other audio" in told(strict).message


@on_cpu
def test_an_output_that_ignores_the_input(strict):
    fit(strict, corpus((), 500), 1000, loss=deaf)
    assert told(strict).details["cause"] == "output" and "than 0.03" in told(strict).message


@on_cpu
def test_lengths_that_do_not_vary_point_at_no_cause(strict):
    fit(strict, [item for item in corpus((), 2000) if len(item[2]) == 4], 1000, loss=deaf)
    assert told(strict).details["cause"] == "unknown"


@on_cpu
def test_a_blank_id_that_is_a_real_token(make_guard):
    guard, items = make_guard("log", layout=LAYOUT), corpus((), 500)
    fit(guard, [(name, inputs, text % 7) for name, inputs, text in items], 1000, loss=deaf)
    (advice,) = [each for each in guard.incidents if each.code == "not-learning"]
    assert advice.details["cause"] == "blank" and "The blank id 0" in advice.message


@on_cpu
def test_a_frozen_head(strict):
    seed(0)
    model = nn.Sequential(nn.Conv1d(8, 9, 5, 2, 2), nn.Conv1d(9, 8, 1).requires_grad_(False))
    model[1].weight.zero_()
    fit(strict, corpus((), 500), 900, model=model)
    assert told(strict).details["cause"] == "head" and "1.weight" in told(strict).message


@on_cpu
@pytest.mark.parametrize(
    "options",
    [{"rate": lambda step: 1e-9 * step}, {"every": 8}],
    ids=["warm-up", "few optimizer steps"],
)
def test_a_run_that_has_had_no_chance_yet_gets_no_advice(strict, options):
    fit(strict, permuted(), 600, **options)
    assert strict.incidents == [] and abs(strict.metrics()["trainguard/audio_gain"]) < 0.5


@on_cpu
def test_a_run_that_has_learnt_all_it_can_gets_no_advice(strict):
    fit(strict, corpus((), 500), 1000)
    assert strict.incidents == [] and strict.metrics()["trainguard/audio_gain"] > 2


def test_a_blank_that_is_a_real_token(strict):
    train(strict, [(name, inputs, text - 1) for name, inputs, text in corpus((), 8)], 1)
    assert (
        "is a real token, pass the blank's own id to the loss, as blank="
        in strict.incidents[0].message
    )


@pytest.mark.parametrize(
    ("spell", "words"),
    [
        (lambda text: text, ""),
        (lambda text: 2 + text % 2, ""),
        (lambda text: text.masked_fill(text > 1, 3), "of the target tokens are one id, 3."),
        (lambda text: 2 + torch.arange(len(text)) % 2, "one id, 2, and nearly all others 3."),
    ],
)
def test_most_targets_are_one_id(strict, spell, words):
    items = [(name, inputs, spell(text)) for name, inputs, text in corpus(())]
    fit(strict, items, 80, model=nn.Conv1d(8, 30, 5, 2, 2).to(DEVICE))
    assert [each.code for each in strict.incidents] == ["unknown-tokens"] * bool(words)
    assert all(words in each.message for each in strict.incidents)


@pytest.mark.parametrize("resumes", [True, False])
def test_a_restart_that_has_lost_its_weights(make_guard, tmp_path, resumes):
    with make_guard(layout=LAYOUT, run_dir=tmp_path) as first:
        model = fit(first, corpus(()), 200, lambda step: 0.1)
    second = make_guard("strict", layout=LAYOUT, run_dir=tmp_path)
    fit(second, corpus(()), 80, lambda step: 1e-4, model if resumes else None)
    assert first.incidents == [] and seen(second) == [("bad-restart", "logged")] * (not resumes)


def explode(guard, steps=100, sqrt=True):
    seed(0)
    model = guard.model(nn.Linear(4, 4).to(DEVICE))
    optimizer = guard.optimizer(torch.optim.SGD(model.parameters(), 3.0 if sqrt else 0.1))

    @guard.loss
    def loss(inputs):
        scores = model(inputs.to(DEVICE))
        return scores.square().sum() + (scores.softmax(-1).sqrt().sum() if sqrt else 0)

    for inputs in 2 * torch.randn(steps, 8, 4):
        optimizer.zero_grad()
        loss(inputs).backward()
        optimizer.step()


def test_an_explosion_that_ends_in_nan_is_blamed_on_the_rate(guard):
    with pytest.raises(GuardError, match="last sound at step 1,") as stop:
        explode(guard)
    assert stop.value.incident.details["last_sound"] == 1
    (incident,) = (each for each in guard.incidents if each.code == "divergence")
    assert "exploded" in incident.message and "learning rate is 3." in incident.message
    assert "lower the learning rate" in guard.incidents[-2].message


def test_an_explosion_that_stays_finite(guard):
    explode(guard, 14, sqrt=False)
    assert seen(guard) == [("divergence", "logged")] and guard.incidents[0].details["rate"] == 0.1


def test_a_stop_for_bad_data_gives_the_last_sound_step_by_the_trainers_numbers(make_guard):
    guard = make_guard(limits=Limits(max_lost_batches=3))
    guard.set_position(epoch=4)
    bad = (batch_of()[0] * float("nan"), *batch_of()[1:])
    with pytest.raises(GuardError, match="last sound at epoch 4,") as stop:
        train_net([batch_of(1), batch_of(2), bad, bad, bad], guard)
    assert stop.value.incident.details["last_sound"] == 2


def test_no_transcript_is_suspect_while_a_run_diverges(make_guard, tmp_path):
    guard = make_guard(layout=LAYOUT, run_dir=tmp_path)
    model = recogniser()

    def rate(step):
        model.weight.data.mul_(-1 if step == 80 else 1)
        return 0.1 * (step < 80)

    fit(guard, corpus(()), 200, rate, model)
    assert [each.code for each in guard.incidents] == ["divergence"] and suspects(tmp_path) == []


@pytest.mark.parametrize("same_duration", [False, True])
def test_a_short_first_curriculum_is_no_divergence(guard, same_duration):
    model, loss = guard.model(net()), guard.loss(compute_loss)
    for step in range(120):
        frames = 12 if step < 40 else 360
        rows = 720 // frames if same_duration else 2
        batch = batch_of(step, [frames] * rows)
        loss(model, batch, reduction="mean" if same_duration else "sum").backward()
    assert guard.incidents == []


def test_a_term_that_is_switched_on_is_no_divergence(strict):
    calls = Calls()

    def loss(model, batch):
        calls.append(None)
        return ctc(model, batch) + 50 * (len(calls) > 100)

    fit(strict, corpus(()), 200, lambda step: 0.01, loss=loss)
    assert strict.incidents == []
