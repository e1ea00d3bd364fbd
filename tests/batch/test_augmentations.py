"""Noise and impulse responses that a lhotse dataset draws, and that fail to load."""

import random

import pytest
from lhotse import CutSet, Fbank, FbankConfig, NumpyFilesWriter
from lhotse.dataset import (
    AudioSamples,
    CutConcatenate,
    CutMix,
    K2SpeechRecognitionDataset,
    ReverbWithImpulseResponse,
)

from trainguard import quarantined

from ..helpers import quarantine
from ..speech import RATE, dataset_of
from .test_quarantine import corpus, loader, noises


def transform_of(kind, noise):
    if kind == "noise":
        return CutMix(noise, p=0.7, seed=0)
    rooms = [cut.recording for cut in noise]
    return ReverbWithImpulseResponse(rooms, p=0.7, randgen=random.Random(0))


def tolerant(*transforms):
    strategy = AudioSamples(fault_tolerant=True)
    return K2SpeechRecognitionDataset(input_strategy=strategy, cut_transforms=list(transforms))


def spoken(batches):
    return sum(len(batch["supervisions"]["text"]) for batch in batches)


@pytest.mark.parametrize("gone", [1, 3])
@pytest.mark.parametrize("kind", ["noise", "room"])
def test_a_tolerant_dataset_loses_no_speech_to_them(guard, tmp_path, kind, gone):
    cuts, noise = corpus(tmp_path, 16), noises(tmp_path)
    for index in range(gone):
        (tmp_path / f"noise{index}.wav").unlink()
    dataset = tolerant(transform := transform_of(kind, noise))
    assert spoken(guard.loader(loader(cuts, dataset=dataset))) == 16
    assert {each.code for each in guard.incidents} == {"load-error"} and not guard.summary().lost
    assert not any(name.startswith("cut") for name in quarantine(guard))
    assert dataset.cut_transforms == [transform]


@pytest.mark.parametrize("kind", ["noise", "room"])
def test_what_it_drops_for_them_is_on_record_if_nothing_may_change(make_guard, tmp_path, kind):
    cuts, noise, guard = corpus(tmp_path, 16), noises(tmp_path), make_guard("log")
    (tmp_path / "noise0.wav").unlink()
    plain, guarded = (loader(cuts, 8, tolerant(transform_of(kind, noise))) for _ in range(2))
    assert spoken(guard.loader(guarded)) == spoken(plain) < 16
    assert "noise0.wav is missing" in guard.incidents[0].message


def test_a_tolerant_dataset_loses_no_cut_that_was_packed_with_a_bad_one(make_guard, tmp_path):
    cuts, guard = corpus(tmp_path), make_guard(overrides={"supervision-mismatch": "ignore"})
    (tmp_path / "cut3.wav").unlink()
    dataset = tolerant(CutConcatenate(gap=0.1, duration_factor=4))
    assert spoken(guard.loader(loader(cuts, 8, dataset))) == 7
    assert guard.summary().lost == 1 and quarantine(guard) == {"cut3-0"}


def test_a_response_that_is_back_leaves_the_quarantine(make_guard, tmp_path):
    cuts, noise = corpus(tmp_path, 16), noises(tmp_path)

    def run():
        with make_guard(run_dir=tmp_path / "run") as guard:
            data = loader(cuts, dataset=dataset_of(cut_transforms=[transform_of("room", noise)]))
            list(guard.loader(data, exclude=quarantined(tmp_path / "run", missing_ok=True)))
        return len(guard.incidents), quarantined(tmp_path / "run")

    (tmp_path / "noise1.wav").rename(tmp_path / "away")
    assert [run(), run()] == [(1, {"noise1"}), (0, {"noise1"})]
    (tmp_path / "away").rename(tmp_path / "noise1.wav")
    assert run()[1] == set()


def test_noise_that_has_its_audio_and_not_its_features_is_not_drawn_again(guard, tmp_path):
    def with_features(cuts, name):
        fbank = Fbank(FbankConfig(sampling_rate=RATE))
        return cuts.compute_and_store_features(
            fbank, tmp_path / name, storage_type=NumpyFilesWriter
        ).to_eager()

    cuts = with_features(CutSet.from_cuts(corpus(tmp_path)), "speech")
    noise = with_features(noises(tmp_path, 2), "noise")
    (tmp_path / "noise" / noise[0].features.storage_key).unlink()
    dataset = K2SpeechRecognitionDataset(cut_transforms=[CutMix(noise, p=1.0)])
    data = guard.loader(loader(cuts, dataset=dataset))
    assert [spoken(data) for _ in range(3)] == [8] * 3
    assert [each.ids for each in guard.incidents if each.code == "load-error"] == [("musan0-0",)]
