"""`guard.loader(loader, exclude=ids)`, and resuming with it."""

import numpy as np
import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import CutMix, DynamicBucketingSampler, IterableDatasetWrapper, SimpleCutSampler
from torch.utils.data import DataLoader

from trainguard import GuardError, Layout, quarantined

from ..helpers import batch_of, seen
from ..speech import dataset_of, loader_of, make_cut, make_cuts, resumable, texts_of


def names(loader):
    return [[text.partition("/")[0] for text in b["supervisions"]["text"]] for b in loader]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("streams", [False, True])
def test_the_batches_keep_their_order_and_nothing_is_on_record(
    make_guard, tmp_path, workers, streams
):
    cuts, guard = make_cuts(tmp_path), make_guard("strict")
    expected = names(loader_of(cuts, 2))
    (tmp_path / "cut5.wav").unlink()
    loader = loader_of(cuts, 2, num_workers=workers)
    if streams:
        stream = IterableDatasetWrapper(loader.dataset, loader.sampler)
        loader = DataLoader(stream, batch_size=None, num_workers=workers)
    actual = names(guard.loader(loader, exclude={"cut0", "cut1", "cut5", "unknown"}))
    assert actual == [expected[1], ["cut4"], expected[3]]
    assert (guard.summary().seen, guard.summary().lost, guard.incidents) == (5, 0, [])


def test_crash_quarantine_and_resume_trains_each_remaining_cut_once(make_guard, tmp_path):
    cuts = resumable(make_cuts(tmp_path, 60), tmp_path / "cuts.jsonl")

    def start(state=None):
        sampler = DynamicBucketingSampler(cuts(), max_duration=2.5, num_buckets=2, shuffle=True)
        if state is not None:
            sampler.load_state_dict(state)
        bad = quarantined(tmp_path / "run", missing_ok=True)
        loader = DataLoader(dataset_of(), sampler=sampler, batch_size=None)
        return make_guard(run_dir=tmp_path / "run").loader(loader, exclude=bad)

    broken = names(start())[7][0]
    (tmp_path / f"{broken}.wav").unlink()
    first = start()
    batches = iter(first)
    trained = texts_of(next(batches) for _ in range(5))
    checkpoint = first.sampler.state_dict()
    texts_of(next(batches) for _ in range(4))
    assert quarantined(tmp_path / "run") == {broken}
    trained += texts_of(start(checkpoint))
    assert sorted(trained) == sorted(f"{cut.id}/0" for cut in cuts() if cut.id != broken)


@pytest.mark.parametrize(
    "change",
    [
        lambda cuts: cuts.repeat(2),
        lambda cuts: cuts + cuts.perturb_speed(0.9),
        lambda cuts: cuts.pad(duration=1.0),
    ],
    ids=["repeat", "speed", "pad"],
)
def test_the_manifests_id_excludes_what_lhotse_made_of_it(guard, tmp_path, change):
    CutSet.from_cuts(make_cuts(tmp_path, 3)).to_file(tmp_path / "cuts.jsonl")
    sampler = SimpleCutSampler(change(CutSet.from_jsonl_lazy(tmp_path / "cuts.jsonl")), max_cuts=2)
    loader = DataLoader(dataset_of(), sampler=sampler, batch_size=None)
    assert set(texts_of(guard.loader(loader, exclude=["cut1"]))) == {"cut0/0", "cut2/0"}


def test_a_cut_that_only_looks_renamed_stays(guard, tmp_path):
    loader = loader_of([make_cut(tmp_path, name) for name in ("a", "a_sp0.9", "b")])
    assert sorted(texts_of(guard.loader(loader, exclude=["a"]))) == ["a_sp0.9/0", "b/0"]


def test_excluded_noise_is_not_mixed_in(guard, tmp_path):
    noise = CutSet.from_cuts(
        make_cut(tmp_path, f"noise{n}", 1.0) for n in range(2)
    ).drop_supervisions()
    (tmp_path / "noise0.wav").unlink()
    mixer = CutMix(noise.to_eager(), p=1.0, preserve_id=True)
    loader = loader_of(make_cuts(tmp_path), dataset=dataset_of(cut_transforms=[mixer]))
    assert len(texts_of(guard.loader(loader, exclude={"noise0"}))) == 8
    assert guard.incidents == [] and len(mixer.cuts) == 2


def test_ids_that_only_the_batch_shows(make_guard):
    guard = make_guard("strict", layout=Layout(inputs=0, lengths=1, ids=4))
    data = [(*batch_of(), list(letters)) for letters in ("abcd", "eeee")]
    data[0][0][0] = np.nan
    (batch,) = guard.loader(iter(data), exclude=["a", "e"])
    assert batch[4] == list("bcd") and torch.equal(batch[0], data[0][0][1:, :20])
    assert (guard.summary().lost, seen(guard)) == (0, [])


def test_wrapping_again_keeps_the_ids(guard, tmp_path):
    loader = guard.loader(loader_of(make_cuts(tmp_path, 3)), exclude={"cut0"})
    assert texts_of(guard.loader(loader, exclude={"cut1"})) == ["cut2/0"]


@pytest.mark.parametrize("wrong", ["cut1", [17], None])
def test_exclude_takes_a_collection_of_strings(guard, wrong):
    with pytest.raises(GuardError, match="Give a set of ids"):
        guard.loader([], exclude=wrong)


def test_a_guard_that_is_off_says_that_it_excludes_nothing(make_guard, caplog):
    loader = [batch_of()]
    assert make_guard("off").loader(loader, exclude={"a"}) is loader
    assert "excludes nothing" in caplog.text


def test_only_missing_ok_allows_a_folder_that_is_not_there(tmp_path):
    assert quarantined(tmp_path / "none", missing_ok=True) == set()
    (tmp_path / "file").touch()
    for path, allowed in ((tmp_path / "none", False), (tmp_path / "file", True)):
        with pytest.raises(GuardError, match="is not a folder"):
            quarantined(path, missing_ok=allowed)
