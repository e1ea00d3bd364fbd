"""Plants wrong transcripts in strings of real spoken digits, and sees which of them are found.

python -m benchmarks.transcripts DIGITS [--cases ...] [--seeds 1 2 3] [--jobs 2]
"""

import argparse
import functools
import itertools
import logging
import math
import multiprocessing
import random
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import torch
import torchaudio
from torch import nn

import trainguard

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
LETTERS = sorted(set(" ".join(WORDS)))
ERRORS = ("another", "changed", "dropped", "added", "cut audio")
BINS, BATCH, EPOCHS = 24, 16, 12
PAUSE = torch.full((6, BINS), math.log(1e-6) / 4 + 1.5)
LAYOUT = trainguard.Layout(
    inputs="x", lengths="frames", targets="y", target_lengths="counts", ids="ids"
)


@dataclass(frozen=True)
class Case:
    wrong: float
    augment: bool = False
    leave_out: bool = False
    loss: str = "ctc"
    bpe: bool = False
    words: tuple = (1, 4)
    size: int = 2160


CASES = {
    "none": Case(0.0),
    "none, SpecAugment": Case(0.0, augment=True),
    "5%": Case(0.05),
    "5%, SpecAugment": Case(0.05, augment=True),
    "20%": Case(0.2),
    "20%, left out": Case(0.2, leave_out=True),
    "5%, RNN-T": Case(0.05, loss="rnnt"),
    "5%, BPE": Case(0.05, bpe=True),
    "5%, 20 to 30 words": Case(0.05, words=(20, 30), size=640),
}


@functools.cache
def recordings(folder):
    """The features of each digit, for training and held out, by speaker."""
    mel = torchaudio.transforms.MelSpectrogram(8000, 256, 200, 80, n_mels=BINS)
    parts = {}, {}
    for path in sorted(folder.glob("*.wav")):
        digit, speaker, index = path.stem.split("_")
        features = (mel(torch.from_numpy(soundfile.read(path, dtype="float32")[0])) + 1e-6).log().T
        parts[int(index) < 5].setdefault(speaker, []).append(
            (WORDS[int(digit)], features / 4 + 1.5)
        )
    return parts


def make_corpus(by_speaker, case, size, wrong, draws, pause=PAUSE):
    corpus = []
    for number in range(size):
        spoken = draws.choices(
            draws.choice(list(by_speaker.values())), k=draws.randint(*case.words)
        )
        words = [word for word, _ in spoken]
        features = torch.cat([part for _, own in spoken for part in (own, pause)])
        error = draws.choice(ERRORS) if draws.random() < wrong else None
        error = "changed" if error == "dropped" and len(words) == 1 else error
        text, at = list(words), draws.randrange(len(words))
        while error in ("another", "changed") and text == words:
            if error == "another":
                text = draws.choices(WORDS, k=draws.randint(*case.words))
            else:
                text[at] = draws.choice(WORDS)
        if error == "dropped":
            del text[at]
        if error == "added":
            text.insert(at, draws.choice(WORDS))
        if error == "cut audio":
            features = features[: len(features) // 2]
        corpus.append({"id": f"u{number}", "x": features, "text": " ".join(text), "error": error})
    return corpus


def tokenizer(case, corpus, folder):
    """Functions from a text to tokens and back, and the size of the vocabulary."""
    if not case.bpe:
        return (
            lambda text: [LETTERS.index(letter) + 1 for letter in text],
            lambda tokens: "".join(LETTERS[token - 1] for token in tokens),
            len(LETTERS) + 1,
        )
    import sentencepiece

    options = {
        "model_prefix": folder / "bpe",
        "vocab_size": 40,
        "model_type": "bpe",
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(u["text"] for u in corpus), **options
    )
    model = sentencepiece.SentencePieceProcessor(str(folder / "bpe.model"))
    return model.encode, model.decode, 40


class Model(nn.Module):
    def __init__(self, vocabulary, width=96):
        super().__init__()

        def layer(inputs, stride=1, dilation=1):
            convolution = nn.Conv1d(inputs, width, 5, stride, 2 * dilation, dilation)
            return nn.Sequential(convolution, nn.BatchNorm1d(width), nn.ReLU())

        self.first = layer(BINS, 3)
        self.layers = nn.ModuleList(layer(width, 1, dilation) for dilation in (1, 2, 1))
        self.output = nn.Conv1d(width, vocabulary, 1)
        self.vocabulary = vocabulary

    def forward(self, x):
        hidden = self.first(x.transpose(1, 2))
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        return self.output(hidden).transpose(1, 2)


class Transducer(Model):
    """Its predictor sees the last two tokens, as icefall's does."""

    def __init__(self, vocabulary):
        super().__init__(vocabulary)
        self.last, self.before_last = (nn.Embedding(vocabulary, vocabulary) for _ in range(2))

    def predict(self, tokens):
        padded = nn.functional.pad(tokens, (2, 0))
        return self.last(padded[:, 1:]) + self.before_last(padded[:, :-1])


def collate(items, encode):
    tokens = [torch.tensor(encode(item["text"])) for item in items]
    return {
        "x": nn.utils.rnn.pad_sequence([item["x"] for item in items], True),
        "frames": torch.tensor([len(item["x"]) for item in items]),
        "y": nn.utils.rnn.pad_sequence(tokens, True),
        "counts": torch.tensor([len(each) for each in tokens]),
        "ids": [item["id"] for item in items],
    }


def spec_augment(x, frames):
    x = x.clone()
    for row, length in zip(x, frames.tolist()):
        for axis, size, most in [(1, BINS, 4)] * 2 + [(0, length, min(10, length // 7))] * 2:
            width = random.randint(0, most)
            row.narrow(axis, random.randint(0, size - width), width).zero_()
    return x


def compute_loss(model, batch, case):
    scores = model(spec_augment(batch["x"], batch["frames"]) if case.augment else batch["x"])
    frames = (batch["frames"] + 2) // 3
    if case.loss == "rnnt":
        logits = scores[:, :, None] + model.predict(batch["y"])[:, None]
        numbers = batch["y"].int(), frames.int(), batch["counts"].int()
        return torchaudio.functional.rnnt_loss(logits.contiguous(), *numbers, 0, reduction="sum")
    log_probs = scores.log_softmax(-1).transpose(0, 1)
    return nn.functional.ctc_loss(log_probs, batch["y"], frames, batch["counts"], reduction="sum")


@torch.no_grad()
def word_errors(model, corpus, decode):
    """For each utterance, by greedy decoding."""
    errors = []
    for item in corpus:
        scores = model.eval()(item["x"][None])[0]
        tokens = [token for token, _ in itertools.groupby(scores.argmax(1).tolist()) if token]
        if isinstance(model, Transducer):
            tokens, predicted = [], model.predict(torch.zeros(1, 0).long())[0, -1]
            for frame in scores:
                for _ in range(6):
                    if not (token := int((frame + predicted).argmax())):
                        break
                    tokens.append(token)
                    predicted = model.predict(torch.tensor([tokens[-2:]]))[0, -1]
        errors.append(
            torchaudio.functional.edit_distance(item["text"].split(), decode(tokens).split())
        )
    return errors


def batches_of(corpus, draws):
    """Rows of similar length go together, as with a bucketing sampler."""
    order = sorted(corpus, key=lambda item: len(item["x"]) * draws.uniform(0.7, 1.3))
    batches = [order[at : at + BATCH] for at in range(0, len(order), BATCH)]
    return draws.sample(batches, len(batches))


def run(job):
    digits, name, seed = job
    torch.set_num_threads(1)
    logging.getLogger("trainguard").setLevel(logging.ERROR)
    torch.manual_seed(seed), random.seed(seed)
    case, draws = CASES[name], random.Random(seed)
    training, held_out = recordings(digits)
    corpus = make_corpus(training, case, case.size, case.wrong, draws)
    test = make_corpus(held_out, case, case.size // 4, 0, draws)
    overrides = {"suspect-transcript": "repair"} if case.leave_out else {}
    with tempfile.TemporaryDirectory() as folder:
        encode, decode, vocabulary = tokenizer(case, corpus, Path(folder))
        with trainguard.Guard(run_dir=folder, layout=LAYOUT, overrides=overrides) as guard:
            model = guard.model((Transducer if case.loss == "rnnt" else Model)(vocabulary))
            optimizer, loss = torch.optim.AdamW(model.parameters()), guard.loss(compute_loss)
            steps = EPOCHS * math.ceil(case.size / BATCH)
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, pct_start=0.15)
            for _ in range(EPOCHS):
                for batch in guard.loader(collate(b, encode) for b in batches_of(corpus, draws)):
                    optimizer.zero_grad()
                    loss(model, batch, case).backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 50)
                    optimizer.step(), schedule.step()
        flagged, unalignable = (
            {s.id for s in trainguard.suspects(folder)},
            trainguard.quarantined(folder),
        )
    # The guard names rows that cannot be aligned in another way, so they count for no method.
    corpus = [item for item in corpus if item["id"] not in unalignable]
    rates = np.log([len(item["text"]) / len(item["x"]) for item in corpus])
    deviations = np.abs(rates - np.median(rates))
    decoded = word_errors(model, corpus, decode)
    return {
        "errors": [item["error"] for item in corpus],
        "suspects": [item["id"] in flagged for item in corpus],
        "decoding": [each > 0 for each in decoded],
        "characters a second": list(deviations > 2.5 * 1.4826 * np.median(deviations)),
        "wer": sum(word_errors(model, test, decode)) / sum(len(u["text"].split()) for u in test),
    }


def describe(results, method):
    """The mean over the seeds, and their range."""

    def summary(values, form):
        spread = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
        return f"{statistics.mean(values):{form}}{spread if method == 'suspects' else ''}"

    pairs = [(np.array(r[method]), np.array([e is not None for e in r["errors"]])) for r in results]
    if not pairs[0][1].any():
        return f"{summary([flags.mean() for flags, _ in pairs], '.2%')} flagged"
    precisions = [(flags & wrong).sum() / max(flags.sum(), 1) for flags, wrong in pairs]
    recalls = [(flags & wrong).sum() / wrong.sum() for flags, wrong in pairs]
    return f"{summary(precisions, '.2f')}, {summary(recalls, '.2f')}"


def recall_by_kind(results):
    found = [pair for each in results for pair in zip(each["errors"], each["suspects"])]
    hits = {kind: [hit for error, hit in found if error == kind] for kind in ERRORS}
    return ", ".join(f"{kind} {statistics.mean(own):.2f}" for kind, own in hits.items() if own)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("digits", type=Path, help="a folder of {digit}_{speaker}_{index}.wav")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    methods = ["suspects", "decoding", "characters a second"]
    print(
        "Each cell is precision, recall.\n\n| Wrong |",
        " | ".join(methods),
        "| Word error rate | Recall by kind |",
    )
    jobs = [(options.digits, name, seed) for name in options.cases for seed in options.seeds]
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        every = pool.imap(run, jobs)
        for name in options.cases:
            results = list(itertools.islice(every, len(options.seeds)))
            kinds = recall_by_kind(results)
            wer = statistics.mean(each["wer"] for each in results)
            cells = [describe(results, method) for method in methods]
            print(f"| {name} |", " | ".join(cells), f"| {wer:.1%} | {kinds} |", flush=True)


if __name__ == "__main__":
    main()
