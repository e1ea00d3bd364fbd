"""The small Conformer that `train.py` and `recipe.py` train."""

import torch
import torchaudio
from torch import nn


class Model(nn.Module):
    def __init__(self, features, vocabulary, width=64):
        super().__init__()
        self.subsample = nn.Sequential(
            nn.Conv1d(features, width, 3, 2), nn.ReLU(), nn.Conv1d(width, width, 3, 2), nn.ReLU()
        )
        self.encoder = torchaudio.models.Conformer(width, 4, 2 * width, 2, 9)
        self.output = nn.Linear(width, vocabulary)

    def forward(self, features, lengths):
        hidden = self.subsample(features.transpose(1, 2) / 8).transpose(1, 2)
        hidden, lengths = self.encoder(hidden, torch.div(lengths - 3, 4, rounding_mode="floor"))
        return self.output(hidden).log_softmax(-1), lengths
