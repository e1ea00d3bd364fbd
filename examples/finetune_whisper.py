"""Fine-tunes Whisper on a folder of {digit}_{speaker}_{index}.wav files, such as the Free Spoken
Digit Dataset. The lines marked `# trainguard` are the whole integration.

python examples/finetune_whisper.py recordings --out whisper-digits
"""

import argparse
from pathlib import Path

import soundfile
import torch
import torchaudio
import transformers

import trainguard  # trainguard
from trainguard.integrations.huggingface import guard_trainer  # trainguard

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class Digits(torch.utils.data.Dataset):
    """A text file of the same name, if there is one, holds a recording's transcript."""

    def __init__(self, paths, processor):
        self.paths, self.processor = paths, processor

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path, written = self.paths[index], self.paths[index].with_suffix(".txt")
        text = written.read_text() if written.exists() else WORDS[int(path.name[0])]
        samples, rate = soundfile.read(path, dtype="float32")
        audio = torchaudio.functional.resample(torch.from_numpy(samples), rate, 16000)
        features = self.processor(audio.numpy(), sampling_rate=16000).input_features[0]
        labels = self.processor.tokenizer(f" {text}").input_ids
        return {"path": path.name, "input_features": features, "labels": labels}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(",")[0])
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--out", type=Path, default="whisper-digits")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()

    processor = transformers.WhisperProcessor.from_pretrained(
        options.model, language="en", task="transcribe"
    )
    model = transformers.WhisperForConditionalGeneration.from_pretrained(options.model)
    model.generation_config.update(language="en", task="transcribe")
    model.freeze_encoder()

    def collate(items):
        features = [{"input_features": item["input_features"]} for item in items]
        batch = processor.feature_extractor.pad(features, return_tensors="pt")
        # The model adds the start token itself.
        labels = [torch.tensor(item["labels"][1:]) for item in items]
        batch["labels"] = torch.nn.utils.rnn.pad_sequence(labels, True, -100)
        return batch

    def accuracy(output):
        said, right = (
            processor.batch_decode(
                ids.clip(min=0) + (ids < 0) * model.config.eos_token_id, skip_special_tokens=True
            )
            for ids in (output.predictions, output.label_ids)
        )
        return {"accuracy": sum(a.strip() == b.strip() for a, b in zip(said, right)) / len(said)}

    paths = sorted(options.recordings.glob("*.wav"))
    held_out = [path for path in paths if path.stem.endswith("_0")]
    arguments = transformers.Seq2SeqTrainingArguments(
        options.out, per_device_train_batch_size=4, learning_rate=3e-5, logging_steps=5,
        num_train_epochs=options.epochs, predict_with_generate=True, generation_max_length=12,
        save_strategy="no",
    )  # fmt: skip
    trainer = transformers.Seq2SeqTrainer(
        model, arguments, collate, Digits([p for p in paths if p not in held_out], processor),
        Digits(held_out, processor), compute_metrics=accuracy,
    )  # fmt: skip

    run_dir = options.out / "trainguard"  # trainguard
    bad = trainguard.quarantined(run_dir, missing_ok=True)  # trainguard
    guard_trainer(trainer, run_dir=run_dir, exclude=bad)  # trainguard

    trainer.train()
    print(trainer.evaluate())
    trainer.save_model()


if __name__ == "__main__":
    main()
