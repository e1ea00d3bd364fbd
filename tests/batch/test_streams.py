"""A loader's iterator that is passed around, and a stream that cannot go on."""

import pytest
from lhotse import CutSet
from lhotse.dataset import DynamicCutSampler
from torch.utils.data import DataLoader

from ..helpers import quarantine, seen
from ..speech import dataset_of, loader_of, make_cuts, texts_of


@pytest.mark.parametrize(("workers", "missing", "rows"), [(0, 1, 11), (1, 9, 11), (1, 1, 10)])
def test_an_iterator_survives_a_missing_file(guard, tmp_path, workers, missing, rows):
    cuts = make_cuts(tmp_path, 12)
    (tmp_path / f"cut{missing}.wav").unlink()
    assert len(texts_of(guard.loader(iter(loader_of(cuts, 2, num_workers=workers))))) == rows
    # A worker is given its first batches before the guard comes, so their cuts are not known.
    assert quarantine(guard) == ({f"cut{missing}"} if rows == 11 else set())
    assert [each[0] for each in seen(guard)] == ["load-error"]


@pytest.mark.parametrize("is_iterator", [False, True])
def test_a_manifest_that_ends_too_soon_is_named(guard, tmp_path, is_iterator):
    path = tmp_path / "cuts.jsonl.gz"
    CutSet.from_cuts(make_cuts(tmp_path, 40)).to_file(path)
    path.write_bytes(path.read_bytes()[:-100])
    sampler = DynamicCutSampler(CutSet.from_jsonl_lazy(path), max_cuts=2)
    loader = DataLoader(dataset_of(), sampler=sampler, batch_size=None)
    with pytest.raises(EOFError):
        list(guard.loader(iter(loader) if is_iterator else loader))
    assert f"It was reading {path}." in guard.incidents[0].message
