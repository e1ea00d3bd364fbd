"""The real ESPnet: `make test-espnet`."""

import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from espnet2.asr.espnet_model import ESPnetASRModel
from espnet2.gan_tts.espnet_model import ESPnetGANTTSModel
from espnet2.gan_tts.vits import VITS
from espnet2.tasks.asr import ASRTask
from espnet2.train.collate_fn import CommonCollateFn
from espnet2.train.gan_trainer import GANTrainer
from espnet2.tts.feats_extract.linear_spectrogram import LinearSpectrogram

from trainguard import GuardError, quarantined
from trainguard.integrations.espnet import guard_task
from trainguard.monitors.subsampling import shortest_input

from ..helpers import NAN, quarantine, same, seen
from .clips import COUNT, LETTERS, RATE, finished, write_clip

SMALL = {"attention_heads": 2, "linear_units": 16, "num_blocks": 1}
CONFIG = {
    "frontend_conf": {"fs": RATE, "n_fft": 256, "hop_length": 80, "n_mels": 16},
    "token_type": "char", "encoder": "conformer", "decoder": "transformer", "decoder_conf": SMALL,
    "encoder_conf": {**SMALL, "output_size": 16, "cnn_module_kernel": 3},
    "optim": "adam", "batch_type": "sorted", "batch_size": 4, "max_epoch": 1, "num_workers": 0,
    "num_att_plot": 0, "use_tensorboard": False, "use_matplotlib": False,
}  # fmt: skip
CTC_TYPES = pytest.mark.parametrize("ctc_type", ["builtin", "builtin2"])


def arguments(folder, faults=(), valid_faults=(), **options):
    command = []
    for split, bad in (("train", dict(faults)), ("valid", dict(valid_faults))):
        tables = {"scp": "", "text": "", "shape": ""}
        for number in range(COUNT):
            path = folder / f"{split}{number}.wav"
            size, text = write_clip(path, number, bad.get(number))
            for kind, value in zip(tables, (path, text, size)):
                tables[kind] += f"{path.stem} {value}\n"
        for kind, lines in tables.items():
            (folder / f"{split}.{kind}").write_text(lines)
        for source in ("scp,speech,sound", "text,text,text"):
            command += [f"--{split}_data_path_and_name_and_type", f"{folder}/{split}.{source}"]
        command += [f"--{split}_shape_file", f"{folder}/{split}.shape"]
    (folder / "tokens").write_text("\n".join(["<blank>", "<unk>", *LETTERS[1:], "<sos/eos>\n"]))
    (folder / "config.yaml").write_text(json.dumps({**CONFIG, **options}))
    files = {"config": "config.yaml", "output_dir": "exp", "token_list": "tokens"}
    return command + [f"--{name}={folder / file}" for name, file in files.items()]


def result_of(folder):
    saved = torch.load(folder / "exp" / "checkpoint.pth", weights_only=False)
    last = saved["reporter"]["stats"][saved["reporter"]["epoch"]]
    return saved["model"], [last[part]["loss"] for part in ("train", "valid")]


def train(folder, guard=None, *faults, exclude=(), **options):
    task = type("Task", (ASRTask,), {})
    if guard:
        guard_task(task, guard, exclude=exclude)
    task.main(cmd=arguments(folder, *faults, **options))
    return result_of(folder)


def is_finite(result):
    weights, losses = result
    return all(each.isfinite().all() for each in weights.values()) and math.isfinite(sum(losses))


@pytest.mark.parametrize(
    "options",
    [
        {"ctc_conf": {"ctc_type": "builtin"}, "accum_grad": 2, "specaug": "specaug",
         "specaug_conf": {"apply_time_warp": False, "time_mask_width_range": [0, 4]}},
        {"ctc_conf": {"ctc_type": "builtin2"}, "num_workers": 1},
        {"model_conf": {"ctc_weight": 1.0}},
    ],
)  # fmt: skip
def test_a_clean_run_is_bit_identical(guard, tmp_path, options):
    guard.configure(mode="strict", run_dir=tmp_path / "run")
    plain = train(tmp_path / "plain", max_epoch=2, **options)
    assert same(train(tmp_path / "guarded", guard, max_epoch=2, **options), plain)
    assert guard.incidents == [] and guard.summary().seen == 4 * COUNT


@CTC_TYPES
@pytest.mark.parametrize("workers", [0, 1])
def test_faults_go_by_their_ids_and_stay_out_while_at_fault(
    make_guard, tmp_path, ctc_type, workers
):
    faults = {1: "missing", 4: "corrupt", 6: "nan", 9: "long", 10: "tiny"}, {2: "missing", 5: "nan"}
    options = {"ctc_conf": {"ctc_type": ctc_type}, "model_conf": {"ctc_weight": 1.0}}
    first, second = (make_guard(run_dir=tmp_path / "run") for _ in range(2))
    assert is_finite(train(tmp_path / "a", first, *faults, num_workers=workers, **options))
    codes = {name: code for code, _, *names in seen(first) for name in names}
    assert codes == {
        **dict.fromkeys(["train1", "train4", "valid2"], "load-error"),
        **dict.fromkeys(["train6", "valid5"], "non-finite-input"),
        **{"train9": "unalignable", "train10": "too-short"},
    }
    assert quarantined(tmp_path / "run") == set(codes) and first.summary().lost == 7
    first.close()
    train(tmp_path / "b", second, *faults, exclude=quarantined(tmp_path / "run"), **options)
    assert second.incidents == [] and second.summary().excluded == 7


@CTC_TYPES
def test_a_row_that_still_trains_the_decoder_is_named_and_not_lost(guard, tmp_path, ctc_type):
    assert is_finite(train(tmp_path, guard, {9: "long"}, ctc_conf={"ctc_type": ctc_type}))
    assert [(each.code, *each.ids) for each in guard.incidents] == [("unalignable", "train9")]
    assert guard.summary().lost == 0
    assert quarantine(guard) == ({"train9"} if ctc_type == "builtin2" else set())


def test_a_batch_too_short_to_subsample_is_named_and_the_run_goes_on(guard, tmp_path):
    tiny = dict.fromkeys(range(4), "tiny")
    with pytest.raises(Exception, match="too short for subsampling"):
        train(tmp_path / "plain", None, tiny)
    options = {"num_att_plot": 1, "use_matplotlib": True}
    _, losses = train(tmp_path / "guarded", guard, tiny, tiny, **options)
    assert {code for code, *_ in seen(guard)} == {"too-short"}
    assert quarantine(guard) == {f"{split}{n}" for split in ("train", "valid") for n in tiny}
    assert math.isfinite(sum(losses)) and guard.summary().updates == 2


def test_a_lost_batch_is_not_in_espnets_mean(guard, tmp_path):
    """With no dropout and no learning, the mean over the other batches is known."""
    still = {"dropout_rate": 0.0, "positional_dropout_rate": 0.0}
    options = {
        "encoder_conf": {**CONFIG["encoder_conf"], **still},
        "model_conf": {"ctc_weight": 1.0},
        "optim_conf": {"lr": 0.0},
    }
    _, (lost, _) = train(tmp_path / "a", guard, dict.fromkeys(range(4), "nan"), **options)
    command = arguments(tmp_path / "b", **options)
    shapes = tmp_path / "b" / "train.shape"
    shapes.write_text("".join(shapes.read_text().splitlines(keepends=True)[4:]))
    ASRTask.main(cmd=command)
    assert lost == pytest.approx(result_of(tmp_path / "b")[1][0])
    # ESPnet's mean leaves a NaN out by itself, so only the count shows that the guard acted.
    assert guard.metrics()["trainguard/lost"] == 4


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("input_layer", ["conv2d", "conv2d6"])
def test_the_shortest_input_is_the_shortest_that_runs(tmp_path, center, input_layer):
    options = {
        "frontend_conf": {**CONFIG["frontend_conf"], "center": center},
        "encoder_conf": {**CONFIG["encoder_conf"], "input_layer": input_layer},
    }
    model = ASRTask.build_model(ASRTask.get_parser().parse_args(arguments(tmp_path, **options)))
    least = shortest_input(model.eval())
    assert model.encode(torch.randn(1, least), torch.tensor([least]))[1] >= 1
    with pytest.raises(Exception, match="too short for subsampling"):
        model.encode(torch.randn(1, least - 1), torch.tensor([least - 1]))


@pytest.mark.parametrize("bad", [1, 2])
def test_a_step_that_espnet_skips_is_on_record(guard, tmp_path, monkeypatch, bad):
    plain, calls = ESPnetASRModel.encode, itertools.count()

    def encode(self, *inputs):
        hidden, lengths = plain(self, *inputs)
        if next(calls) == bad:
            hidden.register_hook(lambda gradient: gradient * NAN)
        return hidden, lengths

    monkeypatch.setattr(ESPnetASRModel, "encode", encode)
    assert is_finite(train(tmp_path, guard))
    (incident,) = guard.incidents
    assert (incident.code, incident.details["position"]["step"]) == ("skipped-step", bad + 1)
    assert (guard.summary().skipped_steps, guard.summary().updates) == (1, 2)


def test_a_new_loader_in_each_epoch_is_no_duplicate_batch(guard, tmp_path):
    train(tmp_path, guard, max_epoch=12, valid_batch_size=COUNT)
    assert guard.incidents == []


def test_split_data_survives_a_missing_file(guard, tmp_path):
    command = arguments(tmp_path, {7: "missing"}, multiple_iterator=True)
    for kind in ("scp", "text", "shape"):
        path = tmp_path / f"train.{kind}"
        lines = path.read_text().splitlines(keepends=True)
        path.unlink()
        path.mkdir()
        (path / "num_splits").write_text("2")
        for split in range(2):
            (path / f"split.{split}").write_text("".join(lines[split::2]))
    task = type("Task", (ASRTask,), {})
    guard_task(task, guard)
    task.main(cmd=command)
    assert seen(guard) == [("load-error", "dropped", "train7")]


class VitsTask(ASRTask):
    """ESPnet's own task for VITS needs a pitch extractor that is not installed."""

    trainer, num_optimizers = GANTrainer, 2

    @classmethod
    def build_collate_fn(cls, args, train):
        return CommonCollateFn(int_pad_value=0)

    @classmethod
    def build_model(cls, args):
        frames = {"n_fft": 128, "hop_length": 64}
        generator = {
            "hidden_channels": 8, "segment_size": 8, "text_encoder_blocks": 1, "flow_flows": 1,
            "decoder_channels": 16, "decoder_upsample_scales": [8, 8],
            "decoder_upsample_kernel_sizes": [16, 16], "posterior_encoder_layers": 1,
        }  # fmt: skip
        # Its vocabulary ends before the x of "six".
        vits = VITS(
            LETTERS.index("x") + 1,
            65,
            RATE,
            generator_params=generator,
            discriminator_type="hifigan_period_discriminator",
            discriminator_params={"channels": 4, "max_downsample_channels": 8},
            mel_loss_params={**frames, "fs": RATE, "n_mels": 10},
        )
        return ESPnetGANTTSModel(LinearSpectrogram(**frames), *[None] * 5, vits)

    @classmethod
    def build_optimizers(cls, args, model):
        parts = model.tts.generator, model.tts.discriminator
        return [torch.optim.Adam(each.parameters(), 1e-4) for each in parts]


@pytest.mark.parametrize("generator_first", [False, True])
def test_a_gan_loses_a_bad_row_once_and_caches_nothing_of_it(guard, tmp_path, generator_first):
    task = type("Task", (VitsTask,), {})
    guard_task(task, guard)
    best = [["train", "generator_loss", "min"]]
    task.main(cmd=arguments(tmp_path, generator_first=generator_first, best_model_criterion=best))
    assert {code for code, *_ in seen(guard)} == {"bad-token"}
    assert quarantine(guard) == {f"{split}{n}" for split in ("train", "valid") for n in (2, 7)}
    assert (guard.summary().steps, guard.summary().seen, guard.summary().lost) == (3, 24, 4)


def test_strict_mode(guard, tmp_path):
    guard.configure(mode="strict")
    with pytest.raises(GuardError, match=r"epoch 1, step \d: train6"):
        train(tmp_path, guard, {6: "nan"})


def train_on_two_ranks(tmp_path, *faults, **options):
    command = ["-m", "trainguard", "run", "-m", "espnet2.bin.asr_train"]
    command += arguments(tmp_path, *faults, **options)
    command += ["--dist_backend=gloo", "--dist_world_size=2", "--multiprocessing_distributed=false"]
    command += [f"--dist_init_method=file://{tmp_path}/store"]
    with ThreadPoolExecutor() as pool:
        ranks = (pool.submit(finished, *command, f"--dist_rank={n}", cwd=tmp_path) for n in (0, 1))
        return "".join(each.result() for each in list(ranks))


def test_a_rank_that_loses_its_only_row_adds_nothing_to_the_validation_loss(guard, tmp_path):
    faults, still = ({}, {0: "missing", 3: "nan"}), {"encoder": "transformer", "optim": "sgd"}
    still.update(encoder_conf={**SMALL, "output_size": 16}, optim_conf={"lr": 0.0})
    train_on_two_ranks(tmp_path / "two", *faults, batch_size=2, **still)
    _, (_, alone) = train(tmp_path / "one", guard, *faults, batch_size=1, **still)
    assert result_of(tmp_path / "two")[1][1] == pytest.approx(alone, rel=1e-5)


def test_asr_train_on_two_ranks(tmp_path):
    faults = {**dict.fromkeys(range(4), "tiny"), 6: "nan", 9: "missing"}, {0: "missing", 3: "nan"}
    told = train_on_two_ranks(tmp_path, *faults, use_tensorboard=True)
    assert told.count("guarding ESPnetASRModel") == 2 and is_finite(result_of(tmp_path))
    names = {f"{split}{n}" for split, own in zip(("train", "valid"), faults) for n in own}
    assert quarantined(tmp_path / "exp") == names
    (events,) = tmp_path.glob("exp/tensorboard/train/events*")
    assert b"trainguard/lost" in events.read_bytes()
