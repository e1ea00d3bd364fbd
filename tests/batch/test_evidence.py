"""What ends the quarantine of an utterance, and what lhotse's own ways must not hide."""

import json
import pickle
import random
from argparse import Namespace
from pathlib import Path

import pytest
import soundfile
import torch
from lhotse import CutSet, Fbank, FbankConfig, LilcomChunkyWriter, NumpyFilesWriter
from lhotse.dataset import (
    AudioSamples,
    AudioTaggingDataset,
    CutMix,
    K2SurtDataset,
    PrecomputedFeatures,
    ReverbWithImpulseResponse,
    SimpleCutSampler,
    ZipSampler,
)
from lhotse.utils import fastcopy
from torch.utils.data import DataLoader

from trainguard import Limits, quarantined
from trainguard.guard import internals_of

from ..helpers import batch_of, compute_loss, net, quarantine, seen, train, with_fault
from ..loops import ctc, named, parts, plain_loss
from ..speech import dataset_of, loader_of, make_cut, make_cuts, texts_of
from .test_quarantine import corpus, loader, noises, stored

VOCABULARY = dict(zip("abcdefgh", range(1, 9)))


def by_vocabulary(model, batch, vocabulary):
    inputs, texts, frames = parts(batch)
    return ctc(model(inputs), texts, frames, tokenize=lambda t: [vocabulary[c] for c in t])


def rows_trained(guard, bad, data, model, *more):
    model, loss, rows = guard.model(model), guard.loss(by_vocabulary), 0
    for batch in guard.loader(data, exclude=bad):
        loss(model, batch, *more).backward()
        rows += len(batch["inputs"])
    return rows - guard.summary().lost


def test_a_mended_vocabulary_ends_it(make_guard, tmp_path):
    data = [named("a"), named("b", texts=["abc", "hab", "fed"])]
    assert rows_trained(make_guard(run_dir=tmp_path), (), data, net(), VOCABULARY) == 5
    bad = quarantined(tmp_path)
    assert rows_trained(make_guard("strict"), bad, data, net(), dict(VOCABULARY)) == 5
    mended = {**VOCABULARY, "h": 7, "g": 8}
    data[0] = named("a", texts=["abc"] * 3)
    assert rows_trained(make_guard("strict"), bad, data, net(), mended) == 6


def test_a_row_that_the_loss_rejects_in_evaluation_is_listed_and_not_left_out(make_guard, tmp_path):
    for _ in range(2):
        guard, data = make_guard(run_dir=tmp_path), [named("a", long=1)]
        with torch.no_grad():
            (batch,) = guard.loader(data, exclude=quarantined(tmp_path))
            guard.loss(plain_loss)(guard.model(net()).eval(), batch)
        guard.close()
        assert len(batch["inputs"]) == 3 and quarantined(tmp_path) == {"a1"}


class Strided(torch.nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.conv = torch.nn.Conv1d(6, 8, 1, stride)

    def forward(self, x):
        return self.conv(x.transpose(1, 2)).transpose(1, 2).log_softmax(-1)


def strided_loss(model, batch):
    inputs, texts, frames = parts(batch)
    return ctc(
        model(inputs), texts, 2 * torch.div(frames, model.conv.stride[0], rounding_mode="floor")
    )


def test_less_subsampling_ends_it(make_guard, tmp_path):
    def rows(stride):
        guard, bad = make_guard(run_dir=tmp_path), quarantined(tmp_path)
        model = guard.model(Strided(stride))
        for batch in guard.loader([named("a", texts=["ab", "abcdefg", "ab"])], exclude=bad):
            guard.loss(strided_loss)(model, batch).backward()
        return guard.summary().excluded, guard.summary().lost

    assert [rows(4), rows(4), rows(2)] == [(0, 1), (1, 0), (0, 0)]
    assert quarantined(tmp_path) == set()


def test_an_id_leaves_it_each_time_that_a_sweep_comes_to_less_subsampling(make_guard, tmp_path):
    guard = make_guard(run_dir=tmp_path)
    loss, data = guard.loss(strided_loss), [named("a", texts=["ab", "abcdefg", "ab"])]
    for stride, listed in [(4, {"a1"}), (2, set())] * 2:
        model = guard.model(Strided(stride))
        for batch in guard.loader(data, exclude=quarantined(tmp_path)):
            loss(model, batch).backward()
        assert quarantined(tmp_path) == listed


def test_a_changed_setting_ends_it_and_the_progress_of_a_run_does_not(make_guard, tmp_path):
    def loss(params, model, batch):
        inputs, texts, frames = parts(batch)
        return ctc(model(inputs), texts, 2 * (frames / params.subsampling).long())

    def rows(**params):
        guard, bad = make_guard(run_dir=tmp_path), quarantined(tmp_path)
        model, guarded = guard.model(Strided(1)), guard.loss(loss)
        data = [named("a", texts=["ab"] * 3), named("b", texts=["ab", "abcdefg", "ab"])]
        for batch in guard.loader(data, exclude=bad):
            guarded(Namespace(**params), model, batch).backward()
        return guard.summary().excluded, guard.summary().lost

    assert rows(subsampling=4, start_epoch=1) == (0, 1)
    assert rows(subsampling=4, start_epoch=2) == (1, 0)
    assert rows(subsampling=2, start_epoch=2) == (0, 0)


def test_a_larger_buffer_ends_it(make_guard, tmp_path):
    def rows(size):
        guard, model = make_guard(run_dir=tmp_path), Strided(4)
        model.register_buffer("positions", torch.zeros(size))
        data = [named("a", texts=["ab", "abcdefg", "ab"])]
        guard.model(model)
        for batch in guard.loader(data, exclude=quarantined(tmp_path)):
            guard.loss(strided_loss)(model, batch).backward()
        return guard.summary().excluded

    assert [rows(50), rows(50), rows(500)] == [0, 1, 0]


def test_a_file_that_is_back_leaves_it_in_a_loop_that_wraps_each_epoch(make_guard, tmp_path):
    guard, cuts, held = make_guard(run_dir=tmp_path / "run"), corpus(tmp_path), []
    (tmp_path / "cut1.wav").rename(tmp_path / "away")
    for epoch in range(3):
        if epoch == 2:
            (tmp_path / "away").rename(tmp_path / "cut1.wav")
        list(guard.loader(loader(cuts), exclude=quarantined(tmp_path / "run", missing_ok=True)))
        held.append(quarantined(tmp_path / "run"))
    assert held == [{"cut1-0"}, {"cut1-0"}, set()]


def test_a_raised_limit_ends_it(make_guard, tmp_path):
    list(make_guard(run_dir=tmp_path, limits=Limits(max_frames=22)).loader([named("a")]))
    (batch,) = make_guard().loader([named("a")], exclude=quarantined(tmp_path))
    assert quarantined(tmp_path) == {"a0"} and len(batch["inputs"]) == 3


def test_other_values_end_it_after_an_exception(make_guard, tmp_path):
    def run(batch):
        guard = make_guard(run_dir=tmp_path, overrides={"exception": "repair"})
        data = [{"input_values": b[0].flatten(1), "labels": b[2], "id": list(n)} for b, n in batch]
        model, loss = guard.model(torch.nn.Linear(144, 1)), guard.loss(raising)
        for each in guard.loader(data, exclude=quarantined(tmp_path)):
            loss(model, each).backward()
        return guard.summary().excluded, guard.summary().lost

    def raising(model, batch):
        if (batch["input_values"] > 1000).any():
            raise KeyError("too loud")
        return model(batch["input_values"]).sum()

    good, bad = (batch_of(1), "efgh"), (with_fault(batch_of(), "exception"), "abcd")
    assert [run([good, bad]), run([good, bad])] == [(0, 1), (1, 0)]
    assert run([good, (batch_of(), "abcd")]) == (0, 0)


@pytest.mark.parametrize(
    "join", [lambda a, b: a | b, lambda a, b: b | a, lambda a, b: [*a, *b], lambda a, b: a.union(b)]
)
def test_an_id_that_the_user_lists_too_is_an_order(make_guard, tmp_path, join):
    list(make_guard(run_dir=tmp_path).loader([named("a", nan=slice(2))]))
    bad = pickle.loads(pickle.dumps(quarantined(tmp_path)))
    (batch,) = make_guard().loader([named("a")], exclude=join(bad, {"a1"}))
    assert [cut.id for cut in batch["supervisions"]["cut"]] == ["a0", "a2"]


def test_an_old_journal_proves_only_what_loading_shows_again(guard, tmp_path):
    lines = [
        {"version": 1, "time": 1.0, "code": code, "action": "dropped", "ids": [name], "step": 1}
        | {"rank": 0, "message": "", "details": {"quarantine": [name]}}
        for code, name in [("unalignable", "a0"), ("non-finite-input", "a1"), ("too-short", "a2")]
    ]
    (tmp_path / "incidents-rank0.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (batch,) = guard.loader([named("a", nan=1)], exclude=quarantined(tmp_path))
    assert [cut.id for cut in batch["supervisions"]["cut"]] == ["a0", "a2"] and not guard.incidents


@pytest.mark.parametrize("order", [1, -1])
def test_a_namesake_in_another_folder_trains_and_the_bad_one_stays_out(make_guard, tmp_path, order):
    cuts = [corpus(tmp_path / folder, 2) for folder in "ab"]
    data = [cut for own in cuts for cut in own]
    (tmp_path / "b" / "cut1.wav").unlink()
    list(make_guard(run_dir=tmp_path / "run").loader(loader(data, 2)))
    for _ in range(3):
        guard = make_guard("strict", run_dir=tmp_path / "run")
        batches = guard.loader(loader(data[::order], 2), exclude=quarantined(tmp_path / "run"))
        assert (len(texts_of(batches)), guard.summary().excluded) == (3, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda cuts: cuts.modify_ids(lambda name: f"x{hash(name)}"),
        lambda cuts: cuts.resample(16000, affix_id=True).resample(8000),
        lambda cuts: cuts.repeat(2).perturb_volume(0.5).repeat(2),
        lambda cuts: cuts.pad(duration=1.0).truncate(0.9, "start"),
    ],
)
def test_a_cut_is_traced_to_its_manifest_by_its_file(guard, tmp_path, change):
    cuts = corpus(tmp_path, 4)
    (tmp_path / "cut2.wav").unlink()
    list(guard.loader(loader(change(stored(cuts, tmp_path)))))
    assert quarantine(guard) & {cut.id for cut in cuts} == {"cut2-0"}


def test_a_segment_does_not_blame_the_long_cut_that_it_was_trimmed_from(guard, tmp_path):
    talk = make_cut(tmp_path, "talk", 1.0, extra=[(0.2, 0.05)])
    talk.supervisions[1] = fastcopy(talk.supervisions[1], id="talk_2")
    cuts = stored([talk], tmp_path).trim_to_supervisions(keep_overlapping=False)
    list(guard.loader(loader(cuts.perturb_volume(0.5))))
    assert quarantine(guard) and "talk" not in quarantine(guard)


@pytest.mark.parametrize("kind", ["speech", "waveforms"])
@pytest.mark.parametrize("mode", ["repair", "log"])
def test_what_fault_tolerant_drops_is_a_load_error(make_guard, tmp_path, mode, kind):
    class Waveforms(torch.utils.data.Dataset):
        def __getitem__(self, cuts):
            return AudioSamples(fault_tolerant=True)(cuts)[:2]

    tolerant = dataset_of(input_strategy=AudioSamples(fault_tolerant=True))
    data = loader_of(make_cuts(tmp_path), dataset=tolerant if kind == "speech" else Waveforms())
    (tmp_path / "cut0.wav").unlink()
    guard = make_guard(mode, run_dir=tmp_path / "run")
    assert len(list(guard.loader(data))) == 2
    assert seen(guard) == [("load-error", "dropped" if mode == "repair" else "logged", "cut0")]
    assert (guard.summary().seen, quarantined(tmp_path / "run")) == (8, {"cut0"})


def test_targets_that_were_made_before_the_audio_was_left_out_lose_their_row(guard, tmp_path):
    class Diarization(torch.utils.data.Dataset):
        def __getitem__(self, cuts):
            targets = torch.tensor([[[float(cut.id[-1])]] for cut in cuts])
            audio, lengths, _ = AudioSamples(fault_tolerant=True)(cuts)
            return {"audio": audio, "lengths": lengths, "targets": targets}

    cuts = make_cuts(tmp_path)
    (tmp_path / "cut1.wav").unlink()
    batches = list(guard.loader(loader_of(cuts, dataset=Diarization())))
    assert all(len(each["audio"]) == len(each["targets"]) for each in batches)
    assert 1 not in torch.cat([each["targets"] for each in batches])
    assert seen(guard) == [("load-error", "dropped", "cut1")]


def test_a_stored_inf_that_only_some_draws_turn_into_nan_is_quarantined(guard, tmp_path):
    class Warping(torch.utils.data.Dataset):
        def __getitem__(self, cuts):
            audio = AudioSamples()(cuts)[0]
            return {"audio": audio + 0 * audio if len(cuts) > 1 else audio, "cut": cuts}

    cuts = make_cuts(tmp_path)
    audio, rate = soundfile.read(tmp_path / "cut1.wav")
    audio[9] = -float("inf")
    soundfile.write(tmp_path / "cut1.wav", audio, rate, "FLOAT")
    list(guard.loader(loader_of(cuts, dataset=Warping())))
    assert quarantine(guard) == {"cut1"} and "random" not in guard.incidents[0].message


def test_a_zipped_batch_loses_only_its_bad_cut(make_guard, tmp_path):
    class Pairs(torch.utils.data.Dataset):
        def __getitem__(self, pair):
            return tuple(dataset_of()[cuts] for cuts in pair)

    def texts(guard):
        samplers = [
            SimpleCutSampler(CutSet.from_cuts(own), max_cuts=2) for own in (cuts[:4], cuts[4:])
        ]
        data = DataLoader(
            Pairs(), sampler=ZipSampler(*samplers, merge_batches=False), batch_size=None
        )
        pairs = guard.loader(data, exclude=quarantined(tmp_path / "run", missing_ok=True))
        return len(texts_of(batch for pair in pairs for batch in pair))

    cuts, first, second = make_cuts(tmp_path), *(make_guard(run_dir=tmp_path / "run") for _ in "ab")
    (tmp_path / "cut5.wav").unlink()
    assert texts(first) == 7 and seen(first) == [("load-error", "dropped", "cut5")]
    assert texts(second) == 7 and (seen(second), second.summary().excluded) == ([], 1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("where", ["CutMix", "cuts.mix"])
def test_bad_noise_costs_no_speech_and_is_drawn_again_once_it_is_mended(
    make_guard, tmp_path, where, workers
):
    def run(guard):
        dataset = dataset_of(
            cut_transforms=[CutMix(noise, p=1.0)] * (where == "CutMix"), return_cuts=True
        )
        mixed = cuts if where == "CutMix" else cuts.mix(noise)
        data = guard.loader(
            loader(mixed, dataset=dataset, num_workers=workers),
            exclude=quarantined(tmp_path, missing_ok=True),
        )
        rows = [cut for _ in range(3) for batch in data for cut in batch["supervisions"]["cut"]]
        assert len(rows) == 24 and guard.summary().lost == 0
        drawn = {
            getattr(t.cut, "recording_id", "") for cut in rows for t in getattr(cut, "tracks", ())
        }
        return "noise1" in drawn, len(guard.incidents)

    cuts, noise = CutSet.from_cuts(corpus(tmp_path)), noises(tmp_path, nan=1)
    assert run(make_guard(run_dir=tmp_path)) == (False, 1)
    assert run(make_guard("strict", run_dir=tmp_path)) == (False, 0)
    noises(tmp_path)
    assert run(make_guard("strict", run_dir=tmp_path)) == (True, 0)


@pytest.mark.parametrize("is_tolerant", [False, True])
def test_bad_noise_costs_no_speech_in_a_dataset_of_the_users_own(guard, tmp_path, is_tolerant):
    class Own(torch.utils.data.Dataset):
        def __getitem__(self, cuts):
            audio, lengths, *_ = AudioSamples(fault_tolerant=is_tolerant)(cuts)
            return {"audio": audio, "lengths": lengths}

    cuts, (good, with_nan, missing) = (
        make_cuts(tmp_path),
        (fastcopy(make_cut(tmp_path, name), supervisions=[]) for name in ("hum", "nan", "gone")),
    )
    audio, rate = soundfile.read(tmp_path / "nan.wav")
    soundfile.write(tmp_path / "nan.wav", audio * float("nan"), rate, "FLOAT")
    (tmp_path / "gone.wav").unlink()
    mixed = CutSet.from_cuts(cuts).mix(CutSet.from_cuts([good, with_nan, missing]), seed=0)
    data = DataLoader(Own(), sampler=SimpleCutSampler(mixed, max_cuts=2), batch_size=None)
    assert sum(len(batch["audio"]) for batch in guard.loader(data)) == 8
    assert quarantine(guard) == {"nan", "gone"} and guard.summary().lost == 0


@pytest.mark.parametrize("returns_cuts", [False, True])
def test_bad_noise_that_a_dataset_mixes_in_itself_costs_no_speech(guard, tmp_path, returns_cuts):
    class Own(torch.utils.data.Dataset):
        def __init__(self):
            self.mix = CutMix(CutSet.from_cuts(noise), p=1.0, pad_to_longest=False)

        def __getitem__(self, cuts):
            cuts = self.mix(cuts).to_eager()
            return {"audio": AudioSamples()(cuts)[0], **({"cut": cuts} if returns_cuts else {})}

    noise = [fastcopy(make_cut(tmp_path, name), supervisions=[]) for name in ("hum", "hiss", "nan")]
    audio, rate = soundfile.read(tmp_path / "nan.wav")
    soundfile.write(tmp_path / "nan.wav", audio * float("nan"), rate, "FLOAT")
    sampler = SimpleCutSampler(CutSet.from_cuts(make_cuts(tmp_path)), max_cuts=2)
    batches = list(guard.loader(DataLoader(Own(), sampler=sampler, batch_size=None)))
    assert [len(each["audio"][each["audio"].isfinite().all(1)]) for each in batches] == [2] * 4
    assert {each[:2] for each in seen(guard)} == {("non-finite-input", "repaired")}
    assert quarantine(guard) == ({"nan"} if returns_cuts else set())


def test_a_clip_with_several_events_is_one_utterance(guard, tmp_path):
    cuts = make_cuts(tmp_path)
    for cut in cuts:
        event = fastcopy(cut.supervisions[0], custom={"audio_event": "1"})
        cut.supervisions = [fastcopy(event, id=f"{cut.id}-{n}") for n in range(3)]
    dataset = AudioTaggingDataset(return_cuts=True, input_strategy=AudioSamples())
    sampler = SimpleCutSampler(CutSet.from_cuts(cuts), max_cuts=4)
    list(guard.loader(DataLoader(dataset, sampler=sampler, batch_size=None)))
    assert guard.summary().seen == 8


def test_a_missing_archive_is_named_once_for_all_its_cuts(guard, tmp_path):
    extractor = Fbank(FbankConfig(sampling_rate=8000, num_mel_bins=6))
    halves = [CutSet.from_cuts(make_cuts(tmp_path, 4)[at::2]) for at in (0, 1)]
    cuts = [
        cut
        for name, half in zip("ab", halves)
        for cut in half.compute_and_store_features(
            extractor,
            tmp_path / name,
            progress_bar=False,
            storage_type=NumpyFilesWriter if name == "a" else archive_writer(),
        )
    ]
    archive = cuts[-1].features.storage_path
    Path(archive).unlink()
    list(guard.loader(loader(cuts, dataset=dataset_of(input_strategy=PrecomputedFeatures()))))
    (incident,) = guard.incidents
    assert f": cut1, cut3 failed to load, since {archive} is missing. Loaded" in incident.message


def archive_writer():
    pytest.importorskip("lilcom")
    return LilcomChunkyWriter


def test_an_item_that_soundfile_cannot_find_is_called_missing(guard, tmp_path):
    class Clips:
        def __len__(self):
            return 2

        def __getitem__(self, n):
            return soundfile.read(tmp_path / f"cut{n}.wav")[0]

    make_cuts(tmp_path, 1)
    list(guard.loader(DataLoader(Clips(), 2)))
    assert (
        f"item 1 failed to load, since {tmp_path}/cut1.wav is missing."
        in guard.incidents[0].message
    )


@pytest.mark.parametrize("fault", ["nan", "missing"])
def test_a_mixture_goes_by_all_its_speakers_and_stays_out_while_one_is_bad(
    make_guard, tmp_path, fault
):
    cuts = make_cuts(tmp_path)
    mixtures = CutSet.from_cuts(a.mix(b) for a, b in zip(cuts[::2], cuts[1::2]))
    path = tmp_path / "cut3.wav"
    sound, rate = soundfile.read(path)

    def run():
        guard = make_guard(run_dir=tmp_path / "run")
        dataset = K2SurtDataset(return_cuts=True, input_strategy=dataset_of().input_strategy)
        bad = quarantined(tmp_path / "run", missing_ok=True)
        batches = guard.loader(loader_of(mixtures, dataset=dataset), exclude=bad)
        rows = sum(len(each["inputs"]) for each in batches)
        guard.close()
        return rows, [each.ids for each in guard.incidents if each.action == "dropped"]

    soundfile.write(path, sound * float("nan"), rate, "FLOAT") if fault == "nan" else path.unlink()
    assert [run(), run()] == [(3, [("cut2+cut3",)]), (3, [])]
    soundfile.write(path, sound, rate)
    assert run() == (4, []) and not quarantined(tmp_path / "run")


@pytest.mark.parametrize("cuts_too", [True, False, 0])
@pytest.mark.parametrize("bad", ["room", "cut3"])
def test_reverberant_speech_is_blamed_only_if_it_is_nan_by_itself(guard, tmp_path, bad, cuts_too):
    cuts, room = make_cuts(tmp_path), make_cut(tmp_path, "room", 0.05).recording
    sound, rate = soundfile.read(tmp_path / f"{bad}.wav")
    soundfile.write(tmp_path / f"{bad}.wav", sound * float("nan"), rate, "FLOAT")
    reverb = ReverbWithImpulseResponse([room], p=0.5 + (bad != "room"), randgen=random.Random(0))
    dataset = dataset_of(cut_transforms=[reverb])
    dataset.return_cuts = cuts_too
    list(guard.loader(loader_of(cuts, dataset=dataset)))
    assert guard.summary().lost == (bad != "room") and quarantine(guard) == {bad}


def test_the_counters_of_a_guard_that_the_function_names_are_no_evidence(make_guard):
    def digests(first):
        guard = make_guard()

        def loss(model, batch):
            guard.set_position(step=1)
            return compute_loss(model, batch)

        train([first], guard, loss=loss)
        return internals_of(guard).reporter.setup.digests()

    assert digests(batch_of()) == digests(with_fault(batch_of(), "nan-input"))
