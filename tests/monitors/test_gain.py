"""The audio gain: large for scores that fit their tokens, and none for scores that are deaf."""

import json

import pytest
import torch
import torchaudio
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.counting import ReadCounter
from trainguard.incidents import readings
from trainguard.incidents.record import UsageError
from trainguard.losses import gain, torchaudio_rnnt
from trainguard.monitors.protocol import MEASURED_EVERY

from ..helpers import DEVICE, accelerated, batches, on_cpu, same, state, train
from .corpus import LAYOUT, collate, corpus

GAIN, BLANKS = "trainguard/audio_gain", "trainguard/blank_share"
on_real_device = pytest.mark.on("cpu", "cuda")


def spoken(rows=8):
    """Each token is heard in the first of its six frames."""
    items = [each for each in corpus(()) if len(each[2]) > 3][:rows]
    return collate(items)


def scores_of(batch, hears, weight):
    is_first = (torch.arange(batch["x"].shape[1]) % 6 == 0)[:, None]
    blank = 3.0 * (torch.arange(8) == 0)
    heard = 4 * torch.where(is_first, batch["x"], blank)
    return (heard if hears else blank.expand_as(heard)).to(DEVICE) * weight


def ctc(scores, batch, flat=False):
    targets = batch["y"][batch["y"] > 0] if flat else batch["y"]
    log_probs = scores.log_softmax(-1).transpose(0, 1)
    return nn.functional.ctc_loss(log_probs, targets.to(DEVICE), batch["frames"], batch["counts"])


def k2_ctc(scores, batch):
    import k2

    order = batch["frames"].argsort(descending=True)
    segments = torch.stack([order, order * 0, batch["frames"][order]], 1).int()
    graphs = k2.ctc_graph([row[row > 0].tolist() for row in batch["y"][order]]).to(DEVICE)
    return k2.ctc_loss(graphs, k2.DenseFsaVec(scores.log_softmax(-1), segments))


def rnnt(scores, batch):
    logits = scores[:, :, None].repeat(1, 1, batch["y"].shape[1] + 1, 1)
    numbers = (batch[key].int().to(DEVICE) for key in ("y", "frames", "counts"))
    return torchaudio.functional.rnnt_loss(logits, *numbers, 0)


def k2_rnnt(scores, batch):
    import k2

    symbols, zeros = batch["y"].to(DEVICE), torch.zeros_like(batch["counts"])
    boundary = torch.stack([zeros, zeros, batch["counts"], batch["frames"]], 1).to(DEVICE)
    lm = scores.new_zeros(len(symbols), symbols.shape[1] + 1, 8)
    simple, grads = k2.rnnt_loss_smoothed(
        lm, scores, symbols, 0, 0.1, 0, boundary, return_grad=True
    )
    ranges = k2.get_rnnt_prune_ranges(*grads, boundary, 3)
    logits = sum(k2.do_rnnt_pruning(scores, lm, ranges))
    return simple + k2.rnnt_loss_pruned(logits, symbols, ranges, 0, boundary)


def decoder(scores, batch, flat=False):
    scores, labels = scores[:, ::6], batch["y"].masked_fill(batch["y"] == 0, -100).to(DEVICE)
    given = (scores.flatten(0, 1), labels.flatten()) if flat else (scores.mT, labels)
    return nn.functional.cross_entropy(*given)


def metrics_after(guard, loss, hears, batch):
    weight = torch.ones((), device=DEVICE, requires_grad=True)
    guarded = guard.loss(lambda batch: loss(scores_of(batch, hears, weight), batch))
    for _ in range(MEASURED_EVERY):
        assert GAIN not in guard.metrics()
        guarded(batch).backward()
    guard.summary()
    assert guard.incidents == []
    return guard.metrics()


LOSSES = {
    "ctc": ctc,
    "flat ctc": lambda *given: ctc(*given, flat=True),
    "decoder": decoder,
    "flat decoder": lambda *given: decoder(*given, flat=True),
    "rnnt": pytest.param(rnnt, marks=on_real_device),
    "k2 ctc": pytest.param(k2_ctc, marks=[on_real_device, pytest.mark.k2]),
    "k2 rnnt": pytest.param(k2_rnnt, marks=[on_real_device, pytest.mark.k2]),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("sync", [True, False])
def test_only_scores_that_follow_the_audio_gain(make_guard, loss, sync):
    hearing, deaf = (
        metrics_after(make_guard(layout=LAYOUT, sync=sync), loss, hears, spoken())
        for hears in (True, False)
    )
    assert hearing[GAIN] > 3 and abs(deaf[GAIN]) < 0.02


@pytest.mark.parametrize("loss", [LOSSES["ctc"], LOSSES["k2 ctc"]])
@pytest.mark.parametrize("rows", [1, 8])
def test_the_blank_share_counts_no_padding(make_guard, loss, rows):
    metrics = metrics_after(make_guard(layout=LAYOUT), loss, True, spoken(rows))
    assert metrics[BLANKS] == pytest.approx(5 / 6) and metrics[GAIN] > 3


@on_cpu
@settings(max_examples=40)
@given(st.lists(st.integers(0, 6), min_size=2, max_size=5).filter(any))
def test_foreign_tokens_are_those_of_another_row_in_either_layout(counts):
    rows = [torch.arange(count) + 10 * row for row, count in enumerate(counts)]
    lengths = torch.tensor(counts)
    flat, is_whole = gain._foreign_tokens(torch.cat(rows), lengths)
    padded, _ = gain._foreign_tokens(nn.utils.rnn.pad_sequence(rows, True, 99), lengths)
    assert is_whole.sum() >= len(counts) - 1
    for row, tokens in enumerate(flat.split(counts)):
        if is_whole[row] and counts[row]:
            (owner,) = set((tokens // 10).tolist())
            assert owner != row and len(set(tokens.tolist())) == counts[row]
            assert same(tokens, padded[row, : counts[row]])


@on_cpu
def test_the_recursion_is_torchaudios_on_reversed_frames():
    torch.manual_seed(0)
    logits, targets = torch.randn(3, 17, 6, 8), torch.randint(1, 8, (3, 5)).int()
    frames, counts = torch.tensor([17, 9, 12]).int(), torch.tensor([4, 5, 0]).int()
    backwards = logits[torch.arange(3)[:, None], gain.reversed_frames(frames, 17)]
    expected = torchaudio.functional.rnnt_loss(
        backwards, targets, frames, counts, 0, reduction="none"
    )
    _, other, _ = torchaudio_rnnt._gain(logits, targets, frames, counts, 0, expected)
    assert torch.allclose(other, expected, rtol=1e-4) and not torch.equal(backwards, logits)


def test_measuring_changes_nothing_and_is_written_down(make_guard, tmp_path):
    guard, data = make_guard("strict", run_dir=tmp_path), batches(2 * MEASURED_EVERY)
    assert same(state(*train(data, guard)), state(*train(data)))
    lines = list(readings.read(tmp_path / "learning-rank0.jsonl"))
    assert [(each.step, each.function) for each in lines] == [
        (19, "compute_loss"),
        (38, "compute_loss"),
    ]
    assert guard.metrics()[GAIN] == pytest.approx(sum(each.audio_gain for each in lines) / 2)


def test_an_override_turns_it_off(make_guard):
    guard = make_guard(overrides={"not-learning": "ignore"})
    train(batches(MEASURED_EVERY), guard)
    assert GAIN not in guard.metrics()


@on_cpu
def test_a_damaged_line_is_left_out_and_a_later_version_is_refused(tmp_path):
    path, reading = tmp_path / "file", readings.Reading(3, "f", 1.0, 0.5, None)
    path.write_bytes(b'\0\0\n[1]\n{"version": 1, "step": "x"}\n{"version": 1, "st')
    readings.append(path, reading)
    assert list(readings.read(path)) == [reading]
    path.write_text(json.dumps({"version": 2}))
    with pytest.raises(UsageError, match="Upgrade"):
        list(readings.read(path))


@accelerated
@pytest.mark.parametrize(("loss", "own"), [(decoder, 0), (ctc, 1)])
def test_the_gain_takes_no_read_of_the_guards(make_guard, loss, own):
    """torch's CTC may wait for the device by itself, and a measured call runs it twice."""
    weight, batch = torch.ones((), device=DEVICE, requires_grad=True), spoken()

    def compute(batch):
        return loss(scores_of(batch, True, weight), batch)

    def reads(function):
        with ReadCounter(DEVICE) as counter:
            function(batch)
        return counter.reads

    guard = make_guard(layout=LAYOUT)
    guarded = guard.loss(compute)
    *_, usual, measured = (reads(guarded) for _ in range(MEASURED_EVERY))
    assert measured <= usual + own * reads(compute) and GAIN in guard.metrics()
