"""Batches whose rows have names, and the parts that training loops are made of."""

import contextlib
import gc
import weakref

import torch
from torch import nn

from .helpers import DEVICE, FEATURES, NAN, net

try:
    from lhotse import MonoCut
except ModuleNotFoundError:
    # `make test-gpu` runs without lhotse, and the layout takes ids in place of cuts.
    def MonoCut(name, *span):
        return name


# It needs 25 output frames, and the longest row of any batch here has 20.
LONG = "abcdefg" * 3 + "abcd"
WORDS = ["abc", "fed", "gab", "cafe", "bead", "age", "dec", "fag"]


def named(name, frames=(24, 20, 16), long=None, nan=None, texts=None):
    """A batch in lhotse's layout, whose rows have the ids `name` + row."""
    generator = torch.Generator().manual_seed(sum(name.encode()))
    inputs = torch.randn(len(frames), max(frames), FEATURES, generator=generator)
    texts = list(texts or [WORDS[row % len(WORDS)] for row in range(len(frames))])
    if long is not None:
        texts[long] = LONG
    if nan is not None:
        inputs[nan, 2] = NAN
    supervisions = {
        "text": texts,
        "sequence_idx": torch.arange(len(frames)),
        "start_frame": torch.zeros(len(frames), dtype=torch.long),
        "num_frames": torch.tensor(frames),
        "cut": [MonoCut(f"{name}{row}", 0, 1.0, 0) for row in range(len(frames))],
    }
    return {"inputs": inputs, "supervisions": supervisions}


def lhotse_batch(lengths, width=None, rows=None, starts=None, texts=None, features=6):
    rows = list(range(len(lengths))) if rows is None else rows
    generator = torch.Generator().manual_seed(0)
    return {
        "inputs": torch.randn(max(rows) + 1, width or max(lengths), features, generator=generator),
        "supervisions": {
            "text": texts or [f"text {index}" for index in range(len(lengths))],
            "sequence_idx": torch.tensor(rows, dtype=torch.int32),
            "start_frame": torch.tensor(starts or [0] * len(lengths), dtype=torch.int32),
            "num_frames": torch.tensor(lengths, dtype=torch.int32),
        },
    }


def letters(text):
    return [ord(letter) - 96 for letter in text]


def pieces(text):
    """Like BPE, it gives tokens that are not the letters, about one for every two."""
    return [sum(letters(text[at : at + 2])) % 7 + 1 for at in range(0, len(text), 2)] * (
        2 if text == LONG else 1
    )


def ctc(log_probs, texts, frames, reduction="sum", tokenize=letters, **options):
    tokens = [tokenize(text) for text in texts]
    return nn.functional.ctc_loss(
        log_probs.transpose(0, 1),
        torch.tensor([token for row in tokens for token in row], device=log_probs.device),
        torch.div(frames + 1, 2, rounding_mode="floor"),
        torch.tensor([len(row) for row in tokens]),
        reduction=reduction,
        **options,
    )


def parts(batch):
    return batch["inputs"], batch["supervisions"]["text"], batch["supervisions"]["num_frames"]


def plain_loss(model, batch, **options):
    inputs, texts, frames = parts(batch)
    return ctc(model(inputs.to(DEVICE)), texts, frames, **options)


def rows_of(batch, rows, keys=None):
    """The batch with these rows in this order. Only `keys` of its supervisions follow, if given."""
    rows = [int(row) for row in rows]
    supervisions = dict(batch["supervisions"])
    for key in keys or supervisions:
        value = supervisions[key]
        supervisions[key] = value[rows] if torch.is_tensor(value) else [value[r] for r in rows]
    supervisions["sequence_idx"] = torch.arange(len(rows))
    return {"inputs": batch["inputs"][rows], "supervisions": supervisions}


def moved(batch, device="cpu"):
    """New tensors with the same values."""
    if isinstance(batch, dict):
        return {key: moved(value, device) for key, value in batch.items()}
    if isinstance(batch, (tuple, list)):
        return type(batch)(moved(each, device) for each in batch)
    return batch.to(device, copy=True) if torch.is_tensor(batch) else batch


def prefetch(loader, depth=1, change=lambda batch: batch):
    ahead = []
    for batch in loader:
        ahead.append(change(batch))
        del batch
        if len(ahead) > depth:
            yield ahead.pop(0)
    while ahead:
        yield ahead.pop(0)


def steady_net(**options):
    """With no dropout, so that a run with a skipped batch can equal a run without it."""
    model = net(**options)
    model.dropout.p = 0.0
    return model


def guarded(guard, model=None, **options):
    model = guard.model(steady_net() if model is None else model)
    return model, guard.optimizer(torch.optim.AdamW(model.parameters(), 0.01, **options))


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Marked(nn.Module):
    """Ties a marker to a node of each graph that passes through it."""

    def __init__(self):
        super().__init__()
        self.markers = []

    def forward(self, x):
        x = x * 1
        if x.grad_fn is not None:
            x.grad_fn.metadata["marker"] = marker = nn.Identity()
            self.markers.append(weakref.ref(marker))
        return x

    def alive(self):
        assert self.markers
        return sum(marker() is not None for marker in self.markers)


@contextlib.contextmanager
def collector_off():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
