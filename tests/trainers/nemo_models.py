"""Tiny NeMo models and their manifests. As a script it trains one, without the guard."""

import json
import os
import sys
import tarfile
from types import MethodType

import lightning.pytorch as pl
import torch
from nemo.collections.asr import models
from nemo.collections.asr.losses.rnnt_pytorch import TDTLossPytorch
from nemo.utils.exp_manager import exp_manager
from omegaconf import OmegaConf

from .clips import COUNT, LETTERS, RATE, write_clip

DURATIONS = [0, 1, 2]


def manifest(folder, faults=(), tarred=False, **more):
    """Each speaker's folder has files of the same names. Returns the config and the names."""
    rows, faults = [], dict(faults)
    for number in range(COUNT):
        path = folder / f"speaker{number // 4}" / f"{number % 4}.wav"
        size, text = write_clip(path, number, faults.get(number))
        rows.append({"audio_filepath": str(path), "duration": size / RATE, "text": text, **more})
    config = {"manifest_filepath": str(folder / "manifest_0.json")}
    if tarred:
        config.update(
            is_tarred=True, tarred_audio_filepaths=str(folder / "audio_0.tar"), shuffle_n=0
        )
        with tarfile.open(folder / "audio_0.tar", "w") as archive:
            for number, row in enumerate(rows):
                archive.add(row["audio_filepath"], f"utt{number}.wav")
                row.update(audio_filepath=f"utt{number}.wav", shard_id=0)
    (folder / "manifest_0.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return config, [row["audio_filepath"] for row in rows]


def part(name, **options):
    return {"_target_": f"nemo.collections.asr.modules.{name}", **options}


def model_of(kind, trainer, train, valid, **more):
    shared = {"sample_rate": RATE, "labels": LETTERS}
    loading = {**shared, "batch_size": 4, "shuffle": False, "num_workers": 0}
    ctc = part("ConvASRDecoder", feat_in=16, num_classes=len(LETTERS), vocabulary=LETTERS)
    features = {"sample_rate": RATE, "features": 16, "n_fft": 256}
    config = {
        **shared,
        "train_ds": {**loading, **train},
        "validation_ds": {**loading, **valid},
        "test_ds": {**loading, **valid},
        "preprocessor": part("AudioToMelSpectrogramPreprocessor", **features),
        "encoder": part("ConformerEncoder", feat_in=16, n_layers=1, d_model=16, conv_kernel_size=3),
        "decoder": ctc,
        "optim": {"name": "adamw", "lr": 1e-3},
        **more,
    }
    if kind != "ctc":
        fused = {"fuse_loss_wer": True, "fused_batch_size": 3} if kind != "rnnt" else {}
        extra = {"num_extra_outputs": len(DURATIONS)} if kind == "tdt" else {}
        joint = {"joint_hidden": 16, "activation": "relu"}
        config.update(
            model_defaults={"enc_hidden": 16, "pred_hidden": 16},
            decoder=part("RNNTDecoder", prednet={"pred_hidden": 16, "pred_rnn_layers": 1}),
            joint=part("RNNTJoint", jointnet=joint, **fused, **extra),
            decoding={"strategy": "greedy", "greedy": {"max_symbols": 1}},
            compute_eval_loss=True,
        )
    if kind == "tdt":
        config["decoding"].update(model_type="tdt", durations=DURATIONS)
        config["loss"] = {"loss_name": "tdt", "tdt_kwargs": {"durations": DURATIONS}}
    if kind == "hybrid":
        config["aux_ctc"] = {"ctc_loss_weight": 0.3, "decoder": ctc}
    kinds = {"ctc": models.EncDecCTCModel, "hybrid": models.EncDecHybridRNNTCTCModel}
    model = kinds.get(kind, models.EncDecRNNTModel)(OmegaConf.create(config), trainer)
    if kind == "tdt":
        # NeMo's TDT kernels need CUDA, so its reference in plain torch takes their place.
        model.loss._loss = TDTLossPytorch(len(LETTERS), DURATIONS)
    return model


def trainer_of(*callbacks, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = {"devices": 1, "max_epochs": 1, "num_sanity_val_steps": 0}
    pl.seed_everything(0, verbose=False)
    options = {**dict.fromkeys(quiet, False), **defaults, **options}
    return pl.Trainer(accelerator="cpu", callbacks=list(callbacks), **options)


def failing(step, how):
    """A long transcript spoils the step, before or after the encoder's collective."""

    def training_step(self, batch, batch_nb):
        is_long = bool(batch[3].max() > 20)
        if is_long and how == "before":
            raise KeyError("too long")
        result = step(batch, batch_nb)
        if is_long and how == "after":
            raise KeyError("too long")
        return {"loss": result["loss"] * (float("nan") if is_long else 1)}

    return training_step


def error_rates(manifest, **options):
    """The decoding of a row does not depend on its batch. A fused joint shares every three rows."""
    rates = []
    for kind, size in [("ctc", 1), ("ctc", 2), ("fused", 4)]:
        runner, data = trainer_of(**options), {"manifest_filepath": manifest, "batch_size": size}
        model = model_of(kind, runner, data, data)
        model.wer.use_cer = True
        rates.append(runner.validate(model, verbose=False)[0]["val_wer"])
    return rates


if __name__ == "__main__" and sys.argv[2:] == ["validate"]:
    found = error_rates(sys.argv[1], devices=int(os.environ["RANKS"]), strategy="ddp")
    torch.save(found, f"rank{os.environ.get('LOCAL_RANK', 0)}.pt")
elif __name__ == "__main__":
    data = {"manifest_filepath": sys.argv[1], "batch_size": 2}
    runner = trainer_of(devices=2, strategy="ddp")
    experiment = {
        "exp_dir": "exp",
        "name": "ctc",
        "version": "0",
        "create_checkpoint_callback": False,
    }
    exp_manager(runner, experiment)
    trained = model_of("ctc", runner, data, data)
    if sys.argv[2:]:
        trained.training_step = MethodType(failing(trained.training_step, sys.argv[2]), trained)
    runner.fit(trained)
    torch.save(list(trained.parameters()), f"rank{runner.global_rank}.pt")
