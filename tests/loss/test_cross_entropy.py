"""Cross entropy is a loss with rows, and stays the user's own."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.counting import MemoryMeter
from trainguard import Layout, suspects

from ..helpers import DEVICE, VERSION, needs_torch_2, on_cpu, same, seed, seen

CLASSES, WRONG = 20, "u7-2"
TEXTS = Layout(inputs="input_features", lengths="frames", targets="texts", ids="id")


def batch_of(number, rows=4):
    """Each frame shows its token. The labels of one row are of other audio."""
    generator = torch.Generator().manual_seed(number)
    labels = torch.randint(1, CLASSES, (rows, 9), generator=generator)
    features = F.one_hot(labels, CLASSES).float()
    if number == 7:
        labels[2] = labels[2] % (CLASSES - 1) + 1
    counts = torch.randint(2, 10, (rows,), generator=generator)
    labels[torch.arange(9) >= counts[:, None]] = -100
    return {
        "input_features": features,
        "labels": labels,
        "id": [f"u{number}-{n}" for n in range(rows)],
    }


def flat(scores, labels):
    return nn.CrossEntropyLoss()(scores.view(-1, CLASSES), labels.view(-1))


def smoothed(scores, labels):
    return F.cross_entropy(scores.mT, labels.clamp(min=0), None, None, 0, None, "sum", 0.1)


def masked_by_the_user(scores, labels):
    each = F.nll_loss(scores.log_softmax(-1).mT, labels.clamp(min=0), reduction="none")
    return (each * (labels > 0)).sum() / 20


def weighted(scores, labels):
    weights = torch.linspace(1, 2, CLASSES).to(DEVICE)
    return F.nll_loss(scores.log_softmax(-1).flatten(0, 1), labels.flatten(), weights)


def causal(scores, labels):
    return flat(scores[:, 1:].contiguous(), labels[:, 1:].contiguous())


def checkpointed(scores, labels):
    return checkpoint(flat, scores, labels, use_reentrant=False)


def after_another_loss(scores, labels):
    other = F.cross_entropy(scores[:, :2].mT, torch.zeros_like(labels[:, :2]))
    return 0 * other + flat(scores, labels)


LOSSES = [flat, smoothed, masked_by_the_user, weighted, causal, checkpointed, after_another_loss]


def fit(guard, loss, data=None, epochs=2):
    seed(0)
    model = nn.Linear(CLASSES, CLASSES, bias=False)
    model.weight.data = 8 * torch.eye(CLASSES)
    optimizer = torch.optim.Adam(model.to(DEVICE).parameters(), 1e-3)

    def compute_loss(model, batch):
        return loss(model(batch["input_features"].to(DEVICE)), batch["labels"].to(DEVICE))

    data, losses = data or [batch_of(number) for number in range(24)], []
    if guard:
        guard.model(model), guard.optimizer(optimizer)
        data, compute_loss = guard.loader(data), guard.loss(compute_loss)
    for batch in (batch for _ in range(epochs) for batch in data):
        losses.append(compute_loss(model, batch))
        losses[-1].backward()
        optimizer.step(), optimizer.zero_grad()
    if guard:
        guard.summary()
    return model.weight.detach(), torch.stack(losses).detach()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("sync", [True, False])
def test_it_is_bit_identical_and_finds_the_wrong_row_in_two_epochs(
    make_guard, tmp_path, loss, sync
):
    weights, losses = fit(make_guard(run_dir=tmp_path, sync=sync), loss)
    plain_weights, plain_losses = fit(None, loss)
    # CUDA sums the losses of scores with a time axis in any order, so their last bits vary.
    agree = torch.allclose if (DEVICE, loss) == ("cuda", smoothed) else same
    assert same(weights, plain_weights) and agree(losses, plain_losses)
    assert [(each.id, each.visits) for each in suspects(tmp_path)] == [(WRONG, 2)]
    worst = suspects(tmp_path, top=3)
    assert worst[0].id == WRONG and len(worst) == 3 and worst[1].score < 0.1


@on_cpu
@needs_torch_2
def test_it_is_bit_identical_under_autocast(make_guard, tmp_path):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert same(fit(make_guard(run_dir=tmp_path), smoothed), fit(None, smoothed))
    assert [each.id for each in suspects(tmp_path)] == [WRONG]


@on_cpu
@pytest.mark.skipif(VERSION < (2, 4), reason="needs torch.compile")
def test_it_breaks_no_compiled_graph(make_guard, tmp_path):
    compiled = torch.compile(flat, fullgraph=True, backend="aot_eager")
    assert same(fit(make_guard("strict", run_dir=tmp_path), compiled), fit(None, compiled))


@pytest.mark.parametrize(
    "loss",
    [
        lambda scores, labels: flat(scores.flip(0), labels.flip(0)),
        lambda scores, labels: flat(scores.transpose(0, 1).contiguous(), labels.T.contiguous()),
        lambda scores, labels: F.cross_entropy(scores.mean(1), labels[:, 0]),
        lambda scores, labels: F.cross_entropy(scores.mT, scores.mT.detach().softmax(1)),
    ],
    ids=["reordered", "time first", "one class a row", "soft targets"],
)
def test_rows_without_proof_get_no_name(make_guard, tmp_path, loss):
    guard = make_guard("strict", run_dir=tmp_path)
    assert same(fit(guard, loss), fit(None, loss))
    assert suspects(tmp_path, top=5) == [] and guard.incidents == []


def by_tokens(scores, labels):
    order = (labels > 0).sum(1).argsort(descending=True, stable=True)
    return flat(scores[order], labels[order])


def two_swapped(scores, labels):
    return flat(scores[[0, 2, 1, 3]], labels[[0, 2, 1, 3]])


@pytest.mark.parametrize("loss", [flat, by_tokens, two_swapped])
def test_texts_vouch_for_rows_that_have_not_moved(make_guard, tmp_path, loss):
    """The rows come nearly sorted by their texts, as from a sampler that sorts by duration."""
    data = []
    for batch in map(batch_of, range(24)):
        order = ((batch["labels"] > 0).sum(1) + torch.tensor([1.5, 0, 1.5, 0])).argsort(
            descending=True
        )
        texts = [
            " ".join(f"w{token:02}" for token in row[row > 0]) for row in batch["labels"][order]
        ]
        tensors = {key: batch[key][order] for key in ("input_features", "labels")}
        ids = [batch["id"][row] for row in order]
        data.append({**tensors, "id": ids, "texts": texts, "frames": torch.full((4,), 9)})
    fit(make_guard(run_dir=tmp_path, layout=TEXTS), loss, data, epochs=4)
    assert [each.id for each in suspects(tmp_path, top=1)] == [WRONG] * (loss is flat)


def test_an_unspoken_prompt_is_no_reason_to_say_that_a_good_model_is_deaf(make_guard):
    data = [batch_of(number) for number in range(8, 40)]
    for batch in data:
        batch["input_features"][:, :1] = 0
    guard = make_guard()
    fit(guard, flat, data, epochs=19)
    assert guard.incidents == [] and abs(guard.metrics()["trainguard/audio_gain"]) < 0.5


def test_a_suspect_is_left_out_on_request_and_still_scored(make_guard, tmp_path):
    guard = make_guard(run_dir=tmp_path, overrides={"suspect-transcript": "repair"})
    losses = fit(guard, flat, epochs=4)[1][7::24]
    assert set(seen(guard)) == {("suspect-transcript", "dropped", WRONG)}
    assert losses[0] > 1 and losses[-1] < 0.1 and suspects(tmp_path)[0].visits == 4


@on_cpu
@needs_torch_2
def test_no_second_tensor_of_the_size_of_the_scores_is_made(make_guard, tmp_path):
    batch, scores = batch_of(0), torch.randn(4, 9, 5000, requires_grad=True)

    def loss(batch):
        return F.cross_entropy(scores.view(-1, 5000), batch["labels"].view(-1))

    def peak(function):
        with MemoryMeter() as meter:
            function(batch)
        return meter.peak

    guarded = make_guard(run_dir=tmp_path).loss(loss)
    assert max(peak(guarded) for _ in range(20)) - peak(loss) < 0.3 * 4 * scores.numel()
    assert len(suspects(tmp_path, top=9)) == 4
