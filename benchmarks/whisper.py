"""Fine-tunes whisper-tiny for two epochs on strings of digits, some with wrong transcripts.

python -m benchmarks.whisper DIGITS [--wrong 0.05] [--seeds 1 2 3] [--jobs 2]
"""

import argparse
import logging
import multiprocessing
import random
import tempfile
from pathlib import Path

import soundfile
import torch
import torchaudio
import transformers
from torch import nn

import trainguard

from .transcripts import WORDS, Case, describe, make_corpus, recall_by_kind

NAME, RATE, BATCH, EPOCHS = "openai/whisper-tiny", 16000, 8, 2
# The encoder's window is cut from 30 seconds to this, so that a CPU can train it.
SECONDS = 3


def recordings(folder):
    by_speaker = {}
    for path in sorted(folder.glob("*.wav")):
        digit, speaker, _ = path.stem.split("_")
        samples, rate = soundfile.read(path, dtype="float32")
        samples = torchaudio.functional.resample(torch.from_numpy(samples), rate, RATE)
        # Four of them must fit in the window.
        if len(samples) < 0.65 * RATE:
            by_speaker.setdefault(speaker, []).append((WORDS[int(digit)], samples))
    return by_speaker


def pretrained():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(NAME)
    encoder, positions = model.model.encoder, 50 * SECONDS
    encoder.embed_positions = nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[:positions]
    )
    model.config.max_source_positions = positions
    model.proj_out.requires_grad_(False)
    return model.train()


def collate(items, processor):
    audio = [item["x"].numpy() for item in items]
    options = {"sampling_rate": RATE, "max_length": SECONDS * RATE, "return_tensors": "pt"}
    tokens = processor.tokenizer([f" {item['text']}" for item in items]).input_ids
    labels = nn.utils.rnn.pad_sequence([torch.tensor(row[1:]) for row in tokens], True, -100)
    features = processor.feature_extractor(audio, **options).input_features
    return {"input_features": features, "labels": labels, "id": [item["id"] for item in items]}


def compute_loss(model, batch):
    return model(input_features=batch["input_features"], labels=batch["labels"]).loss


def run(job):
    digits, wrong, size, rate, seed = job
    torch.set_num_threads(1)
    logging.getLogger("trainguard").setLevel(logging.ERROR)
    torch.manual_seed(seed)
    draws, pause = random.Random(seed), torch.zeros(RATE // 10)
    corpus = make_corpus(recordings(digits), Case(wrong), size, wrong, draws, pause)
    processor = transformers.WhisperProcessor.from_pretrained(
        NAME, language="en", task="transcribe"
    )
    with tempfile.TemporaryDirectory() as folder:
        with trainguard.Guard(run_dir=folder) as guard:
            model, loss = guard.model(pretrained()), guard.loss(compute_loss)
            trained = [each for each in model.parameters() if each.requires_grad]
            optimizer = torch.optim.AdamW(trained, rate)
            steps = EPOCHS * -(-size // BATCH)
            schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
            loader = torch.utils.data.DataLoader(
                corpus, BATCH, shuffle=True, collate_fn=lambda items: collate(items, processor)
            )
            for _ in range(EPOCHS):
                for batch in guard.loader(loader):
                    optimizer.zero_grad()
                    loss(model, batch).backward()
                    nn.utils.clip_grad_norm_(trained, 1)
                    optimizer.step(), schedule.step()
        flagged = {each.id for each in trainguard.suspects(folder)}
    return {
        "errors": [item["error"] for item in corpus],
        "suspects": [item["id"] in flagged for item in corpus],
        "advice": sorted({each.code for each in guard.incidents} - {"suspect-transcript"}),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("digits", type=Path, help="a folder of {digit}_{speaker}_{index}.wav")
    parser.add_argument("--wrong", type=float, default=0.05)
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--rate", type=float, default=1e-5)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    jobs = [(options.digits, options.wrong, options.size, options.rate, s) for s in options.seeds]
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        results = pool.map(run, jobs, 1)
    print("Precision, recall:", describe(results, "suspects"))
    print("Recall by kind:", recall_by_kind(results))
    print("Other advice:", [each["advice"] for each in results])


if __name__ == "__main__":
    main()
