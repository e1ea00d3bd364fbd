"""The batches of HuBERT, text-to-speech, ESPnet and NeMo, and of any other lhotse dataset."""

import numpy as np
import pytest
import soundfile
import torch
from lhotse import Fbank, FbankConfig
from lhotse.dataset import OnTheFlyFeatures, PerturbVolume, SpeechSynthesisDataset
from lhotse.dataset.collation import collate_audio

from trainguard import Layout

from ..helpers import NAN, batch_of, compute_loss, quarantine, same, seen, train, with_fault
from ..speech import RATE, loader_of, make_cuts


@pytest.fixture
def cuts(tmp_path):
    """The longest holds a NaN."""
    cuts = make_cuts(tmp_path, 5)
    samples = cuts[4].load_audio()[0]
    samples[900] = NAN
    soundfile.write(tmp_path / "cut4.wav", samples, RATE, "FLOAT")
    for cut in cuts:
        cut.tokens = list(cut.id)
    return cuts


class Hubert:
    def __init__(self, pretrains):
        self.pretrains = pretrains

    def __getitem__(self, cuts):
        cuts = cuts.sort_by_duration()
        audio, lengths = collate_audio(cuts)
        labels = {"supervisions": {"text": [cut.supervisions[0].text for cut in cuts]}}
        if self.pretrains:
            labels = {"kmeans": torch.arange(len(cuts))[:, None].repeat(1, 30)}
        mask = torch.arange(audio.shape[1]) >= lengths[:, None]
        return {"cuts": cuts, "audio": audio, "padding_mask": mask, **labels}


@pytest.mark.parametrize("pretrains", [False, True])
def test_hubert(guard, cuts, pretrains):
    (batch,) = guard.loader(loader_of(cuts, 5, Hubert(pretrains)))
    assert seen(guard) == [("non-finite-input", "dropped", "cut4")]
    assert list(batch["cuts"].ids) == ["cut3", "cut2", "cut1", "cut0"]
    # A batch with labels for its frames is collated again, and any other is sliced.
    assert batch["audio"].shape == batch["padding_mask"].shape == (4, 4400 if pretrains else 4800)
    labels = batch["kmeans"][:, 0].tolist() if pretrains else batch["supervisions"]["text"]
    assert labels == ([0, 1, 2, 3] if pretrains else [f"cut{n}/0" for n in (3, 2, 1, 0)])


def synthesis(**options):
    features = OnTheFlyFeatures(Fbank(FbankConfig(sampling_rate=RATE, num_mel_bins=6)))
    return SpeechSynthesisDataset(
        feature_input_strategy=features, return_text=False, return_tokens=True, **options
    )


@pytest.mark.parametrize("return_cuts", [False, True])
def test_speech_synthesis_is_as_if_the_bad_cut_had_never_been_there(guard, cuts, return_cuts):
    (batch,) = guard.loader(loader_of(cuts, 5, synthesis(return_cuts=return_cuts)))
    (expected,) = loader_of(cuts[:4], 5, synthesis(return_cuts=return_cuts))
    assert seen(guard) == [("non-finite-input", "dropped", "cut4")]
    assert [cut.id for cut in batch.pop("cut", ())] == [cut.id for cut in expected.pop("cut", ())]
    # lhotse computes the last frames from the padded audio, so they depend on the batch.
    features, wanted = batch.pop("features"), expected.pop("features")
    assert features.shape == wanted.shape and torch.allclose(features[:, :35], wanted[:, :35])
    assert same(batch, expected)


def test_speech_synthesis_checks_the_audio_beside_its_features(guard, cuts):
    zeroed = synthesis(feature_transforms=[torch.nan_to_num], cut_transforms=[PerturbVolume(1.0)])
    (batch,) = guard.loader(loader_of(cuts, 5, zeroed))
    assert batch["audio"].isfinite().all() and seen(guard) == [
        ("non-finite-input", "dropped", "cut4")
    ]


class Custom:
    def __getitem__(self, cuts):
        audio, lengths = collate_audio(cuts.sort_by_duration())
        return {"x": audio, "n": lengths}


@pytest.mark.parametrize("layout", [None, Layout(inputs="x", lengths="n")])
def test_any_lhotse_dataset_gets_ids(make_guard, cuts, tmp_path, layout):
    guard = make_guard(layout=layout)
    twins = [cut.truncate(duration=0.4, preserve_id=True) for cut in cuts]
    for each in (cuts, twins):
        list(guard.loader(loader_of(each, 5, Custom())))
    assert seen(guard) == [("non-finite-input", "dropped", "cut4")] * 2
    assert quarantine(guard) == {"cut4"} and guard.summary().seen == 10


def test_espnet(guard):
    keys = "speech", "speech_lengths", "text", "text_lengths"
    bad = with_fault(batch_of(), "nan-input", 0)
    ((ids, fixed),) = guard.loader([(list("abcd"), dict(zip(keys, bad)))])
    assert ids == list("bcd") and seen(guard) == [("non-finite-input", "dropped", "a")]
    assert same(list(fixed.values()), [bad[0][1:, :20], bad[1][1:], bad[2][1:, :3], bad[3][1:]])


@pytest.mark.parametrize(("dtype", "names"), [(np.int32, {"item 8"}), (np.int64, set())])
def test_nemo_with_sample_ids(guard, dtype, names):
    indexes = torch.from_numpy(np.array([7, 8, 9, 3], dtype))
    (fixed,) = guard.loader([(*with_fault(batch_of(), "nan-input"), indexes)])
    assert fixed[4].tolist() == [7, 9, 3] and quarantine(guard) == names
    assert seen(guard) == [("non-finite-input", "dropped", *(names or ["batch 1 row 1"]))]


def test_a_nan_in_espnets_speaker_embedding_drops_its_row(guard):
    keys = "speech", "speech_lengths", "text", "text_lengths"
    tensors = {**dict(zip(keys, batch_of())), "spembs": torch.randn(4, 5)}
    tensors["spembs"][2] = NAN
    ((ids, rest),) = guard.loader([(list("abcd"), tensors)])
    assert ids == list("abd") and rest["spembs"].isfinite().all() and quarantine(guard) == {"c"}


def test_an_espnet_waveform_is_checked_beside_larger_labels_and_without_text(guard):
    tensors = {"speech": torch.randn(3, 50), "speech_lengths": torch.tensor([50, 40, 30])}
    tensors["spk_labels"] = torch.rand(3, 50, 2)
    tensors["speech"][0, 7] = NAN
    ((ids, rest),) = guard.loader([(list("abc"), tensors)], training=False)
    assert ids == list("bc") and seen(guard) == [("non-finite-input", "dropped", "a")]
    assert same(rest["spk_labels"], tensors["spk_labels"][1:, :40])


def test_an_unalignable_row_goes_by_espnets_text_for_ctc(guard):
    keys = "speech", "speech_lengths", "text_ctc", "text_ctc_lengths"
    inputs, lengths, targets, _ = batch_of(lengths=[24] * 4)
    tensors = dict(zip(keys, (inputs, lengths, targets.repeat(1, 6), torch.tensor([3, 30, 3, 3]))))
    tensors.update(text=torch.ones(4, 9).long(), text_lengths=torch.tensor([9, 1, 9, 9]))
    data = [(list("abcd"), tensors)]
    train(data, guard, loss=lambda model, batch: compute_loss(model, [batch[1][k] for k in keys]))
    assert seen(guard) == [("unalignable", "dropped", "b")]


def test_an_unalignable_row_of_a_wenet_stream_goes_by_its_key(guard):
    keys = "feats", "feats_lengths", "target", "target_lengths"
    batch = {"keys": list("abcd"), **dict(zip(keys, with_fault(batch_of(), "unalignable")))}
    train(iter([batch]), guard, loss=lambda model, b: compute_loss(model, [b[k] for k in keys]))
    assert seen(guard) == [("unalignable", "dropped", "b")] and quarantine(guard) == {"b"}
