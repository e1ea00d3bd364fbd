"""The indexed manifests of lhotse 2."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Fbank, FbankConfig, NumpyFilesWriter
from lhotse.dataset import CutMix, DynamicCutSampler, IterableDatasetWrapper, make_worker_init_fn
from torch.utils.data import DataLoader

from trainguard.batch.cuts.names import files_of

from ..helpers import NAN, quarantine, same, seed
from ..speech import HAS_INDEXES, RATE, dataset_of, make_cut, make_cuts, resumable, texts_of
from ..tools.manifests import findings

pytestmark = pytest.mark.skipif(not HAS_INDEXES, reason="needs lhotse 2")


def spoil(cut):
    soundfile.write(cut.recording.sources[0].source, np.full(cut.num_samples, NAN), RATE, "FLOAT")


def loader(cuts):
    return DataLoader(dataset_of(), sampler=DynamicCutSampler(cuts, max_cuts=2), batch_size=None)


def test_a_renamed_cut_is_quarantined_and_excluded_by_its_id_in_the_manifest(guard, tmp_path):
    cuts = make_cuts(tmp_path, 4)
    spoil(cuts[1])
    renamed = resumable(cuts, tmp_path / "cuts.jsonl")().modify_ids("{}_v2".format)
    list(guard.loader(loader(renamed)))
    assert quarantine(guard) == {"cut1", "cut1_v2"}
    left = texts_of(guard.loader(loader(renamed), exclude=["cut1"]))
    assert sorted(left) == ["cut0/0", "cut2/0", "cut3/0"] and len(guard.incidents) == 1


def test_an_exclusion_leaves_each_worker_all_the_noise(guard, tmp_path):
    speech = resumable(make_cuts(tmp_path), tmp_path / "cuts.jsonl")
    clips = [make_cut(tmp_path, f"noise{n}", 1.0).drop_supervisions() for n in range(6)]
    noise = resumable(clips, tmp_path / "noise.jsonl")

    def inputs(wrap):
        seed(0)
        dataset = dataset_of(cut_transforms=[CutMix(noise(), p=1.0)])
        stream = IterableDatasetWrapper(dataset, DynamicCutSampler(speech(), max_cuts=2))
        data = DataLoader(stream, None, num_workers=2, worker_init_fn=make_worker_init_fn(0, 1))
        return [batch["inputs"] for batch in wrap(data)]

    assert same(inputs(lambda data: guard.loader(data, exclude=["another"])), inputs(iter))


def test_a_clean_copy_does_not_keep_the_index_of_the_one_that_it_replaces(tmp_path):
    cuts, out = make_cuts(tmp_path, 4), tmp_path / "clean.jsonl"
    assert len(list(resumable(cuts, out)())) == 4
    cuts[0].supervisions[0].text = None
    CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
    assert findings(tmp_path / "cuts.jsonl", "--write-clean", out) == [("empty-text", "cut0")]
    assert [cut.id for cut in CutSet.from_file(out)] == ["cut1", "cut2", "cut3"]


def test_a_scan_reads_the_audio_that_a_cut_points_to_in_a_shard(tmp_path):
    from lhotse.shar.readers.indexed import LazyIndexedSharIterator

    cuts = make_cuts(tmp_path, 3)
    cuts[1] = cuts[1].perturb_volume(0.0, affix_id=False)
    (tmp_path / "shar").mkdir()
    CutSet.from_cuts(cuts).to_shar(tmp_path / "shar", {"recording": "wav"}, compress_jsonl=False)
    pointing = CutSet(LazyIndexedSharIterator(in_dir=tmp_path / "shar", lazy=True))
    CutSet.from_cuts(replace(cut, custom=None) for cut in pointing).to_file(tmp_path / "cuts.jsonl")
    assert findings(tmp_path / "cuts.jsonl", "--read-data") == [("constant-input", "cut1")]


def test_features_that_a_cut_points_to_name_their_shard_once(tmp_path):
    from lhotse.shar.readers.indexed import LazyIndexedSharIterator

    cuts = CutSet.from_cuts(make_cuts(tmp_path, 4)).compute_and_store_features(
        Fbank(FbankConfig(sampling_rate=RATE)), tmp_path / "features", storage_type=NumpyFilesWriter
    )
    (tmp_path / "shar").mkdir()
    cuts.drop_recordings().to_shar(tmp_path / "shar", {"features": "numpy"}, compress_jsonl=False)
    pointing = list(CutSet(LazyIndexedSharIterator(in_dir=tmp_path / "shar", lazy=True)))
    (shard,) = (tmp_path / "shar").glob("features*.tar")
    assert [file.count(str(shard)) for file in files_of(pointing[0])] == [1]
