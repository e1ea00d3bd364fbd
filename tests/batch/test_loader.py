import os
import random
import signal
import time

import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import (
    CutConcatenate,
    CutMix,
    DynamicBucketingSampler,
    ExtraPadding,
    IterableDatasetWrapper,
    PerturbSpeed,
    SimpleCutSampler,
)
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainguard import GuardError, quarantined

from ..helpers import batch_of, net, random_states, same, seed, seen, with_fault
from ..loops import lhotse_batch
from ..speech import dataset_of, loader_of, make_cut, make_cuts, resumable, texts_of

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]


class Noisy:
    """A map-style dataset that draws random numbers, and may hold broken items."""

    def __init__(self, broken=None):
        self.broken = broken or {}

    def __len__(self):
        return 12

    def __getitem__(self, index):
        how = self.broken.get(index)
        if how == "die":
            # A death while earlier batches are in transfer makes torch raise twice, at any line.
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        if isinstance(how, Exception):
            raise how
        return torch.cat([torch.tensor([index]), torch.rand(how or 2)])


def indexes(loader):
    return [int(row[0]) for batch in loader for row in batch]


@pytest.mark.parametrize("options", WORKERS)
def test_it_yields_the_same_batches_epoch_after_epoch(guard, options):
    def run(wrap):
        seed(0)
        loader = wrap(DataLoader(Noisy(), 5, shuffle=True, drop_last=True, **options))
        return [list(loader), list(loader), len(loader), random_states()]

    assert same(run(guard.loader), run(lambda loader: loader))


def test_it_stands_in_for_a_lhotse_loader(guard, tmp_path):
    plain = loader_of(make_cuts(tmp_path))
    loader = guard.loader(plain)
    assert loader.sampler is plain.sampler
    assert loader.dataset.input_strategy is plain.dataset.input_strategy
    loader.dataset.note = 1
    assert plain.dataset.note == 1
    loader.timeout = 0.0
    assert isinstance(plain.timeout, float)
    for ask in (len, bool):
        with pytest.raises(TypeError):
            ask(loader)
    assert same(list(loader), list(plain))


def mark_dataset(worker):
    assert type(get_worker_info().dataset) is Noisy
    get_worker_info().dataset.broken = {0: 7}


def test_workers_see_the_users_dataset(guard):
    loader = guard.loader(DataLoader(Noisy(), 1, num_workers=1, worker_init_fn=mark_dataset))
    assert next(iter(loader)).shape == (1, 8)


def test_only_training_batches_are_steps(guard):
    model, bad = guard.model(net()), [with_fault(batch_of(), "nan-input")]
    list(guard.loader(bad))
    list(guard.loader(bad, training=False))
    model.eval()
    list(guard.loader(bad))
    list(guard.loader(bad, training=True))
    assert [incident.step for incident in guard.incidents] == [1, 1, 1, 2]
    assert guard.incidents[1].message.startswith("step 1, evaluation: evaluation batch 1 row 1")


def broken_corpus(folder):
    cuts = make_cuts(folder, 12)
    (folder / "cut1.wav").unlink()
    (folder / "cut4.wav").write_bytes((folder / "cut4.wav").read_bytes()[:900])
    cuts[6] = make_cut(folder, "cut6", 2.0)
    make_cut(folder, "cut6", 0.1)
    cuts[9].supervisions[0].duration = 5.0
    return cuts, {"cut1", "cut4", "cut6", "cut9"}


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("iterable", [False, True])
def test_a_broken_cut_is_lost_alone(guard, tmp_path, options, iterable):
    cuts, broken = broken_corpus(tmp_path)
    loader = loader_of(cuts, **options)
    if iterable:
        options = {**options, "num_workers": min(options.get("num_workers", 0), 1)}
        wrapper = IterableDatasetWrapper(loader.dataset, loader.sampler, reset_on_iter=True)
        loader = DataLoader(wrapper, batch_size=None, **options)
    loader = guard.loader(loader)
    for _ in range(2):
        assert sorted(texts_of(loader)) == sorted(f"{c.id}/0" for c in cuts if c.id not in broken)
    assert {name for incident in guard.incidents for name in incident.ids} == broken
    assert {row[:2] for row in seen(guard)} == {("load-error", "dropped")}
    assert str(tmp_path / "cut1.wav") in guard.incidents[0].message
    assert (guard.summary().seen, guard.summary().lost) == (24, 8)


def test_unguarded_a_broken_cut_ends_the_run(tmp_path):
    with pytest.raises(Exception, match="cut1"):
        list(loader_of(broken_corpus(tmp_path)[0]))


def test_a_cut_at_another_rate_loses_to_the_majority(guard, tmp_path):
    cuts = [make_cut(tmp_path, "wide", 1.0, rate=16000), *make_cuts(tmp_path, 3)]
    assert len(texts_of(guard.loader(loader_of(cuts)))) == 3
    assert seen(guard) == [("load-error", "dropped", "wide")]


def test_of_two_items_that_disagree_an_earlier_batch_shows_the_odd_one(guard):
    data = [torch.ones(0 if n in (1, 4) else 3) for n in range(6)]
    assert list(map(len, guard.loader(DataLoader(data, 2)))) == [2, 1]
    assert seen(guard) == [("load-error", "skipped"), ("load-error", "dropped", "item 4")]
    assert "item 0, item 1 load alone but not together" in guard.incidents[0].message


@pytest.mark.parametrize("how", [OSError("bad.wav is gone"), StopIteration(), 3])
def test_an_item_that_fails_to_load_or_collate(guard, how):
    assert indexes(guard.loader(DataLoader(Noisy({4: how}), 4))) == [0, 1, 2, 3, *range(5, 12)]
    assert seen(guard) == [("load-error", "dropped", "item 4")]


def test_a_tie_blames_nobody(guard):
    assert indexes(guard.loader(DataLoader(Noisy({0: 3, 1: 3}), 4))) == list(range(4, 12))
    assert seen(guard) == [("load-error", "skipped")]


@pytest.mark.parametrize("workers", [0, 1])
def test_load_errors_in_the_other_modes(make_guard, workers):
    loader = DataLoader(Noisy({4: OSError("gone")}), 4, num_workers=workers)
    assert indexes(make_guard("skip").loader(loader)) == [0, 1, 2, 3, 8, 9, 10, 11]
    with pytest.raises(GuardError, match="step 2: item 4 failed to load: OSError: gone"):
        list(make_guard("strict").loader(loader))
    guard = make_guard("log")
    with pytest.raises(OSError, match="gone"):
        list(guard.loader(loader))
    assert seen(guard) == [("load-error", "logged", "item 4")]


class Stream(IterableDataset):
    def __iter__(self):
        yield from (torch.ones(size) for size in (2, 2, 3, 2))
        raise OSError("the shard is gone")


def breaking_sampler():
    yield from range(4)
    raise ValueError("the manifest is cut off")


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: DataLoader(Noisy({5: "die"}), 2, num_workers=1), "worker"),
        (lambda: DataLoader(Noisy(), 2, sampler=breaking_sampler()), "the manifest is cut off"),
        (lambda: DataLoader(Stream(), 4), "the shard is gone"),
        (lambda: DataLoader(Noisy({5: MemoryError()}), 2), "MemoryError"),
    ],
)
def test_never_a_short_epoch(guard, make, words):
    with pytest.raises((RuntimeError, OSError, EOFError, ValueError, MemoryError)) as caught:
        list(guard.loader(make()))
    assert not isinstance(caught.value, GuardError) and words in guard.incidents[-1].message


def test_collation_in_an_iterable_dataset(guard):
    assert next(iter(guard.loader(DataLoader(Stream(), 4)))).shape == (3, 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_resuming_mid_epoch_gives_the_same_batches(guard, tmp_path, workers):
    cuts = resumable(make_cuts(tmp_path, 24), tmp_path / "cuts.jsonl")

    def resumed(wrap):
        def make():
            sampler = DynamicBucketingSampler(cuts(), max_cuts=3, num_buckets=2, shuffle=True)
            return wrap(
                DataLoader(dataset_of(), sampler=sampler, batch_size=None, num_workers=workers)
            )

        first, second = make(), make()
        running = iter(first)
        next(running), next(running)
        second.sampler.load_state_dict(first.sampler.state_dict())
        return texts_of(second)

    expected = resumed(lambda loader: loader)
    assert 0 < len(expected) < 24 and resumed(guard.loader) == expected


@pytest.mark.parametrize(
    "names", ["mix", "pad", "concatenate", "speed", "speed concatenate mix pad"]
)
def test_ids_lead_back_to_the_manifest(make_guard, tmp_path, names):
    noise = CutSet.from_cuts([make_cut(tmp_path, "noise", 3.0).drop_supervisions()])
    transforms = {
        "mix": CutMix(noise, p=1.0, pad_to_longest=False),
        "pad": ExtraPadding(extra_seconds=0.2),
        "concatenate": CutConcatenate(gap=0.1, duration_factor=3.0),
        "speed": PerturbSpeed([0.9], p=1.0, randgen=random.Random(0)),
    }
    # The manifest's own id ends in what speed perturbation would add.
    cuts = [*make_cuts(tmp_path, 3), make_cut(tmp_path, "tiny_sp1.1", 0.05)]
    dataset = dataset_of(cut_transforms=[transforms[name] for name in names.split()])
    guard = make_guard(run_dir=tmp_path / "run")
    assert len(texts_of(guard.loader(loader_of(cuts, dataset=dataset)))) == 3
    assert ("too-short", "dropped", "tiny_sp1.1") in seen(guard)
    assert quarantined(tmp_path / "run") == {"tiny_sp1.1"}


def test_ids_of_cuts_padded_before_the_sampler(make_guard, tmp_path):
    cuts = CutSet.from_cuts([*make_cuts(tmp_path, 3), make_cut(tmp_path, "tiny", 0.05)])
    padded = cuts.pad(duration=1.0).to_eager()
    guard = make_guard(run_dir=tmp_path / "run")
    list(
        guard.loader(
            DataLoader(dataset_of(), sampler=SimpleCutSampler(padded, max_cuts=4), batch_size=None)
        )
    )
    assert ("too-short", "dropped", "tiny") in seen(guard)
    assert quarantined(tmp_path / "run") == {"tiny", padded[3].id}


class Opaque:
    """Gives no way to ask for its cuts."""

    def __getitem__(self, cuts):
        return dataset_of()[cuts]


@pytest.mark.parametrize(("text", "name"), [("unique", "tiny"), ("cut0/0", "batch 1 row 3")])
def test_without_cuts_only_a_unique_transcript_gives_an_id(guard, tmp_path, text, name):
    cuts = [make_cut(tmp_path, "tiny", 0.05, text), *make_cuts(tmp_path, 3)]
    list(guard.loader(loader_of(cuts, dataset=Opaque())))
    assert seen(guard) == [("too-short", "dropped", name)]


def test_the_epoch_goes_on_after_an_error_that_the_user_catches(make_guard):
    batches = iter(make_guard("log").loader(DataLoader(Noisy({0: OSError()}), 4)))
    with pytest.raises(OSError):
        next(batches)
    assert indexes(batches) == list(range(4, 12))


def test_wrapping_twice_counts_once(guard):
    list(guard.loader(guard.loader([batch_of()])))
    assert guard.summary().steps == 1


def test_spawned_workers(guard):
    loader = DataLoader(Noisy({4: 3}), 4, num_workers=1, multiprocessing_context="spawn")
    assert len(indexes(guard.loader(loader))) == 11


@pytest.mark.parametrize("make", [iter, lambda data: (each for each in data)])
def test_an_iterator_stays_an_iterator(guard, make):
    data = [batch_of(0), with_fault(batch_of(), "all-nan"), batch_of(1), batch_of(2)]
    batches = guard.loader(make(DataLoader(data, batch_size=None)))
    assert same(next(batches), batch_of(0)) and same(next(batches), batch_of(1))
    assert same(list(batches), [batch_of(2)]) and next(batches, None) is None
    assert guard.summary().steps == 4


@pytest.mark.parametrize(("features", "passed"), [("76666", "7666"), ("66776", "666")])
def test_a_first_batch_of_an_odd_shape_does_not_set_the_shape(guard, features, passed):
    data = guard.loader([lhotse_batch([20, 16], features=int(each)) for each in features])
    assert "".join(str(batch["inputs"].shape[2]) for batch in data) == passed


def test_a_dataset_of_which_nothing_loads_stops_the_run_with_its_error(guard):
    data = Noisy(dict.fromkeys(range(12), AttributeError("normalized_text")))
    with pytest.raises(GuardError, match=r"nothing trains.*AttributeError: normalized_text"):
        list(guard.loader(DataLoader(data, 4)))
