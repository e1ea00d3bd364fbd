"""What ruins a run in silence. Each is logged once, in strict mode too, and changes nothing."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from trainguard import GuardError

from ..helpers import (
    DEVICE,
    batch_of,
    batches,
    compute_loss,
    net,
    on_cpu,
    quarantine,
    same,
    state,
    train,
)
from ..loops import guarded, named, step


@pytest.fixture
def strict(make_guard):
    return make_guard("strict")


def only(guard, code):
    (incident,) = guard.incidents
    assert (incident.code, incident.action) == (code, "logged") and quarantine(guard) == set()
    return incident


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda scores: scores * 3 + 1, "Call log_softmax(-1)"),
        (torch.exp, "in place of softmax"),
        (lambda scores: scores.log_softmax(1), "normalised over time"),
        (lambda scores: scores.log_softmax(0), "normalised over the batch"),
    ],
)
@pytest.mark.parametrize("sync", [True, False])
def test_scores_that_are_not_log_probs(make_guard, change, words, sync):
    def loss(model, batch):
        return compute_loss(lambda x: change(model(x)), batch)

    guard = make_guard("strict") if sync else make_guard(sync=False)
    assert same(state(*train(batches(), guard, loss=loss)), state(*train(batches(), loss=loss)))
    guard.summary()
    assert (
        words in only(guard, "not-log-probs").message
        and "logsumexp of" in guard.incidents[0].message
    )
    with pytest.raises(GuardError, match="logsumexp"):
        train(batches(), make_guard(overrides={"not-log-probs": "strict"}), loss=loss)


def test_log_probs_in_bfloat16_are_log_probs(strict):
    train(
        batches(),
        strict,
        loss=lambda m, batch: compute_loss(lambda x: m(x).bfloat16().float(), batch),
    )
    assert strict.incidents == []


def test_a_head_that_is_in_no_optimizer(strict):
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    model.output = nn.Linear(8, 8).to(DEVICE)
    train(batches(30), strict, model, optimizer)
    assert only(strict, "untrained-parameter").details["parameters"] == [
        "output.weight",
        "output.bias",
    ]


def test_a_second_optimizer_a_teacher_and_a_rare_layer_are_no_fault(strict):
    model, teacher = strict.model(net()), strict.model(net().eval())
    model.rare = nn.Linear(1, 1).to(DEVICE)
    first = strict.optimizer(torch.optim.Adam(model.embed.parameters()))
    second = torch.optim.SGD([p for n, p in model.named_parameters() if "embed" not in n], 0.01)
    for index, batch in enumerate(strict.loader(batches(110))):
        with torch.no_grad():
            teacher(batch[0])
        (
            compute_loss(model, batch)
            + (model.rare.weight.sum() + model.rare.bias.sum() if index == 60 else 0)
        ).backward()
        first.step(), second.step(), model.zero_grad()
    assert strict.incidents == []


def test_a_parameter_that_gets_no_gradient(strict):
    model = net()
    model.unused, model.frozen = nn.Linear(1, 1, False), nn.Linear(1, 1).requires_grad_(False)
    model.leftover = nn.Parameter(torch.ones(8))
    train(batches(120), strict, model)
    incident = only(strict, "untrained-parameter")
    assert (incident.step, incident.details["parameters"]) == (100, ["unused.weight"])


@pytest.mark.parametrize("forgets", [True, False])
def test_train_is_forgotten_after_validation(strict, forgets):
    (model, optimizer), loss = guarded(strict), strict.loss(compute_loss)
    for index, batch in enumerate(strict.loader(batches(9)), 1):
        step(optimizer, loss(model, batch))
        if index % 3 == 0:
            with torch.no_grad():
                loss(model.eval(), batch_of(99))
            model.train(not forgets)
    assert only(strict, "eval-mode").step == 4 if forgets else strict.incidents == []


def follow(guard, values):
    weight = torch.ones((), requires_grad=True, device=DEVICE)
    loss = guard.loss(lambda value: weight * value)
    for value in values:
        loss(value).backward()


FALL = [max(0.14, 3 - n / 20) for n in range(113)]


@pytest.mark.parametrize("level", [1200.0, 3.0])
def test_divergence(strict, level):
    follow(strict, [*FALL, *[level] * 200])
    incident = only(strict, "divergence")
    assert incident.details["since"] == 114
    assert f"fallen to 0.14, and has been near {level:g} since step 114" in incident.message


@pytest.mark.parametrize(
    "values",
    [
        [*FALL, *[900.0] * 15, *[0.14] * 99],
        [*FALL, *[1e-4] * 60, *[1e-2] * 99],
        [-50.0] * 40 + [-1.0] * 99,
    ],
)
def test_a_spike_or_noise_near_zero_is_no_divergence(strict, values):
    follow(strict, values)
    assert strict.incidents == []


@on_cpu
@pytest.mark.parametrize("make", [batch_of, lambda number: named(f"b{number}r")])
def test_each_worker_runs_the_whole_dataset(strict, make):
    class Stream(IterableDataset):
        def __iter__(self):
            return map(make, range(6))

    assert len(list(strict.loader(DataLoader(Stream(), None, num_workers=2)))) == 12
    message = only(strict, "duplicate-batch").message
    assert "get_worker_info" in message and ("b2r0" in message) == (make is not batch_of)


@on_cpu
def test_a_sampler_with_replacement_gives_no_duplicates(strict):
    draws = torch.randint(100, (200,), generator=torch.Generator().manual_seed(0))
    list(strict.loader(list(map(batch_of, draws.tolist()))))
    assert strict.incidents == []


@on_cpu
def test_the_next_epoch_and_one_batch_for_ever_are_no_duplicates(strict):
    loader = strict.loader(batches(5))
    list(loader), list(loader), list(strict.loader([batch_of()] * 20))
    assert strict.incidents == []


@on_cpu
def test_a_moved_batch_that_one_function_trains_on_twice_is_no_duplicate(strict):
    model, loss = strict.model(net()), strict.loss(compute_loss)
    for batch in strict.loader(batches(8)):
        moved = tuple(each.clone() for each in batch)
        loss(model, moved).backward(), loss(model, moved).backward()
    assert strict.incidents == []


def audio(number, loud=None, features=False):
    inputs, *rest = batch_of(number, (400, 300, 200, 100))
    inputs = inputs[..., 0] * 0.05 * (1 + number % 4)
    if loud is not None:
        inputs[loud] *= 32768
    return (
        (inputs.square() + 1e-6).log()[..., None].repeat(1, 1, 6) if features else inputs
    ), *rest


@on_cpu
@pytest.mark.parametrize("features", [False, True])
@pytest.mark.parametrize("at", [0, 25])
def test_one_clip_in_int16_units(strict, at, features):
    list(strict.loader([audio(n, 2 if n in (at, 33) else None, features) for n in range(40)]))
    incident = only(strict, "input-scale")
    assert incident.ids == (f"batch {at + 1} row 2",) and "the usual peak is" in incident.message


@on_cpu
def test_a_click_and_a_corpus_in_int16_units_are_no_fault(make_guard):
    clicks, whole = [audio(n) for n in range(20)], [audio(n, slice(None)) for n in range(20)]
    clicks[9][0][1, 50] = 99
    for data in (clicks, whole):
        guard = make_guard()
        assert len(list(guard.loader(data))) == 20 and guard.incidents == []


@on_cpu
@pytest.mark.parametrize("resampled", [False, True])
def test_audio_at_two_sampling_rates(strict, tmp_path, resampled):
    from lhotse.dataset import AudioSamples

    from ..speech import dataset_of, loader_of, make_cut

    cuts = [
        make_cut(tmp_path, f"cut{n}", rate=rate)
        for n, rate in enumerate([16000, 16000, 8000, 8000])
    ]
    dataset = dataset_of(
        input_strategy=AudioSamples(), cut_transforms=[lambda c: c.resample(16000)] * resampled
    )
    list(strict.loader(loader_of(cuts, 1, dataset)))
    if resampled:
        assert strict.incidents == []
    else:
        assert (
            "cut2 is at 8000 Hz, and earlier cuts at 16000 Hz"
            in only(strict, "mixed-sampling-rate").message
        )
