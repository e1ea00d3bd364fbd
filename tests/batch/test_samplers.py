"""A guarded loader starts each of lhotse's samplers as often as a plain one, and draws the same."""

import lhotse.dataset as samplers
import pytest
from lhotse import CutSet
from torch.utils.data import DataLoader

from ..helpers import random_states, same, seed
from ..speech import dataset_of, make_cuts, texts_of


def simple(cuts, kind=samplers.SimpleCutSampler, **options):
    return kind(cuts, max_cuts=2, shuffle=True, **options)


KINDS = {
    "simple": simple,
    "dynamic": lambda cuts: simple(cuts, samplers.DynamicCutSampler),
    "buckets": lambda cuts: simple(cuts, samplers.BucketingSampler, num_buckets=2),
    "dynamic buckets": lambda cuts: simple(cuts, samplers.DynamicBucketingSampler, num_buckets=2),
    "weighted": lambda cuts: samplers.WeightedSimpleCutSampler(cuts, [1] * 8, 6, max_cuts=2),
    "zip": lambda cuts: samplers.ZipSampler(*map(simple, cuts.split(2))),
    "round robin": lambda cuts: samplers.RoundRobinSampler(*map(simple, cuts.split(2))),
}


def counting(sampler):
    class Counting(type(sampler)):
        starts = 0

        def __iter__(self):
            self.starts += 1
            return super().__iter__()

    sampler.__class__ = Counting
    return sampler


@pytest.mark.parametrize("way", ["plain", "worker", "stream", "iterator"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_batches_and_the_random_streams_are_the_same(guard, tmp_path, kind, way):
    cuts = CutSet.from_cuts(make_cuts(tmp_path))

    def run(wrap):
        seed(0)
        sampler = counting(KINDS[kind](cuts))
        loader = DataLoader(dataset_of(), None, sampler=sampler, num_workers=int(way == "worker"))
        if way == "stream":
            loader = DataLoader(samplers.IterableDatasetWrapper(dataset_of(), sampler), None)
        passes = (wrap(iter(loader) if way == "iterator" else loader) for _ in range(2))
        return [list(map(texts_of, passes)), sampler.starts, random_states()]

    assert same(run(guard.loader), run(lambda loader: loader)) and guard.incidents == []
