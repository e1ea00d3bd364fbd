"""Real lhotse cuts and loaders."""

import importlib.util

import numpy as np
import soundfile
from lhotse import CutSet, Fbank, FbankConfig, Recording, SupervisionSegment
from lhotse.dataset import K2SpeechRecognitionDataset, OnTheFlyFeatures, SimpleCutSampler
from torch.utils.data import DataLoader

RATE = 8000
HAS_INDEXES = importlib.util.find_spec("lhotse.indexing") is not None


def make_cut(folder, name, seconds=0.5, text=None, rate=RATE, extra=()):
    """`extra` lists the start and duration of further supervisions."""
    noise = np.random.default_rng(sum(name.encode())).normal(0, 0.1, round(seconds * rate))
    path = folder / f"{name}.wav"
    soundfile.write(path, noise, rate)
    cut = Recording.from_file(path).to_cut()
    cut.supervisions = [
        SupervisionSegment(
            f"sup{index}-{name}", name, start, duration, text=text or f"{name}/{index}"
        )
        for index, (start, duration) in enumerate([(0, cut.duration), *extra])
    ]
    return cut


def make_cuts(folder, count=8):
    return [make_cut(folder, f"cut{index}", 0.4 + 0.05 * (index % 5)) for index in range(count)]


def resumable(cuts, path):
    """lhotse 2 saves a sampler's place only in an indexed manifest."""
    CutSet.from_cuts(cuts).to_file(path)
    return lambda: CutSet.from_file(path, **({"indexed": True} if HAS_INDEXES else {}))


def dataset_of(bins=6, **options):
    extractor = Fbank(FbankConfig(sampling_rate=RATE, num_mel_bins=bins))
    options.setdefault("input_strategy", OnTheFlyFeatures(extractor))
    return K2SpeechRecognitionDataset(**options)


def loader_of(cuts, max_cuts=4, dataset=None, **options):
    sampler = SimpleCutSampler(CutSet.from_cuts(cuts), max_cuts=max_cuts)
    return DataLoader(dataset or dataset_of(), sampler=sampler, batch_size=None, **options)


def texts_of(loader):
    return [text for batch in loader for text in batch["supervisions"]["text"]]
