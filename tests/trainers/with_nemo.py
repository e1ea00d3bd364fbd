"""The real NeMo: `make test-nemo`."""

import json
import math
import sys
import sysconfig
import traceback
from pathlib import Path

import pytest
import torch
import torchmetrics
from nemo.collections.asr.data.audio_to_label import (
    AudioToMultiLabelDataset,
    AudioToSpeechLabelDataset,
    TarredAudioToSpeechLabelDataset,
)
from nemo.collections.asr.data.ssl_dataset import TarredAudioNoiseDataset
from nemo.collections.asr.parts.preprocessing.features import WaveformFeaturizer

from trainguard import GuardError, quarantined, suspects
from trainguard.effects.holders import table_of
from trainguard.integrations.lightning import GuardCallback
from trainguard.watch.loader.nemo_items import name_streamed_items

from ..distributed.test_ranks import free_port
from ..helpers import NAN, finite, quarantine, same, seen, state
from .clips import COUNT, RATE, finished, write_clip
from .nemo_models import manifest, model_of, trainer_of

LHOTSE = {"use_lhotse": True}
# A tarred lhotse stream never ends.
OPTIONS = {"limit_train_batches": COUNT // 4}
DATASETS = {
    "default": (False, {}),
    "semi-sorted": (False, {"use_semi_sorted_batching": True, "drop_last": False}),
    "lhotse": (False, LHOTSE),
    "concat": (False, {"is_concat": True, "concat_sampling_technique": "round-robin"}),
    "tarred": (True, {}),
    "buckets": (True, {"bucketing_batch_size": [4, 4], "bucketing_strategy": "fixed_order"}),
    "tarred lhotse": (True, {**LHOTSE, "shard_seed": 0, "concurrent_bucketing": False}),
}


@pytest.fixture(autouse=True)
def tdt_on_the_host(monkeypatch):
    """NeMo's TDT loss in plain torch moves its lattice to CUDA."""
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)


def data_of(folder, dataset="default", faults=(), workers=0, **more):
    tarred, options = DATASETS[dataset]
    config, names = manifest(folder, faults, tarred, **more)
    if dataset in ("concat", "buckets"):
        config.update(in_halves(config, as_buckets=dataset == "buckets"))
    return {**config, **options, "num_workers": workers}, names


def in_halves(config, as_buckets):
    whole = Path(config["manifest_filepath"])
    lines, paths = whole.read_text().splitlines(True), [f"{whole}.{n}.json" for n in range(2)]
    cut = 8 if as_buckets else COUNT // 2
    for path, half in zip(paths, (lines[:cut], lines[cut:])):
        Path(path).write_text("".join(half))
    if not as_buckets:
        return {"manifest_filepath": paths, "concat_shuffle": False, "concat_sampling_seed": 0}
    tars = [[config["tarred_audio_filepaths"]]] * 2
    return {
        "manifest_filepath": [[p] for p in paths],
        "tarred_audio_filepaths": tars,
        "batch_size": 1,
    }


def run(folder, data, guard=None, kind="ctc", stage="fit", valid=None, exclude=(), **options):
    valid = valid or manifest(folder / "valid")[0]
    callbacks = [GuardCallback(guard, exclude=exclude)] if guard else []
    trainer = trainer_of(*callbacks, **{**OPTIONS, **options})
    model = model_of(kind, trainer, data, valid)
    getattr(trainer, stage)(model)
    return model, {name: float(value) for name, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize(
    ("kind", "dataset"),
    [
        *((kind, "default") for kind in ("rnnt", "fused", "tdt", "hybrid")),
        *(("ctc", d) for d in DATASETS),
    ],
)
def test_a_clean_run_is_bit_identical(guard, tmp_path, kind, dataset):
    data, _ = data_of(tmp_path, dataset)
    guard.configure(mode="strict", run_dir=tmp_path / "run")
    options = {"kind": kind, "limit_val_batches": 1, "log_every_n_steps": 2}
    (plain, scores), (guarded, own) = (run(tmp_path, data, g, **options) for g in (None, guard))
    assert same(state(guarded), state(plain)) and own == scores and "val_wer" in own
    assert guard.incidents == [] and guard.summary().updates == 3


@pytest.mark.parametrize(
    ("dataset", "workers", "unreadable"),
    [
        ("default", 0, {1: "missing", 10: "corrupt"}),
        ("default", 1, {1: "missing"}),
        ("semi-sorted", 0, {1: "missing", 10: "corrupt"}),
        ("semi-sorted", 1, {1: "missing"}),
        ("lhotse", 0, {1: "missing", 10: "corrupt"}),
        ("lhotse", 1, {1: "missing"}),
        ("concat", 0, {1: "missing", 10: "corrupt"}),
        ("concat", 1, {1: "missing"}),
        ("tarred", 0, {1: "corrupt"}),
        ("tarred", 1, {1: "corrupt"}),
        ("buckets", 0, {1: "corrupt"}),
        ("buckets", 1, {1: "corrupt"}),
        ("tarred lhotse", 0, {1: "corrupt"}),
        ("tarred lhotse", 1, {1: "corrupt"}),
    ],
)
def test_faults_go_by_their_paths_and_stay_out_while_at_fault(
    make_guard, tmp_path, dataset, workers, unreadable
):
    faults = {**unreadable, 6: "nan", 8: "long"}
    data, names = data_of(tmp_path, dataset, faults, workers, sampling_rate=RATE)
    first, second = (make_guard(run_dir=tmp_path / "run") for _ in range(2))
    model, _ = run(tmp_path, data, first, limit_val_batches=0)
    assert finite(model) and quarantined(tmp_path / "run") == {names[n] for n in faults}
    assert ("unalignable", "dropped", names[8]) in seen(first)
    # The stream that never ends has begun again by then.
    assert first.summary().lost == len(faults) or dataset == "tarred lhotse"
    first.close()
    run(tmp_path, data, second, exclude=quarantined(tmp_path / "run"), limit_val_batches=0)
    assert second.incidents == [] and second.summary().excluded == first.summary().lost


@pytest.mark.parametrize(
    ("fault", "code"), [("nan", "non-finite-input"), ("missing", "load-error")]
)
def test_bad_noise_costs_no_speech(guard, tmp_path, fault, code):
    data, _ = data_of(tmp_path, "lhotse", sampling_rate=RATE)
    noise, names = manifest(tmp_path / "noise", {1: fault}, sampling_rate=RATE, text="")
    path = Path(noise["manifest_filepath"])
    path.write_text("".join(path.read_text().splitlines(True)[:3]))
    data.update(noise_path=str(path), noise_mix_prob=1.0, shard_seed=0)
    model, _ = run(tmp_path, data, guard, limit_val_batches=0)
    assert {(each.code, *each.ids) for each in guard.incidents} == {(code, names[1])}
    assert finite(model) and guard.summary().lost == 0 and quarantine(guard) == {names[1]}


def test_an_item_of_a_classifier_goes_by_its_path(guard, tmp_path):
    config, names = manifest(tmp_path, {6: "nan"}, label="yes")
    data = AudioToSpeechLabelDataset(
        manifest_filepath=config["manifest_filepath"],
        labels=["yes"],
        featurizer=WaveformFeaturizer(RATE),
    )
    list(guard.loader(torch.utils.data.DataLoader(data, 4, collate_fn=data.fixed_seq_collate_fn)))
    assert seen(guard) == [("non-finite-input", "dropped", names[6])]


def test_an_item_of_voice_activity_goes_by_its_path(guard, tmp_path):
    config, names = manifest(tmp_path, {6: "nan"}, label="0 1")
    data = AudioToMultiLabelDataset(
        manifest_filepath=config["manifest_filepath"], sample_rate=RATE, labels=["0", "1"]
    )
    list(guard.loader(torch.utils.data.DataLoader(data, 4, collate_fn=data.collate_fn)))
    assert seen(guard) == [("non-finite-input", "dropped", names[6])]


def test_a_file_that_a_filling_shuffle_buffer_skips_many_times_is_lost_once(guard, tmp_path):
    data, names = data_of(tmp_path, "tarred lhotse", {1: "corrupt"}, sampling_rate=RATE)
    data.update(shuffle=True, shuffle_buffer_size=10 * COUNT)
    run(tmp_path, data, guard, limit_val_batches=0, limit_train_batches=1)
    assert [(i.code, i.ids) for i in guard.incidents] == [("load-error", (names[1],))]
    assert guard.summary().lost == 1


@pytest.mark.parametrize("dataset", ["default", "lhotse"])
def test_a_part_of_a_file_goes_by_its_offset(guard, tmp_path, dataset):
    data, names = data_of(tmp_path, dataset, {5: "long"}, offset=0.05)
    path = Path(data["manifest_filepath"])
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text(
        "".join(json.dumps({**r, "duration": r["duration"] - 0.1}) + "\n" for r in rows)
    )
    run(tmp_path, data, guard, limit_val_batches=0)
    assert seen(guard) == [("unalignable", "dropped", f"{names[5]}@0.05")]


@pytest.mark.parametrize("kind", ["rnnt", "fused", "tdt", "hybrid"])
def test_a_transducer_loses_its_bad_rows_alone(guard, tmp_path, kind):
    data, names = data_of(tmp_path, faults={1: "missing", 5: "nan"})
    trainer = trainer_of(GuardCallback(guard), limit_val_batches=0)
    model = model_of(kind, trainer, data, data)
    width = write_clip(tmp_path / "like.wav", 11)[0]

    def with_nan(module, args, kwargs, output):
        is_bad = kwargs["length"] == width
        return output[0].masked_fill(is_bad[:, None, None], NAN), output[1]

    model.preprocessor.register_forward_hook(with_nan, with_kwargs=True)
    trainer.fit(model)
    codes = {1: "load-error", 5: "non-finite-input", 11: "non-finite-loss"}
    assert seen(guard) == [(code, "dropped", names[n]) for n, code in codes.items()]
    assert finite(model) and (guard.summary().lost, guard.summary().updates) == (3, 3)


def test_a_row_with_no_frames_reaches_no_kernel(guard, tmp_path):
    data, names = data_of(tmp_path)
    trainer = trainer_of(GuardCallback(guard), limit_val_batches=0, limit_train_batches=1)
    model = model_of("fused", trainer, data, data)
    without = torch.tensor([1, 0, 1, 1])
    model.encoder.register_forward_hook(lambda _, __, output: (output[0], output[1] * without))
    trainer.fit(model)
    assert finite(model) and seen(guard) == [("unalignable", "dropped", names[1])]


@pytest.mark.parametrize("kind", ["rnnt", "fused"])
def test_a_transducers_utterances_are_scored(guard, tmp_path, kind):
    data, names = data_of(tmp_path, faults={7: "long"})
    guard.configure(run_dir=tmp_path / "run")
    run(tmp_path, data, guard, kind, max_epochs=4, limit_val_batches=0)
    guard.close()
    assert [each.id for each in suspects(tmp_path / "run")] == [names[7]]


def test_a_row_that_only_the_hybrids_ctc_cannot_align_is_not_lost(guard, tmp_path):
    data, names = data_of(tmp_path, faults={7: "long"})
    model, _ = run(tmp_path, data, guard, "hybrid", limit_val_batches=0)
    assert [(each.code, *each.ids) for each in guard.incidents] == [("unalignable", names[7])]
    assert finite(model) and guard.summary().lost == 0


@pytest.mark.parametrize(("stage", "prefix"), [("validate", "val"), ("test", "test")])
def test_validate_and_test_score_the_rest(guard, tmp_path, stage, prefix):
    data, names = data_of(tmp_path, faults={1: "missing", 6: "nan"})
    _, scores = run(tmp_path, data, guard, stage=stage, valid=data)
    assert quarantine(guard) == {names[1], names[6]} and math.isfinite(scores[f"{prefix}_loss"])


def test_an_epoch_that_loses_a_whole_batch_is_validated(guard, tmp_path):
    data, _ = data_of(tmp_path, "lhotse", dict.fromkeys(range(4, 8), "nan"))
    assert "val_wer" in run(tmp_path, data, guard)[1] and guard.summary().updates == 2


@pytest.mark.parametrize(
    ("dataset", "workers", "fault", "switch"),
    [
        ("lhotse", 0, "missing", '"_skipme": true'),
        ("tarred lhotse", 1, None, "skip_missing_manifest_entries=true"),
    ],
)
def test_a_stream_that_ends_names_its_file_and_the_switch(
    make_guard, tmp_path, dataset, workers, fault, switch
):
    data, names = data_of(tmp_path, dataset, {5: fault}, workers)
    path, guard = Path(data["manifest_filepath"]), make_guard()
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines if fault else lines[:5] + lines[6:]))
    with pytest.raises(Exception) as raised:
        run(tmp_path, data, guard)
    assert switch in "".join(traceback.format_exception(raised.value))
    (incident,) = guard.incidents
    assert f"It was reading {names[5]}." in incident.message and switch in incident.details["fix"]
    if "_skipme" in switch:
        path.write_text("".join(lines).replace(f'{names[5]}"', f'{names[5]}", {switch}'))
    else:
        data[switch.partition("=")[0]] = True
    assert finite(run(tmp_path, data, make_guard(), limit_val_batches=0)[0])


@pytest.mark.parametrize("dataset", ["concat", "tarred"])
def test_a_streamed_file_raises_if_nothing_may_change_and_trains_once_mended(
    make_guard, tmp_path, dataset
):
    data, names = data_of(tmp_path, dataset, {5: "corrupt"})
    with pytest.raises(Exception) as plain:
        run(tmp_path, data)
    with make_guard("log", run_dir=tmp_path / "run") as guard, pytest.raises(plain.type):
        run(tmp_path, data, guard)
    assert quarantined(tmp_path / "run") == {names[5]}
    with make_guard(run_dir=tmp_path / "run") as guard:
        run(tmp_path, data_of(tmp_path, dataset)[0], guard, exclude=quarantined(tmp_path / "run"))
    assert guard.summary().excluded == 0 and not quarantined(tmp_path / "run")


@pytest.mark.parametrize("dataset", ["concat", "tarred", "buckets"])
def test_missing_noise_costs_a_stream_no_speech(guard, tmp_path, dataset):
    data, _ = data_of(tmp_path, dataset)
    noise, _ = manifest(tmp_path / "noise", dict.fromkeys(range(3), "missing"))
    data["augmentor"] = {"noise": {"prob": 1.0, "manifest_path": noise["manifest_filepath"]}}
    run(tmp_path, data, guard, limit_val_batches=0, max_epochs=2)
    assert set(seen(guard)) == {("load-error", "repaired")}
    assert guard.summary().lost == 0 and quarantine(guard) == set()


def test_a_streamed_file_that_is_alone_in_its_batch_is_quarantined(guard, tmp_path):
    data, names = data_of(tmp_path, "tarred", {0: "corrupt", 5: "corrupt"})
    run(tmp_path, {**data, "batch_size": 1}, guard, limit_val_batches=0, limit_train_batches=8)
    assert guard.summary().lost == 2 and quarantine(guard) == {names[0], names[5]}


def test_a_classifiers_tarred_file_goes_by_its_name(guard, tmp_path):
    config, names = manifest(tmp_path, {1: "corrupt", 6: "nan"}, tarred=True, label="yes")
    data = TarredAudioToSpeechLabelDataset(
        audio_tar_filepaths=config["tarred_audio_filepaths"],
        manifest_filepath=config["manifest_filepath"],
        labels=["yes"],
        featurizer=WaveformFeaturizer(RATE),
    )
    loader = torch.utils.data.DataLoader(data, 4, collate_fn=data.fixed_seq_collate_fn)
    name_streamed_items(loader)
    list(guard.loader(loader))
    assert quarantine(guard) == {names[1], names[6]} and guard.summary().lost == 2


@pytest.mark.parametrize("faults", [{}, {1: "corrupt", 6: "nan"}])
def test_a_self_supervised_stream_keeps_its_own_items(guard, tmp_path, faults):
    config, names = manifest(tmp_path, faults, tarred=True)
    data = TarredAudioNoiseDataset(
        audio_tar_filepaths=config["tarred_audio_filepaths"],
        manifest_filepath=config["manifest_filepath"],
        sample_rate=RATE,
        labels=None,
    )
    loader = torch.utils.data.DataLoader(data, 4, collate_fn=data.collate_fn)
    name_streamed_items(loader)
    assert sum(len(batch.audio) for batch in guard.loader(loader)) == COUNT - len(faults)
    assert seen(guard) == [
        (code, "dropped", names[n]) for n, code in zip(faults, ("load-error", "non-finite-input"))
    ]


def test_a_library_from_another_environment_is_not_taken_for_the_users_code():
    """These tests find torchmetrics in the main environment, as one with system packages would."""
    assert not torchmetrics.__file__.startswith(sysconfig.get_path("purelib"))
    assert table_of(torchmetrics) is None and table_of(sys.modules[__name__]) is not None


def test_a_step_that_nemo_empties_by_itself_is_on_record(guard, tmp_path):
    data, _ = data_of(tmp_path)
    trainer = trainer_of(GuardCallback(guard), limit_val_batches=0)
    model = model_of("ctc", trainer, data, data, skip_nan_grad=True)
    for weight in model.parameters():
        weight.register_hook(lambda gradient: gradient * NAN if trainer.global_step == 1 else None)
    trainer.fit(model)
    summary = guard.summary()
    assert seen(guard) == [("skipped-step", "skipped")]
    assert finite(model) and (summary.lost, summary.skipped_steps, summary.updates) == (4, 1, 2)


def test_strict_mode(guard, tmp_path):
    data, names = data_of(tmp_path, faults={2: "nan"})
    guard.configure(mode="strict")
    with pytest.raises(GuardError, match=names[2]):
        run(tmp_path, data, guard)


def test_an_unedited_script_on_two_ranks_tells_nemos_log_files(tmp_path):
    data, names = data_of(tmp_path, faults={0: "nan", 2: "missing", 7: "corrupt"})
    command = "-m", "trainguard", "run", "-m", "tests.trainers.nemo_models"
    told = finished(*command, data["manifest_filepath"], cwd=tmp_path, MASTER_PORT=str(free_port()))
    folder = tmp_path / "exp" / "ctc" / "0"
    assert quarantined(folder) == {names[n] for n in (0, 2, 7)}
    log = (folder / "nemo_error_log.txt").read_text()
    assert all(
        each in log for each in (*(names[n] for n in (0, 2, 7)), "rank 1, epoch", "2 ranks:")
    )
    assert told.count("guarding EncDecCTCModel") == 2
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert same(first, second) and all(each.isfinite().all() for each in first)


def test_the_two_parts_of_a_fused_joint_are_no_pairs(guard, tmp_path):
    data, _ = data_of(tmp_path, faults={2: "missing"})
    run(tmp_path, {**data, "batch_size": 7}, guard, "fused")
    assert [each.code for each in guard.incidents] == ["load-error"] and guard.summary().lost == 1


def test_the_error_rate_of_two_ranks_is_that_of_one(tmp_path):
    data, _ = data_of(tmp_path, faults={0: "missing", 5: "missing", 6: "nan"})
    command = "-m", "trainguard", "run", "-m", "tests.trainers.nemo_models"

    def rates(ranks):
        own = {"MASTER_PORT": str(free_port()), "RANKS": str(ranks)}
        finished(*command, data["manifest_filepath"], "validate", cwd=tmp_path, **own)
        return torch.load(tmp_path / "rank0.pt")

    assert rates(2) == pytest.approx(rates(1))


@pytest.mark.parametrize("how", ["before", "after", "nan"])
def test_one_of_two_ranks_runs_a_conformer_again(tmp_path, how):
    data, names = data_of(tmp_path, faults={5: "long"})
    command = "-m", "trainguard", "run", "-m", "tests.trainers.nemo_models"
    port = str(free_port())
    told = finished(*command, data["manifest_filepath"], how, cwd=tmp_path, MASTER_PORT=port)
    assert f"It is caused by {names[5]}. Dropped" in told and "Skipped the batch" not in told
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert same(first, second) and all(each.isfinite().all() for each in first)
