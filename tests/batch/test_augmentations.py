"""Noise and impulse responses that a lhotse dataset draws, and that fail to load."""

import random

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Fbank, FbankConfig, NumpyFilesWriter, Recording
from lhotse.dataset import (
    AudioSamples,
    CutConcatenate,
    CutMix,
    K2SpeechRecognitionDataset,
    ReverbWithImpulseResponse,
    collation,
)
from lhotse.dataset.collation import collate_audio

from trainguard import Limits, quarantined

from ..helpers import NAN, quarantine, same
from ..speech import RATE, dataset_of
from .test_quarantine import corpus, loader, noises

LENIENT = Limits(max_lost_share=1.0)


def transform_of(kind, noise):
    if kind == "noise":
        return CutMix(noise, p=0.7, seed=0)
    rooms = [cut.recording for cut in noise]
    return ReverbWithImpulseResponse(rooms, p=0.7, randgen=random.Random(0))


def tolerant(*transforms):
    strategy = AudioSamples(fault_tolerant=True)
    return K2SpeechRecognitionDataset(input_strategy=strategy, cut_transforms=list(transforms))


class Own:
    """It returns no cuts, and no `cut_transforms` shows what it applies."""

    def __init__(self, transform, is_tolerant=True):
        self.augment, self.is_tolerant = transform, is_tolerant

    def __getitem__(self, cuts):
        return {"audio": collate_audio(self.augment(cuts), fault_tolerant=self.is_tolerant)[0]}


def spoken(batches):
    return sum(len(b["audio"] if "audio" in b else b["supervisions"]["text"]) for b in batches)


@pytest.mark.parametrize("gone", [1, 3])
@pytest.mark.parametrize("kind", ["noise", "room"])
@pytest.mark.parametrize("make", [tolerant, Own])
def test_a_tolerant_dataset_loses_no_speech_to_them(guard, tmp_path, make, kind, gone):
    cuts, noise = corpus(tmp_path, 16), noises(tmp_path)
    for index in range(gone):
        (tmp_path / f"noise{index}.wav").unlink()
    dataset, before = make(transform_of(kind, noise)), dict(vars(collation))
    assert spoken(guard.loader(loader(cuts, dataset=dataset))) == 16
    assert {each.code for each in guard.incidents} == {"load-error"} and not guard.summary().lost
    assert not any(name.startswith("cut") for name in quarantine(guard))
    assert vars(collation) == before


@pytest.mark.parametrize("kind", ["noise", "room"])
def test_what_it_drops_for_them_is_on_record_if_nothing_may_change(make_guard, tmp_path, kind):
    cuts, noise, guard = corpus(tmp_path, 16), noises(tmp_path), make_guard("log")
    (tmp_path / "noise0.wav").unlink()
    plain, guarded = (loader(cuts, 8, tolerant(transform_of(kind, noise))) for _ in range(2))
    guarded = guard.loader(guarded)
    expected = [list(plain) for _ in range(3)]
    assert all(same(list(guarded), each) for each in expected)
    assert sum(map(spoken, expected)) < 48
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


def test_a_missing_response_of_reverberant_noise_is_not_drawn_again(guard, tmp_path):
    *noise, room = noises(tmp_path)
    noise = CutSet.from_cuts(cut.reverb_rir(room.recording) for cut in noise)
    (tmp_path / "noise2.wav").unlink()
    dataset = dataset_of(cut_transforms=[CutMix(noise, p=1.0)])
    assert spoken(guard.loader(loader(corpus(tmp_path, 16), dataset=dataset))) == 16
    assert [each.ids for each in guard.incidents if each.code == "load-error"] == [("noise2",)]


@pytest.mark.parametrize("gone", [1, 3])
def test_missing_responses_of_two_channels_blame_no_speech(make_guard, tmp_path, gone):
    class Mixed(Own):
        def __getitem__(self, cuts):
            rows = [torch.from_numpy(cut.load_audio())[0, :800] for cut in self.augment(cuts)]
            return {"audio": torch.stack(rows)}

    paths = [tmp_path / f"room{index}.wav" for index in range(3)]
    for path in paths:
        soundfile.write(path, np.random.default_rng(0).normal(0, 0.1, (80, 2)), RATE)
    rooms, guard = list(map(Recording.from_file, paths)), make_guard(limits=LENIENT)
    for path in paths[:gone]:
        path.unlink()
    reverb = ReverbWithImpulseResponse(rooms, 0.6, randgen=random.Random(0), rir_channels=[0, 1])
    rows = spoken(guard.loader(loader(corpus(tmp_path, 32), dataset=Mixed(reverb))))
    assert guard.incidents and quarantine(guard) <= {path.stem for path in paths[:gone]}
    assert rows == 32 - guard.summary().lost and (rows == 32 or gone == 3)


@pytest.mark.parametrize(("mode", "start"), [("log", 0), ("repair", 20)])
def test_speech_is_not_held_for_a_loss_that_its_noise_has_spoilt(make_guard, tmp_path, mode, start):
    noise, sound = noises(tmp_path, 1), np.full(2 * RATE, 0.1)
    sound[start:] = NAN
    soundfile.write(tmp_path / "noise0.wav", sound, RATE, "FLOAT")
    mix, guard = CutMix(noise, p=0.25, seed=1), make_guard(mode, limits=LENIENT)
    data = (
        Own(mix, False) if start else K2SpeechRecognitionDataset(False, [mix], None, AudioSamples())
    )
    model = guard.model(torch.nn.Conv1d(1, 2, 3))
    loss = guard.loss(lambda model, b: model(b["audio" if start else "inputs"][:, None]).sum())
    for batch in guard.loader(loader(corpus(tmp_path, 16), 8, data)):
        loss(model, batch).backward()
    assert guard.incidents and quarantine(guard) <= {"musan0-0"}
