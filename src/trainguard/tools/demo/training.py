"""A small Conformer with CTC, and an ordinary training loop that may be given a guard."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torchaudio
from lhotse.dataset import K2SpeechRecognitionDataset, SimpleCutSampler
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ...guard import Guard
from ...incidents.text import describe_error
from .corpus import FEATURES, LETTERS

BATCH = 32


class Recogniser(nn.Module):
    def __init__(self, width: int = 96, layers: int = 2) -> None:
        super().__init__()
        self.subsample = nn.Sequential(
            nn.Conv1d(FEATURES, width, 3, 2), nn.ReLU(), nn.Conv1d(width, width, 3, 2), nn.ReLU()
        )
        self.encoder = torchaudio.models.Conformer(width, 4, 2 * width, layers, 9, dropout=0.1)
        self.output = nn.Linear(width, len(LETTERS) + 1)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.subsample((features.clamp(min=-16) + 6).transpose(1, 2) / 4).transpose(1, 2)
        lengths = torch.div(lengths - 3, 4, rounding_mode="floor")
        hidden, lengths = self.encoder(hidden, lengths)
        return self.output(hidden).log_softmax(-1), lengths


def compute_loss(model: nn.Module, batch: Any) -> Tensor:
    supervisions = batch["supervisions"]
    log_probs, lengths = model(batch["inputs"], supervisions["num_frames"])
    texts = supervisions["text"]
    targets = torch.tensor([LETTERS.index(letter) + 1 for text in texts for letter in text])
    counts = torch.tensor([len(text) for text in texts])
    return nn.functional.ctc_loss(log_probs.transpose(0, 1), targets, lengths, counts)


@dataclass
class Outcome:
    steps: int = 0
    # What ended or ruined the run.
    broke: str | None = None
    word_error_rate: float | None = None


def loader_for(cuts: Any, shuffle: bool = True) -> Any:
    sampler = SimpleCutSampler(cuts, max_cuts=BATCH, shuffle=shuffle)
    return DataLoader(K2SpeechRecognitionDataset(), sampler=sampler, batch_size=None)


def train(
    training: Any,
    held_out: Any,
    epochs: int,
    guard: Guard | None,
    advance: Callable[[float], object],
) -> Outcome:
    torch.manual_seed(0)
    model, loss_of = Recogniser(), compute_loss
    optimizer = torch.optim.AdamW(model.parameters())
    train_dl, valid_dl = loader_for(training), loader_for(held_out, shuffle=False)
    if guard is not None:
        loss_of = guard.loss(compute_loss)
        model, optimizer = guard.model(model), guard.optimizer(optimizer)
        train_dl, valid_dl = guard.loader(train_dl), guard.loader(valid_dl)
    total = epochs * -(-len(training) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=total + epochs + 2)
    outcome = Outcome()
    try:
        for epoch in range(epochs):
            train_dl.sampler.set_epoch(epoch)
            for batch in train_dl:
                loss = loss_of(model, batch)
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 5.0)
                optimizer.step()
                schedule.step()
                outcome.steps += 1
                advance(1 / total)
                if outcome.broke is None and not model.output.weight.isfinite().all():
                    outcome.broke = (
                        f"a loss of {loss.item()} turned the weights NaN at step {outcome.steps}"
                    )
            if outcome.broke is not None:
                break
    except Exception as error:
        if guard is not None:
            raise
        died = f"it died at step {outcome.steps + 1} with {describe_error(error, 120)}"
        outcome.broke = died if outcome.broke is None else f"{outcome.broke}; then {died}"
        return outcome
    outcome.word_error_rate = _word_error_rate(model, valid_dl, loss_of, len(held_out))
    return outcome


@torch.no_grad()
def _word_error_rate(model: nn.Module, loader: Any, loss_of: Any, words: int) -> float:
    """Greedy decoding. Each cut is one word, and one that the guard dropped counts as wrong."""
    model.eval()
    right = 0
    for batch in loader:
        # The validation loss, so that the guard also names what is unalignable here.
        loss_of(model, batch)
        log_probs, lengths = model(batch["inputs"], batch["supervisions"]["num_frames"])
        for best, length, text in zip(log_probs.argmax(-1), lengths, batch["supervisions"]["text"]):
            tokens = (token for token, _ in itertools.groupby(best[:length].tolist()) if token)
            right += "".join(LETTERS[token - 1] for token in tokens) == text
    return 1 - right / words
