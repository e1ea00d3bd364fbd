"""Each row of "In the batch": what happens unguarded, and what the guard does."""

import pytest
import torch
from lhotse.dataset import CutConcatenate
from torch import nn

from trainguard import GuardError, Limits, quarantined

from ..helpers import INF, NAN, batch_of, finite, net, same, seen, with_fault
from ..loops import lhotse_batch
from ..speech import dataset_of, loader_of, make_cut, make_cuts, texts_of


def through(guard, *batches):
    return list(guard.loader(batches))


class Decoder(nn.Module):
    """Takes its memory from the rows and its padding mask from the supervisions."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(80, 8)
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 8), 1)

    def forward(self, batch):
        memory = self.embed(batch["inputs"]).transpose(0, 1)
        lengths = batch["supervisions"]["num_frames"]
        padding = torch.arange(len(memory)) >= lengths[:, None]
        target = torch.randn(32, len(lengths), 8)
        return self.decoder(target, memory, None, None, None, padding)[..., 0].mean()


@pytest.fixture
def thirty_seven(tmp_path):
    cuts = [make_cut(tmp_path, f"c{index}", 0.6) for index in range(35)]
    cuts.append(make_cut(tmp_path, "a1f3-17", 3.01, extra=[(1.0, 0.56)]))
    return loader_of(cuts, max_cuts=36, dataset=dataset_of(80))


def test_36_rows_and_37_supervisions_train(guard, thirty_seven):
    model, (broken,) = Decoder(), thirty_seven
    assert broken["inputs"].shape == (36, 301, 80) and len(broken["supervisions"]["text"]) == 37
    with pytest.raises((AssertionError, RuntimeError)):
        model(broken)

    (batch,) = guard.loader(thirty_seven)
    optimizer = guard.optimizer(torch.optim.SGD(guard.model(model).parameters(), 0.1))
    guard.loss(lambda batch: model(batch))(batch).backward()
    optimizer.step()
    assert finite(model) and batch["inputs"].shape == (37, 301, 80)
    row = batch["supervisions"]["text"].index("a1f3-17/1")
    assert same(batch["inputs"][row, :56], broken["inputs"][0, 100:156])
    assert batch["supervisions"]["num_frames"].tolist() == [301] + [60] * 35 + [56]
    assert batch["supervisions"].keys() == broken["supervisions"].keys()
    assert seen(guard) == [("supervision-mismatch", "repaired", "a1f3-17")]
    assert guard.incidents[0].message == (
        "step 1: 36 feature rows but 37 supervisions: cut a1f3-17 carries 2. Split it into one row "
        "each. Fix the data with cuts.trim_to_supervisions(keep_overlapping=False). "
        "[supervision-mismatch]"
    )


def test_strict_names_the_cut(monkeypatch, make_guard, thirty_seven):
    monkeypatch.setenv("TRAINGUARD_STRICT", "1")
    with pytest.raises(GuardError, match="cut a1f3-17 carries 2"):
        list(make_guard().loader(thirty_seven))


def test_counts_agree_but_rows_do_not(guard):
    batch = lhotse_batch([30, 20, 25], width=50, rows=[0, 0, 2], starts=[0, 30, 0])
    (fixed,) = through(guard, batch)
    assert fixed["supervisions"]["text"] == ["text 0", "text 2", "text 1"]
    assert same(fixed["inputs"][2, :20], batch["inputs"][0, 30:])
    assert same(fixed["inputs"][1, :25], batch["inputs"][2, :25])
    assert "batch 1 row 1 has no supervision" in guard.incidents[0].message
    assert (guard.summary().seen, guard.summary().lost) == (4, 1)


def test_a_cut_with_no_supervision_is_named(guard, tmp_path):
    cuts = make_cuts(tmp_path, 4)
    cuts[1].supervisions = []
    (batch,) = guard.loader(loader_of(cuts))
    assert len(batch["inputs"]) == 3 and seen(guard) == [
        ("supervision-mismatch", "dropped", "cut1")
    ]


def concatenated(folder):
    dataset = dataset_of(cut_transforms=[CutConcatenate(gap=0.1, duration_factor=2.0)])
    return loader_of(make_cuts(folder, 8), dataset=dataset)


def test_concatenated_cuts_are_split_and_none_is_blamed(make_guard, tmp_path):
    guard = make_guard(run_dir=tmp_path / "run")
    assert sorted(texts_of(guard.loader(concatenated(tmp_path)))) == [f"cut{i}/0" for i in range(8)]
    assert '"supervision-mismatch": "ignore"' in guard.incidents[0].message
    assert guard.summary().lost == 0 and quarantined(tmp_path / "run") == set()


def test_packed_rows_can_be_allowed_and_still_repaired(make_guard):
    guard = make_guard(overrides={"supervision-mismatch": "ignore"})
    batch = lhotse_batch([30, 20, 25], width=50, rows=[0, 0, 1], starts=[0, 30, 0])
    assert through(guard, batch)[0] is batch
    batch["inputs"][0, 40] = NAN
    (fixed,) = through(guard, batch)
    assert fixed["supervisions"]["text"] == ["text 0", "text 2"]
    assert fixed["inputs"].isfinite().all() and same(
        fixed["inputs"][0, :30], batch["inputs"][0, :30]
    )


def test_span_mismatch_is_logged_once_or_cropped_on_request(make_guard):
    batch = lhotse_batch([320, 280], width=500, starts=[100, 0], features=80)
    guard = make_guard("strict")
    assert all(each is batch for each in through(guard, batch, batch))
    assert [code for code, *_ in seen(guard)] == ["span-mismatch"]
    assert "zipformer" in guard.incidents[0].message

    (cropped,) = through(make_guard(overrides={"span-mismatch": "repair"}), batch)
    assert cropped["inputs"].shape == (2, 320, 80)
    assert same(cropped["inputs"][0], batch["inputs"][0, 100:420])
    assert cropped["supervisions"]["start_frame"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("length", "action", "lengths"),
    [
        (0, "dropped", [24, 16, 12]),
        (-3, "dropped", [24, 16, 12]),
        (27, "dropped", [24, 16, 12]),
        (26, "repaired", [24, 24, 16, 12]),
    ],
)
def test_bad_length(guard, length, action, lengths):
    batch = batch_of()
    batch[1][1] = length
    assert through(guard, batch)[0][1].tolist() == lengths
    assert seen(guard) == [("bad-length", action, "batch 1 row 1")]


@pytest.mark.parametrize("count", [-1, 6])
def test_bad_target_length(guard, count):
    batch = batch_of()
    batch[3][2] = count
    assert through(guard, batch)[0][3].tolist() == [5, 3, 3]
    assert seen(guard) == [("bad-length", "dropped", "batch 1 row 2")]


def test_too_short(guard):
    subsample = nn.Sequential(nn.Conv1d(6, 1, 3, 2), nn.Conv1d(1, 1, 3, 2))
    with pytest.raises(RuntimeError):
        subsample(lhotse_batch([6])["inputs"].transpose(1, 2))
    (left,) = through(guard, lhotse_batch([6]), lhotse_batch([20, 9, 8]))
    assert left["supervisions"]["num_frames"].tolist() == [20, 9]
    assert [row[:2] for row in seen(guard)] == [("too-short", "skipped"), ("too-short", "dropped")]


def test_too_long_trims_what_arrived_tight(make_guard):
    for limits in (Limits(max_frames=20), Limits(max_tokens=4)):
        guard = make_guard(limits=limits)
        ((inputs, _, targets, _),) = through(guard, batch_of())
        assert inputs.shape == (3, 20, 6) and targets.shape == (3, 3)
        assert seen(guard) == [("too-long", "dropped", "batch 1 row 0")]


@pytest.mark.parametrize("value", [NAN, INF, -INF, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_non_finite_input(guard, value, dtype):
    inputs, *rest = batch_of()
    inputs[1, 3, 2] = inputs[3, 20, 0] = value
    model = net()
    model(inputs[:, 1:])
    assert not finite(model)
    (fixed,) = through(guard, (inputs.to(dtype), *rest))
    assert fixed[0].dtype == dtype and fixed[0].abs().max() < 10
    assert same(fixed[0][2, :12], inputs[3, :12].to(dtype))
    assert [row[1:] for row in seen(guard)] == [
        ("dropped", "batch 1 row 1"),
        ("repaired", "batch 1 row 3"),
    ]


def test_real_silence_is_logged_and_kept_even_in_strict_mode(make_guard, tmp_path):
    cuts = make_cuts(tmp_path, 4)
    cuts[1] = cuts[1].perturb_volume(0.0, affix_id=False)
    guard = make_guard("strict")
    assert len(texts_of(guard.loader(loader_of(cuts)))) == 4
    assert seen(guard) == [("constant-input", "logged", "cut1")]


def test_empty_text_is_kept_and_none_is_dropped(guard):
    some, every = (
        lhotse_batch([20] * 3, texts=["a", "", None]),
        lhotse_batch([20] * 2, texts=["", " "]),
    )
    first, second = through(guard, some, every)
    assert first["supervisions"]["text"] == ["a", ""] and second is every
    assert [row[1] for row in seen(guard)] == ["logged", "dropped", "logged"]


@pytest.mark.parametrize("index", [0, 3])
def test_none_text_from_real_lhotse(guard, tmp_path, index):
    cuts = make_cuts(tmp_path, 4)
    cuts[index].supervisions[0].text = None
    assert len(texts_of(guard.loader(loader_of(cuts)))) == 3
    assert seen(guard) == [("empty-text", "dropped", f"cut{index}")]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x.transpose(1, 2), "axes 1 and 2 look swapped"),
        (lambda x: x[..., :5], "earlier batches had 6 features"),
        (lambda x: x[..., 0], "earlier batches had 3 axes"),
        (lambda x: x[:, None], "earlier batches had 3 axes"),
        (lambda x: x[:3], "3 input rows, 4 lengths"),
    ],
)
def test_bad_shape(guard, change, words):
    inputs, *rest = good = batch_of()
    assert len(through(guard, good, (change(inputs), *rest), good)) == 2
    assert seen(guard)[0][:2] == ("bad-shape", "skipped") and words in guard.incidents[0].message


def test_lhotse_fields_that_disagree(guard):
    assert through(guard, lhotse_batch([20, 20], texts=["one"])) == []
    assert "1 text, 2 num_frames" in guard.incidents[0].message


def test_a_batch_with_nothing_left_is_skipped(guard):
    assert through(guard, with_fault(batch_of(), "all-nan")) == []
    assert seen(guard)[0][:2] == ("non-finite-input", "skipped")
