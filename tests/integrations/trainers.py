"""Tiny Wav2Vec2 and Whisper models, with the collators of the Transformers examples."""

import functools

import numpy as np
import soundfile
import torch
import transformers

from ..helpers import seed

START, END, MOST_LABELS = 1, 2, 12


def write_clips(folder, count=8):
    folder.mkdir(exist_ok=True)
    for n in range(count):
        audio = np.random.default_rng(n).normal(0, 0.1, 3200 - 160 * (n % 3))
        soundfile.write(folder / f"{n}.wav", audio, 16000, "FLOAT")
    return folder


class Clips(torch.utils.data.Dataset):
    def __init__(self, kind, folder, labels=(), ids=False, count=8):
        self.kind, self.folder, self.labels, self.ids, self.count = (
            kind,
            folder,
            dict(labels),
            ids,
            count,
        )

    def __len__(self):
        return self.count

    def __getitem__(self, n):
        audio = soundfile.read(self.folder / f"{range(self.count)[n]}.wav", dtype="float32")[0]
        labels = self.labels.get(n, [3, 4 + n % 3, 7][: 2 + n % 2])
        if self.kind == "whisper":
            features = extractor("whisper")(audio, sampling_rate=16000).input_features[0]
            item = {"input_features": features, "labels": [START, *labels, END]}
        else:
            item = {"input_values": audio.tolist(), "labels": labels}
        return {**item, "id": f"u{n}"} if self.ids else item


@functools.cache
def extractor(kind):
    if kind == "whisper":
        return transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    return transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)


class Collator:
    def __init__(self, kind, cuts_start=True, padding=-100):
        self.kind, self.cuts_start, self.padding = kind, cuts_start, padding

    def __call__(self, items):
        key = extractor(self.kind).model_input_names[0]
        batch = extractor(self.kind).pad([{key: item[key]} for item in items], return_tensors="pt")
        rows = [torch.tensor(item["labels"]) for item in items]
        labels = torch.nn.utils.rnn.pad_sequence(rows, True, self.padding)
        batch["labels"] = labels[:, 1:] if self.kind == "whisper" and self.cuts_start else labels
        return batch


def model_of(kind):
    seed(0)
    if kind == "whisper":
        sizes = {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 8}.items()
        }
        config = transformers.WhisperConfig(
            vocab_size=8, num_mel_bins=8, d_model=8, max_source_positions=50,
            max_target_positions=MOST_LABELS, decoder_start_token_id=START, pad_token_id=END,
            bos_token_id=END, eos_token_id=END, begin_suppress_tokens=None, dropout=0.1, **sizes,
        )  # fmt: skip
        return transformers.WhisperForConditionalGeneration(config)
    config = transformers.Wav2Vec2Config(
        vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=8, conv_dim=(4, 4), conv_stride=(10, 10), conv_kernel=(10, 10),
        num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, mask_time_length=2,
        layerdrop=0.0,
    )  # fmt: skip
    return transformers.Wav2Vec2ForCTC(config)


def trainer_of(kind, data, folder, evaluation=None, collator=None, **options):
    generates = (
        {"predict_with_generate": True, "generation_max_length": 6} if kind == "whisper" else {}
    )
    defaults = {
        "per_device_train_batch_size": 2, "per_device_eval_batch_size": 3, "num_train_epochs": 1,
        "use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True,
        "logging_steps": 1, "learning_rate": 0.01,
    }  # fmt: skip
    arguments = transformers.Seq2SeqTrainingArguments(
        folder, **{**defaults, **generates, **options}
    )
    trainer = transformers.Seq2SeqTrainer if kind == "whisper" else transformers.Trainer
    return trainer(
        model_of(kind), arguments, collator or Collator(kind), data, evaluation or data,
        processing_class=extractor(kind),
    )  # fmt: skip


class Classes(torch.utils.data.IterableDataset):
    """A stream in an unknown layout, whose classes number its clips."""

    def __init__(self, bad, count=8):
        self.bad, self.count = bad, count

    def __iter__(self):
        for n in range(self.count):
            audio = torch.randn(900, generator=torch.Generator().manual_seed(n))
            yield {"input_values": audio + (np.nan if n in self.bad else 0), "labels": n}


def classifying(data, folder, **options):
    trainer = trainer_of("wav2vec2", data, folder, max_steps=2, **options)
    (config := trainer.model.config).num_labels = data.count
    model = transformers.Wav2Vec2ForSequenceClassification(config)
    return transformers.Trainer(
        model, trainer.args, transformers.default_data_collator, data,
        compute_metrics=lambda given: {"classes": given.label_ids.tolist()},
    )  # fmt: skip


def smoothing(data, folder, **options):
    """Its Whisper has no dropout, and its loss is divided by the trainer's count of labels."""

    def with_decoder_inputs(items):
        batch = Collator("whisper")(items)
        shifted = torch.nn.functional.pad(batch["labels"], (1, -1)).clamp(min=0)
        return {**batch, "decoder_input_ids": shifted}

    options = {"predict_with_generate": False, "label_smoothing_factor": 0.1, **options}
    trainer = trainer_of("whisper", data, folder, collator=with_decoder_inputs, **options)
    for module in trainer.model.modules():
        vars(module).update({"dropout": 0.0} if "dropout" in vars(module) else {})
    return trainer


def break_clip(folder, fault, n=5):
    """Returns the labels that go with the fault."""
    path = folder / f"{n}.wav"
    if fault == "missing":
        path.unlink()
    elif fault == "truncated":
        path.write_bytes(path.read_bytes()[:30])
    elif fault in ("nan", "short"):
        audio = np.full(3000, np.nan) if fault == "nan" else np.linspace(0, 0.1, 60)
        soundfile.write(path, audio, 16000, "FLOAT")
    return {"label": {n: [3, 8]}, "negative": {n: [3, -1]}, "long": {n: [3, 4] * 20}}.get(fault, {})
