"""Loaders that keep their position, and batches that are loaded with no loader."""

import copy
import inspect
import pickle

import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import DynamicCutSampler, IterableDatasetWrapper, SimpleCutSampler
from torch.utils.data import DataLoader

from ..helpers import same, seed, seen
from ..speech import dataset_of, loader_of, make_cuts, resumable, texts_of


@pytest.fixture
def stateful():
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("asks_first", [False, True])
def test_a_stateful_loader_loses_one_cut_and_resumes(
    guard, stateful, tmp_path, workers, streams, asks_first
):
    cuts = resumable(make_cuts(tmp_path), tmp_path / "cuts.jsonl")

    def make():
        dataset, sampler = dataset_of(), DynamicCutSampler(cuts(), max_cuts=2)
        if streams:
            return stateful(
                IterableDatasetWrapper(dataset, sampler), batch_size=None, num_workers=workers
            )
        return stateful(dataset, sampler=sampler, batch_size=None, num_workers=workers)

    (tmp_path / "cut1.wav").unlink(), (tmp_path / "cut6.wav").unlink()
    first, second = guard.loader(make()), guard.loader(make())
    if asks_first:
        first.state_dict()
    batches = iter(first)
    trained = texts_of([next(batches), next(batches)])
    second.load_state_dict(first.state_dict())
    trained += texts_of(second)
    assert sorted(trained) == [f"cut{n}/0" for n in (0, 2, 3, 4, 5, 7)]
    assert seen(guard) == [("load-error", "dropped", "cut1"), ("load-error", "dropped", "cut6")]


@pytest.mark.parametrize("workers", [0, 1])
def test_its_state_and_order_are_those_without_the_guard(guard, stateful, workers):
    def two_batches(wrap):
        seed(0)
        loader = stateful(torch.randn(12, 3), 2, shuffle=True, num_workers=workers)
        batches = iter(wrap(loader))
        return [next(batches), next(batches)], loader.state_dict(), torch.get_rng_state()

    assert same(two_batches(guard.loader), two_batches(lambda loader: loader))


def test_the_wrapper_has_state_methods_only_if_its_loader_has(guard, stateful):
    for name in ("state_dict", "load_state_dict"):
        assert inspect.getattr_static(guard.loader(stateful([1])), name)
        assert not hasattr(guard.loader(DataLoader([1])), name)


def test_indexing_the_dataset_loses_only_the_broken_cut(guard, tmp_path):
    cuts = make_cuts(tmp_path, 4)
    loader, plain = loader_of(cuts), type(dataset_of()).__getitem__
    (tmp_path / "cut1.wav").unlink()
    dataset = guard.loader(loader, exclude={"cut3"}).dataset
    assert isinstance(dataset, type(loader.dataset)) and type(loader.dataset).__getitem__ is plain
    assert type(pickle.loads(pickle.dumps(dataset))) is type(loader.dataset)
    assert texts_of([dataset[CutSet.from_cuts(cuts)]]) == ["cut2/0", "cut0/0"]
    assert seen(guard) == [("load-error", "dropped", "cut1")]
    for unguarded in (lambda: list(loader), lambda: dataset_of()[CutSet.from_cuts(cuts)]):
        with pytest.raises(Exception, match="cut1"):
            unguarded()
    guard.close()
    with pytest.raises(Exception, match="cut1"):
        dataset[CutSet.from_cuts(cuts)]


def test_a_batch_with_nothing_left_runs_and_adds_no_gradient(guard, tmp_path):
    cuts, model = make_cuts(tmp_path, 3), guard.model(torch.nn.Linear(6, 1))
    (tmp_path / "cut0.wav").unlink()
    batch = guard.loader(loader_of(cuts)).dataset[CutSet.from_cuts(cuts[:1])]
    guard.loss(lambda batch: model(batch["inputs"]).sum())(batch).backward()
    assert not model.weight.grad.any() and [row[:2] for row in seen(guard)] == [
        ("load-error", "skipped")
    ]


def test_a_lost_batch_is_left_out_after_the_dataset_was_indexed_too(guard, tmp_path):
    cuts = make_cuts(tmp_path, 3)
    (tmp_path / "cut1.wav").unlink()
    loader = guard.loader(loader_of(cuts, 1))
    loader.dataset[CutSet.from_cuts(cuts[:1])]
    assert texts_of(loader) == ["cut0/0", "cut2/0"]


def test_the_same_batches_for_several_criteria_are_no_duplicates(guard, tmp_path):
    cuts = make_cuts(tmp_path, 4)
    train_dl = guard.loader(loader_of(cuts))
    for cut in cuts * 2:
        train_dl.dataset[CutSet.from_cuts([cut])]
    assert (guard.summary().steps, guard.summary().seen, guard.incidents) == (0, 0, [])


def test_a_loader_that_is_built_on_the_guarded_dataset_is_not_guarded_by_it(guard, tmp_path):
    cuts = make_cuts(tmp_path, 4)
    dataset = guard.loader(loader_of(cuts)).dataset
    sampler = SimpleCutSampler(CutSet.from_cuts(cuts), max_cuts=2)
    stream = torch.utils.data.DataLoader(IterableDatasetWrapper(dataset, sampler), None)
    for loader in (stream, loader_of(cuts, 2, dataset)):
        list(guard.loader(loader))
    assert (guard.summary().steps, guard.summary().seen) == (4, 8)
    (tmp_path / "cut0.wav").unlink()
    with pytest.raises(Exception, match="cut0"):
        list(loader_of(cuts, 1, dataset))


def test_the_guarded_dataset_has_all_of_the_users(guard, tmp_path):
    class Own(type(dataset_of())):
        def __call__(self):
            return self.note

    plain = Own()
    dataset = guard.loader(loader_of(make_cuts(tmp_path, 1), dataset=plain)).dataset
    dataset.note = 1
    assert dataset() == 1 and vars(dataset) is vars(plain)
    assert dataset == plain and plain in {dataset} and type(copy.copy(dataset)) is Own
    del dataset.note
    assert not hasattr(plain, "note")
