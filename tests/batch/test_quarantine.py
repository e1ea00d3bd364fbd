"""The quarantine holds the manifest's ids of the cuts at fault, and no others."""

import contextlib
import itertools
import random
from itertools import islice

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, MonoCut, Recording
from lhotse.dataset import (
    CutMix,
    DynamicCutSampler,
    K2SpeechRecognitionDataset,
    PerturbSpeed,
    ReverbWithImpulseResponse,
    StatelessSampler,
)
from lhotse.dataset.collation import collate_audio
from lhotse.utils import fastcopy
from torch.utils.data import DataLoader

from trainguard import GuardError, Layout, Limits, quarantined

from ..helpers import NAN, batch_of, quarantine, same, seen, with_fault
from ..speech import RATE, dataset_of, make_cut, make_cuts, texts_of
from ..tools.commands import command


def corpus(folder, count=8):
    """As in LibriSpeech's manifests, no cut is named after its recording or its supervision."""
    folder.mkdir(exist_ok=True)
    return [fastcopy(cut, id=f"{cut.id}-0") for cut in make_cuts(folder, count)]


def noises(folder, count=3, nan=None):
    cuts = []
    for index in range(count):
        audio = np.random.default_rng(index).normal(0, 0.1, 2 * RATE)
        audio[::100] = NAN if index == nan else 0
        soundfile.write(folder / f"noise{index}.wav", audio, RATE, "FLOAT")
        recording = Recording.from_file(folder / f"noise{index}.wav")
        cuts.append(MonoCut(f"musan{index}-0", 0, 2.0, 0, recording=recording))
    return CutSet.from_cuts(cuts)


def loader(cuts, size=4, dataset=None, **options):
    cuts = cuts if isinstance(cuts, CutSet) else CutSet.from_cuts(cuts)
    sampler = DynamicCutSampler(cuts, max_cuts=size)
    return DataLoader(dataset or dataset_of(), sampler=sampler, batch_size=None, **options)


def stored(cuts, folder, lazy=True):
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl")
    return CutSet.from_jsonl_lazy(folder / "cuts.jsonl") if lazy else CutSet.from_cuts(cuts)


BEFORE = {
    "repeat": lambda cuts, noise: cuts.repeat(),
    "mix": lambda cuts, noise: cuts.mix(noise, mix_prob=1.0),
    "mix, keeping ids": lambda cuts, noise: cuts.mix(noise, preserve_id="left"),
    "pad": lambda cuts, noise: cuts.pad(duration=1.0),
    "speed": lambda cuts, noise: cuts.perturb_speed(1.1),
    "three speeds": lambda cuts, noise: cuts + cuts.perturb_speed(0.9) + cuts.perturb_speed(1.1),
    "all": lambda cuts, noise: cuts.repeat(2).perturb_volume(2.0).mix(noise).pad(duration=1.0),
}


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("fault", ["missing", "short"])
@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("before", BEFORE)
def test_it_holds_the_id_in_the_manifest(make_guard, tmp_path, before, after, fault, lazy):
    cuts, noise = corpus(tmp_path, 4), noises(tmp_path)
    if fault == "missing":
        (tmp_path / "cut2.wav").unlink()
    else:
        cuts[2] = fastcopy(make_cut(tmp_path, "cut2", 0.15), id="cut2-0")
    transforms = [PerturbSpeed([0.95], 1.0, random.Random(0)), CutMix(noise, p=1.0)]
    dataset = dataset_of(cut_transforms=transforms if after else [])
    guard = make_guard(run_dir=tmp_path / "run", limits=Limits(min_frames=20))
    changed = BEFORE[before](stored(cuts, tmp_path, lazy), noise)
    list(itertools.islice(guard.loader(loader(changed, dataset=dataset)), 3))
    manifests = {cut.id for cut in (*cuts, *noise)}
    assert quarantined(tmp_path / "run") & manifests == {"cut2-0"}


@pytest.mark.parametrize("suffix", ["_sp1.1", "_repeat1"])
@pytest.mark.parametrize("lazy", [True, False])
def test_a_suffix_that_is_the_manifests_own_blames_no_other_cut(guard, tmp_path, suffix, lazy):
    good = make_cut(tmp_path, "word", 0.095)
    bad = fastcopy(good.perturb_speed(1.2), id=f"word{suffix}")
    list(guard.loader(loader(stored([good, bad], tmp_path, lazy))))
    assert quarantine(guard) == {f"word{suffix}"}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("fault", ["missing", "nan"])
@pytest.mark.parametrize("keep_ids", [False, True])
@pytest.mark.parametrize("where", ["CutMix", "cuts.mix"])
def test_bad_noise_is_named_and_no_speech_is_blamed(
    make_guard, tmp_path, where, keep_ids, fault, workers
):
    cuts, noise = corpus(tmp_path), noises(tmp_path, nan=1 if fault == "nan" else None)
    if fault == "missing":
        (tmp_path / "noise1.wav").unlink()
    if where == "CutMix":
        mixer = CutMix(noise, p=1.0, preserve_id=keep_ids)
        data = loader(cuts, dataset=dataset_of(cut_transforms=[mixer]), num_workers=workers)
    else:
        mixed = CutSet.from_cuts(cuts).mix(noise, preserve_id="left" if keep_ids else None)
        data = loader(mixed, num_workers=workers)
    guard = make_guard(run_dir=tmp_path / "run")
    trained = texts_of(guard.loader(data))
    assert quarantined(tmp_path / "run") == {"musan1-0"}
    assert {name for i in guard.incidents if i.action != "logged" for name in i.ids} == {"musan1-0"}
    assert len(trained) == 8 - guard.summary().lost > 0
    assert len(trained) == 8 or (where, fault) != ("CutMix", "missing")


@pytest.mark.parametrize("where", ["CutMix", "cuts.mix"])
def test_so_is_damaged_noise_in_memory(make_guard, tmp_path, where):
    cuts = CutSet.from_cuts(corpus(tmp_path))
    noise = CutSet.from_cuts(cut.move_to_memory() for cut in noises(tmp_path))
    noise[1].recording.sources[0].source = b"no audio"
    for has_incidents in True, False:
        mixers = [CutMix(noise, p=1.0)] * (where == "CutMix")
        mixed = cuts if mixers else cuts.mix(noise)
        data = loader(mixed, dataset=dataset_of(cut_transforms=mixers))
        guard = make_guard(run_dir=tmp_path / "run")
        bad = quarantined(tmp_path / "run", missing_ok=True)
        assert len(texts_of(guard.loader(data, exclude=bad))) == 8
        assert bool(guard.incidents) == has_incidents
        guard.close()
        assert quarantined(tmp_path / "run") == {"noise1"}


def test_a_cut_that_a_sampler_renames_is_one_cut_at_fault(make_guard, tmp_path):
    cuts = stored(corpus(tmp_path, 4), tmp_path)
    (tmp_path / "cut2.wav").unlink()
    data = loader(cuts)
    data.sampler.map(PerturbSpeed([0.9], 1.0))
    list(make_guard(run_dir=tmp_path / "run").loader(data))
    assert quarantined(tmp_path / "run") == {"cut2-0", "cut2-0_sp0.9"}
    assert "1 cut at fault" in command("report", tmp_path / "run").stdout


class AsNemo:
    """The empty transcript of a noise makes its tokens floats."""

    def __getitem__(self, cuts):
        texts = [" ".join(each.text for each in cut.supervisions) for cut in cuts]
        tokens = torch.tensor([[1.0, 2.0]] * len(texts))
        return *collate_audio(cuts), tokens, torch.tensor([len(text[:2]) for text in texts])


@pytest.mark.parametrize("fault", ["missing", "nan"])
def test_speech_that_was_merged_into_a_row_is_no_noise(guard, tmp_path, fault):
    cuts = corpus(tmp_path, 4)
    soundfile.write(tmp_path / "cut1.wav", np.full(cuts[1].num_samples, NAN), RATE, "FLOAT")
    if fault == "missing":
        (tmp_path / "cut1.wav").unlink()
    rows = [first.append(second).merge_supervisions() for first, second in (cuts[:2], cuts[2:])]
    (batch,) = guard.loader(loader(rows, dataset=AsNemo()))
    assert len(batch[0]) == guard.summary().lost == 1
    assert "cut0-0" not in quarantine(guard) and "the noise" not in guard.incidents[0].message


def test_an_impulse_response_that_a_sampler_draws_blames_no_speech(guard, tmp_path):
    room = noises(tmp_path, 1, nan=0)[0].recording
    data = loader(corpus(tmp_path), dataset=AsNemo())
    data.sampler.map(ReverbWithImpulseResponse([room], p=0.5, randgen=random.Random(0)))
    list(guard.loader(data))
    assert guard.summary().lost == 0 and quarantine(guard) == {"noise0"}


@pytest.mark.parametrize(("count", "gone"), [(3, 1), (3, 3), (12, 12)])
@pytest.mark.parametrize("where", ["manifest", "sampler", "dataset"])
def test_a_missing_impulse_response_costs_no_speech(guard, tmp_path, where, count, gone):
    rooms = [cut.recording for cut in noises(tmp_path, count)]
    for index in range(gone):
        (tmp_path / f"noise{index}.wav").unlink()
    reverb = ReverbWithImpulseResponse(rooms, p=0.7, randgen=random.Random(0))
    cuts = CutSet.from_cuts(corpus(tmp_path, 16))
    data = loader(
        stored(reverb(cuts), tmp_path) if where == "manifest" else cuts,
        dataset=dataset_of(cut_transforms=[reverb] * (where == "dataset")),
    )
    if where == "sampler":
        data.sampler.map(reverb)
    assert sum(len(batch["inputs"]) for batch in guard.loader(data)) == 16
    assert {each.code for each in guard.incidents} == {"load-error"} and not guard.summary().lost
    assert quarantine(guard) <= {f"noise{index}" for index in range(gone)}
    assert (reverb.p, reverb.rir_recordings) == (0.7, rooms)


def test_an_empty_transcript_is_not_named_with_its_noise(guard, tmp_path):
    cuts, noise = corpus(tmp_path, 4), noises(tmp_path, 1)[0]
    cuts[1].supervisions[0].text = ""
    noise.supervisions = [fastcopy(cuts[1].supervisions[0], id="noise", recording_id="noise0")]
    mixed = CutSet.from_cuts(cuts).mix(CutSet.from_cuts([noise]), mix_prob=1.0)

    class Joined(AsNemo):
        def __getitem__(self, cuts):
            sizes = [len("".join(each.text for each in cut.supervisions)[:2]) for cut in cuts]
            return *super().__getitem__(cuts)[:3], torch.tensor(sizes)

    list(guard.loader(loader(mixed, dataset=Joined())))
    assert seen(guard) == [("empty-text", "logged", cuts[1].supervisions[0].id)]


def test_a_cut_stays_out_whatever_number_a_stateless_sampler_gives_it(make_guard, tmp_path):
    stored(corpus(tmp_path, 4), tmp_path)
    (tmp_path / "cut1.wav").unlink()

    def run(seed):
        sampler = StatelessSampler(tmp_path / "cuts.jsonl", tmp_path / "index", seed, max_cuts=8)
        data = DataLoader(dataset_of(), sampler=sampler, batch_size=None)
        with make_guard(run_dir=tmp_path / "run") as guard:
            bad = quarantined(tmp_path / "run", missing_ok=True)
            list(islice(guard.loader(data, exclude=bad), 3))
        return bool(guard.summary().lost), bool(guard.summary().excluded)

    assert [run(0), run(1)] == [(True, False), (False, True)]
    assert "cut1-0" in quarantined(tmp_path / "run")


def test_audio_without_transcripts_is_mentioned_once(guard, tmp_path):
    cuts = corpus(tmp_path, 16)
    for cut in cuts[:13]:
        cut.supervisions[0].text = ""
    list(guard.loader(loader(cuts)))
    first, last = guard.incidents
    assert "without transcripts" in first.message and last.ids == ("cut12-0",)


def test_floats_that_are_whole_are_tokens(guard):
    batch = torch.randn(2, 4000), torch.tensor([4000, 3000]), torch.ones(2, 3), torch.tensor([3, 0])
    list(guard.loader([batch]))
    assert [each.code for each in guard.incidents] == ["empty-text"]


def test_speech_that_is_nan_is_still_blamed_when_noise_is_mixed_in(guard, tmp_path):
    cuts = corpus(tmp_path, 4)
    soundfile.write(tmp_path / "cut1.wav", np.full(cuts[1].num_samples, NAN), RATE, "FLOAT")
    dataset = dataset_of(cut_transforms=[CutMix(noises(tmp_path), p=1.0)])
    list(guard.loader(loader(cuts, dataset=dataset)))
    assert quarantine(guard) == {"cut1-0"}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("lasts", [2, 100])
def test_an_outage_quarantines_nothing(make_guard, tmp_path, lasts, size, workers):
    class Flaky(K2SpeechRecognitionDataset):
        def __getitem__(self, cuts):
            first = min(int(cut.id[3:-2]) for cut in cuts) // size
            self.latest = max(getattr(self, "latest", 0), first)
            if 1 <= self.latest <= lasts:
                raise OSError("the mount is gone")
            return super().__getitem__(cuts)

    dataset = Flaky(input_strategy=dataset_of().input_strategy)
    guard = make_guard(run_dir=tmp_path / "run", limits=Limits(max_lost_batches=3))
    with contextlib.suppress(GuardError):
        list(guard.loader(loader(corpus(tmp_path, 5 * size), size, dataset, num_workers=workers)))
    assert guard.summary().lost >= 2 * size
    assert quarantine(guard) == quarantined(tmp_path / "run") == set()
    assert "check the storage" in guard.incidents[0].message


@pytest.mark.parametrize("missing", [[0], [2], [0, 1], [3]])
def test_a_batch_whose_files_are_all_missing_is_no_outage(make_guard, tmp_path, missing):
    cuts, guard = corpus(tmp_path, 4), make_guard(run_dir=tmp_path / "run")
    for index in missing:
        (tmp_path / f"cut{index}.wav").unlink()
    list(guard.loader(loader(cuts, size=len(missing))))
    assert quarantined(tmp_path / "run") == {f"cut{index}-0" for index in missing}
    assert guard.summary().lost == len(missing)


def test_an_outage_that_a_cache_hides_is_taken_back(make_guard, tmp_path):
    cuts = corpus(tmp_path, 6)
    for index in range(1, 6):
        (tmp_path / f"cut{index}.wav").unlink()
    guard = make_guard(run_dir=tmp_path / "run", limits=Limits(max_lost_batches=4))
    with pytest.raises(GuardError, match="4 batches in a row"):
        list(guard.loader(loader(cuts, size=1)))
    assert quarantined(tmp_path / "run") == set()


@pytest.mark.parametrize("later", ["epoch", "run", "rank"])
@pytest.mark.parametrize("before", ["mix", "speed", "repeat"])
def test_a_cut_that_loads_later_leaves_it(make_guard, tmp_path, monkeypatch, before, later):
    cuts, run = stored(corpus(tmp_path, 4), tmp_path), tmp_path / "run"
    data = loader(BEFORE[before](cuts, noises(tmp_path)))
    first = make_guard(run_dir=run)
    second = first if later == "epoch" else make_guard(run_dir=run)

    def visit(guard, rank=0):
        monkeypatch.setenv("RANK", str(rank))
        next(iter(guard.loader(data)))
        return "cut1-0" in quarantined(run)

    (tmp_path / "cut1.wav").rename(tmp_path / "away")
    assert visit(first, rank=int(later == "rank"))
    (tmp_path / "away").rename(tmp_path / "cut1.wav")
    assert not visit(second) and not visit(second)
    assert sum("loads now" in incident.message for incident in second.incidents) == 1
    assert "The worst recordings" not in command("report", run).output
    (tmp_path / "cut1.wav").unlink()
    assert visit(second) and "The worst recordings" in command("report", run).output


def test_loading_does_not_clear_another_fault(make_guard, tmp_path):
    cuts, guard = (
        [*corpus(tmp_path, 2), make_cut(tmp_path, "tiny", 0.05)],
        make_guard(run_dir=tmp_path),
    )
    (tmp_path / "tiny.wav").rename(tmp_path / "away")
    list(guard.loader(loader(cuts)))
    (tmp_path / "away").rename(tmp_path / "tiny.wav")
    list(guard.loader(loader(cuts)))
    assert quarantined(tmp_path) == {"tiny"}


def test_a_layouts_ids_may_be_cuts(make_guard, tmp_path):
    cuts, (inputs, lengths, *_) = corpus(tmp_path, 4), with_fault(batch_of(), "nan-input")
    for ids in (cuts, CutSet.from_cuts(cuts), [cut.pad(duration=1.0) for cut in cuts]):
        guard = make_guard(layout=Layout(inputs=0, lengths=1, ids=2))
        list(guard.loader([(inputs, lengths, ids)]))
        assert seen(guard) == [("non-finite-input", "dropped", "cut1-0")]


class Custom(K2SpeechRecognitionDataset):
    def __init__(self, change, **options):
        super().__init__(input_strategy=dataset_of().input_strategy, **options)
        self.change = change

    def __getitem__(self, cuts):
        batch = super().__getitem__(cuts)
        own = batch["supervisions"]
        own.update({key: self.change(key, value) for key, value in own.items()})
        return batch


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda key, value: [t.split("/") for t in value] if key == "text" else value, {}),
        (lambda key, value: [{"text": t} for t in value] if key == "text" else value, {}),
        (lambda key, value: value if key == "text" else value.tolist(), {}),
        (lambda key, value: value if key == "text" else value.float(), {}),
        (
            lambda key, value: [c.id for c in value] if key == "cut" else value,
            {"return_cuts": True},
        ),
        (lambda key, value: len(value) if key == "cut" else value, {"return_cuts": True}),
    ],
)
def test_a_custom_datasets_fields_are_no_fault(make_guard, tmp_path, change, options):
    guard, data = make_guard("strict"), loader(corpus(tmp_path), dataset=Custom(change, **options))
    assert same(list(guard.loader(data)), list(data)) and guard.incidents == []
