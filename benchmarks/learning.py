"""Trains runs that can learn and runs that cannot, and sees which get `not-learning`, and when.

python -m benchmarks.learning DIGITS [--cases ...] [--seeds 1 2 3] [--jobs 2]
"""

import argparse
import logging
import multiprocessing
import random
import statistics
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torchaudio
from torch import nn

import trainguard

from .transcripts import BINS, LAYOUT, LETTERS, WORDS, Case, collate, make_corpus, recordings

WIDTH, END = 48, 0


@dataclass(frozen=True)
class Run:
    loss: str = "ctc"
    letters: bool = False
    attention: bool = False
    rate: float = 3e-3
    warm_up: int = 0
    steps: int = 1500
    rows: int = 8
    every: int = 1
    frozen_encoder: bool = False
    curriculum: bool = False
    # What keeps it from learning.
    fault: str = ""


CASES = {
    "words": Run(steps=700),
    "words, slow": Run(rate=1e-4, steps=2500),
    "words, very slow": Run(rate=2e-5, steps=2500),
    "letters, slow": Run(letters=True, rate=1e-4, steps=2500),
    "long warm-up": Run(rate=1e-3, warm_up=10000, steps=2500),
    "frozen encoder": Run(frozen_encoder=True, rate=1e-3),
    "curriculum": Run(curriculum=True, rate=3e-4),
    "one row a batch": Run(letters=True, rows=1, rate=3e-4, steps=3000),
    "accumulation": Run(rows=2, every=8, rate=3e-4, steps=4000),
    "transformer": Run(attention=True, letters=True, rate=3e-4, warm_up=100),
    "transformer, slow": Run(attention=True, rate=5e-5, steps=2500),
    "RNN-T, slow": Run("rnnt", letters=True, rate=2e-4),
    "decoder": Run("decoder", letters=True, rate=1e-3),
    "decoder, slow": Run("decoder", rate=1e-4, steps=2500),
    "permuted": Run(fault="permuted"),
    "permuted letters": Run(letters=True, fault="permuted"),
    "permuted, transformer": Run(attention=True, rate=1e-3, fault="permuted"),
    "permuted, RNN-T": Run("rnnt", fault="permuted"),
    "permuted, decoder": Run("decoder", fault="permuted"),
    "silent input": Run(letters=True, fault="silent"),
    "rate too high": Run(attention=True, rate=0.3, fault="rate"),
    "frozen head of zeros": Run(fault="head"),
}


class Model(nn.Module):
    def __init__(self, run, vocabulary):
        super().__init__()
        layers = []
        for inputs, stride, dilation in (BINS, 3, 1), (WIDTH, 1, 1), (WIDTH, 1, 2):
            convolution = nn.Conv1d(inputs, WIDTH, 5, stride, 2 * dilation, dilation)
            layers += [convolution, nn.BatchNorm1d(WIDTH), nn.ReLU()]
        self.front = nn.Sequential(*layers[: 1 if run.attention else None])
        self.places = nn.Parameter(0.1 * torch.randn(200, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.0, batch_first=True)
        self.attention = nn.TransformerEncoder(layer, 3) if run.attention else None
        self.tokens = nn.Embedding(vocabulary, WIDTH) if run.loss != "ctc" else None
        if run.loss == "decoder":
            self.decoder = nn.TransformerDecoderLayer(WIDTH, 2, 2 * WIDTH, 0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, x, frames):
        hidden = self.front(x.transpose(1, 2)).transpose(1, 2)
        padding = torch.arange(hidden.shape[1]) >= frames[:, None]
        hidden = hidden + self.places[: hidden.shape[1]]
        if self.attention is not None:
            hidden = self.attention(hidden, src_key_padding_mask=padding)
        return hidden, padding


def compute_loss(model, batch, run):
    frames, tokens, counts = (batch["frames"] + 2) // 3, batch["y"], batch["counts"]
    hidden, padding = model(batch["x"] * (run.fault != "silent"), frames)
    if run.loss == "ctc":
        log_probs = model.head(hidden).log_softmax(-1).transpose(0, 1)
        return nn.functional.ctc_loss(log_probs, tokens, frames, counts, 0, "sum", True)
    heard = model.tokens(nn.functional.pad(tokens, (1, 0)))
    if run.loss == "rnnt":
        logits = model.head((hidden[:, :, None] + heard[:, None]).tanh())
        return torchaudio.functional.rnnt_loss(logits, tokens.int(), frames.int(), counts.int(), 0)
    width = heard.shape[1]
    later = torch.ones(width, width, dtype=torch.bool).triu(1)
    heard = heard + model.places[:width]
    scores = model.head(model.decoder(heard, hidden, later, memory_key_padding_mask=padding))
    labels = nn.functional.pad(tokens, (0, 1), value=END)
    labels = labels.masked_fill(torch.arange(width) > counts[:, None], -100)
    return nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten(), label_smoothing=0.1)


def batches_of(digits, run, draws):
    symbols = LETTERS if run.letters else WORDS

    def encode(text):
        return [symbols.index(each) + 1 for each in (text if run.letters else text.split())]

    for step in range(run.steps):
        most = 1 + 8 * step // run.steps
        case = Case(0, words=(most, most) if run.curriculum else (1, 4))
        items = make_corpus(recordings(digits)[0], case, run.rows, 0, draws)
        for row, item in enumerate(items):
            item["id"] = f"u{step}-{row}"
            if run.fault == "permuted":
                item["text"] = " ".join(draws.choices(WORDS, k=draws.randint(1, 4)))
        yield collate(items, encode)


def train(job):
    digits, name, seed = job
    torch.set_num_threads(1)
    logging.getLogger("trainguard").setLevel(logging.ERROR)
    torch.manual_seed(seed)
    run, losses = CASES[name], []
    # A run that turns NaN is stopped, and that is on record too.
    with trainguard.Guard(layout=LAYOUT) as guard, suppress(trainguard.GuardError):
        model = guard.model(Model(run, 1 + len(LETTERS if run.letters else WORDS)))
        model.front.requires_grad_(not run.frozen_encoder)
        if run.fault == "head":
            model.head.requires_grad_(False).weight.zero_()
        optimizer, loss = torch.optim.AdamW(model.parameters(), run.rate), guard.loss(compute_loss)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(1, (step + 1) / (run.warm_up + 1))
        )
        for step, batch in enumerate(guard.loader(batches_of(digits, run, random.Random(seed))), 1):
            value = loss(model, batch, run)
            value.backward()
            losses.append(value.item() / (int(batch["counts"].sum()) if run.loss == "ctc" else 1))
            if step % run.every == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 5)
                optimizer.step(), schedule.step(), optimizer.zero_grad()
    gain = guard.metrics()["trainguard/audio_gain"]
    codes = "not-learning", "divergence", "unknown-tokens", "budget"
    told = [(each.code, each.step) for each in guard.incidents if each.code in codes]
    return told, plateau_of(losses), gain


def plateau_of(losses):
    """The first step from which 100 steps are within 5% of the last 300."""
    last = statistics.mean(losses[-300:])
    starts = range(0, len(losses), 20)
    return next((at for at in starts if statistics.mean(losses[at : at + 100]) < 1.05 * last), 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("digits", type=Path, help="a folder of {digit}_{speaker}_{index}.wav")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    jobs = [(options.digits, name, seed) for name in options.cases for seed in options.seeds]
    print("| Run | Seed | Can learn | Last audio gain | Plateau from step | Advice |")
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for (_, name, seed), (told, plateau, gain) in zip(jobs, pool.imap(train, jobs)):
            advice = ", ".join(f"{code} at {step}" for code, step in told) or "none"
            fault = CASES[name].fault
            cells = name, seed, "no" if fault else "yes", f"{gain:.3f}", plateau if fault else ""
            print("|", " | ".join(map(str, (*cells, advice))), "|", flush=True)


if __name__ == "__main__":
    main()
