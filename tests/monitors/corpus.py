"""A corpus that a tiny model learns in one epoch: each token is a bright band of six frames."""

import random

import torch
from torch import nn

from trainguard import Layout

from ..helpers import DEVICE, seed

LAYOUT = Layout(inputs="x", lengths="frames", targets="y", target_lengths="counts", ids="ids")
WRONG = {"u7", "u40", "u41"}


def corpus(wrong=WRONG, size=96):
    seed(0)
    items = []
    for number in range(size):
        tokens = torch.randperm(7)[: random.randint(3, 6)] + 1
        bands = nn.functional.one_hot(tokens, 8).repeat_interleave(6, 0)
        name = f"u{number}"
        text = tokens.flip(0) if name in wrong else tokens
        items.append((name, 3 * bands + 0.3 * torch.randn(bands.shape), text))
    return items


def collate(items):
    names, inputs, tokens = zip(*items)
    return {
        "x": nn.utils.rnn.pad_sequence(list(inputs), True),
        "frames": torch.tensor([len(each) for each in inputs]),
        "y": nn.utils.rnn.pad_sequence(list(tokens), True),
        "counts": torch.tensor([len(each) for each in tokens]),
        "ids": list(names),
    }


def recogniser():
    seed(0)
    return nn.Conv1d(8, 8, 5, 2, 2).to(DEVICE)


def scores_of(model, batch):
    return model(batch["x"].to(DEVICE).transpose(1, 2)).transpose(1, 2), batch["frames"] // 2


def ctc(model, batch):
    scores, frames = scores_of(model, batch)
    log_probs = scores.log_softmax(-1).transpose(0, 1)
    return nn.functional.ctc_loss(log_probs, batch["y"].to(DEVICE), frames, batch["counts"])


def train(guard, items, epochs=5, loss=ctc, model=None, share=slice(None)):
    model = guard.model(model or recogniser())
    optimizer, loss = guard.optimizer(torch.optim.Adam(model.parameters(), 0.1)), guard.loss(loss)
    for epoch in range(epochs):
        order = random.Random(epoch).sample(items, len(items))[share]
        for batch in guard.loader(torch.utils.data.DataLoader(order, 8, collate_fn=collate)):
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    guard.summary()
    return model
