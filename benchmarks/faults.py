"""A small CTC recipe on batches in lhotse's layout, and a way to plant each kind of fault in it."""

import functools

import torch
from torch import nn

import trainguard

ROWS, FEATURES, LETTERS = 8, 12, "abcdefghijklmno"
LIMITS = trainguard.Limits(max_frames=400)


class Utterances:
    """An index is a list of numbers. `planted` maps the number of an utterance to its fault."""

    def __init__(self, planted):
        self.planted = planted

    def __getitem__(self, numbers):
        items = [self._load(number) for number in numbers]
        lengths = [len(features) for features, _ in items]
        batch = {
            "inputs": nn.utils.rnn.pad_sequence([features for features, _ in items], True, -23.0),
            "supervisions": {
                "text": [text for _, text in items],
                "sequence_idx": list(range(len(items))),
                "start_frame": [0] * len(items),
                "num_frames": lengths,
                "number": list(numbers),
                "fault": [self.planted.get(number) for number in numbers],
            },
        }
        for row, number in enumerate(numbers):
            _damage(batch, row, self.planted.get(number))
        for key in ("sequence_idx", "start_frame", "num_frames"):
            batch["supervisions"][key] = torch.tensor(batch["supervisions"][key])
        return batch

    def _load(self, number):
        fault, generator = self.planted.get(number), torch.Generator().manual_seed(number)
        if fault == "load-error":
            raise FileNotFoundError(f"{number}.wav")
        frames = {"too-short": 6, "too-long": 500, "unalignable": 15}.get(fault, 80 - number % ROWS)
        features = torch.randn(frames, FEATURES, generator=generator)
        text = "".join(LETTERS[i] for i in torch.randperm(len(LETTERS), generator=generator)[:5])
        texts = {
            "unalignable, repeats": "a" * 12,
            "bad-token": text + "\U0010ffff",
            "bad-token, blank": text + "`",
            "empty-text": "",
            "empty-text, None": None,
        }
        return features, texts.get(fault, text)


def _damage(batch, row, fault):
    inputs, supervisions = batch["inputs"], batch["supervisions"]
    if fault == "supervision-mismatch":
        for key, values in supervisions.items():
            values.append({"start_frame": 10, "num_frames": 56}.get(key, values[row]))
    elif fault == "span-mismatch":
        supervisions["start_frame"][row], supervisions["num_frames"][row] = 10, 50
    elif fault in ("bad-length", "bad-length, zero"):
        supervisions["num_frames"][row] = 300 if fault == "bad-length" else 0
    elif fault in ("non-finite-input", "non-finite-input, 1e30"):
        inputs[row, 5] = float("nan") if fault == "non-finite-input" else 1e30
    elif fault == "non-finite-input, padding":
        inputs[row, supervisions["num_frames"][row] :] = float("nan")
    elif fault == "constant-input":
        inputs[row] = -23.0
    elif fault == "bad-shape":
        batch["inputs"] = inputs.transpose(1, 2)


# Each fault, and whether its utterance is of no use to anyone.
FAULTS = {
    "supervision-mismatch": False,
    "span-mismatch": False,
    "bad-length": True,
    "bad-length, zero": True,
    "too-short": True,
    "too-long": True,
    "non-finite-input": True,
    "non-finite-input, 1e30": True,
    "non-finite-input, padding": False,
    "constant-input": True,
    "empty-text": True,
    "empty-text, None": True,
    "bad-shape": False,
    "load-error": True,
    "unalignable": True,
    "unalignable, repeats": True,
    "bad-token": True,
    "bad-token, blank": True,
    "bad-mask": True,
    "non-finite-loss": True,
    "non-finite-grad": True,
    "non-finite-buffer": False,
    "exception": True,
    "out-of-memory": False,
    "out-of-memory, backward": False,
}
OVERRIDES = {"out-of-memory": "repair"}
# The utterances whose batch has run out of memory. Each fits the second time.
_struck = set()


def _run_out(numbers, gradient=None):
    if not _struck.issuperset(numbers):
        _struck.update(numbers)
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")


class Hazard(nn.Module):
    """Where the faults that lie in the model happen, to the rows that carry them."""

    def forward(self, x, faults, numbers):
        def marked(name):
            return torch.tensor([fault == name for fault in faults])[:, None, None]

        if "exception" in faults:
            raise KeyError("no such word")
        if "out-of-memory" in faults:
            _run_out(numbers)
        if "out-of-memory, backward" in faults:
            x.register_hook(functools.partial(_run_out, numbers))
        if "non-finite-loss" in faults:
            x = x + (1 - 2.0 * marked("non-finite-loss")).log()
        if "non-finite-grad" in faults:
            x = x + (x.abs() * ~marked("non-finite-grad")).sqrt()
        return x * 1e20 if "non-finite-buffer" in faults else x


class Model(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.subsample = nn.Sequential(
            nn.Conv1d(FEATURES, width, 3, 2), nn.Conv1d(width, width, 3, 2)
        )
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.hazard = Hazard()
        self.norm = nn.BatchNorm1d(width)
        self.output = nn.Linear(width, len(LETTERS) + 1)

    def forward(self, inputs, lengths, faults, numbers):
        x = self.subsample(inputs.transpose(1, 2)).transpose(1, 2)
        padding = torch.arange(x.shape[1]) >= lengths[:, None]
        padding[[fault == "bad-mask" for fault in faults]] = True
        x = self.hazard(x + self.attention(x, x, x, padding)[0], faults, numbers)
        return self.output(self.norm(x.transpose(1, 2)).transpose(1, 2)).log_softmax(-1)


def compute_loss(model, batch, zero_infinity=False):
    """Also returns the numbers of the utterances that went into the loss."""
    supervisions = batch["supervisions"]
    lengths = torch.div(supervisions["num_frames"] - 3, 4, rounding_mode="floor")
    log_probs = model(batch["inputs"], lengths, supervisions["fault"], supervisions["number"])
    # The last code point stands for an id far past the vocabulary.
    targets = [
        min(ord(c) - 96, 99) ** (4 if c > "z" else 1) for text in supervisions["text"] for c in text
    ]
    counts = torch.tensor([len(text) for text in supervisions["text"]])
    losses = nn.functional.ctc_loss(
        log_probs.transpose(0, 1), torch.tensor(targets), lengths, counts, 0, "none", zero_infinity
    )
    return losses.sum(), [n for n, loss in zip(supervisions["number"], losses.tolist()) if loss]


def loader(planted, steps, first=0):
    batches = [list(range(first + step * ROWS, first + (step + 1) * ROWS)) for step in range(steps)]
    return torch.utils.data.DataLoader(Utterances(planted), sampler=batches, batch_size=None)


def hidden(batch):
    """The same batch in a layout that the guard does not know."""
    return {"audio": {"features": batch["inputs"]}, **batch["supervisions"]}


def compute_hidden_loss(model, batch, zero_infinity=False):
    plain = {"inputs": batch["audio"]["features"], "supervisions": batch}
    return compute_loss(model, plain, zero_infinity)


def blamed(incident, first=0):
    """The numbers of the utterances that an incident names: "batch 3 row 1", or "item 17"."""
    words = [name.split() for name in incident.ids]
    return {
        int(w[1]) if w[0] == "item" else first + (int(w[1]) - 1) * ROWS + int(w[3]) for w in words
    }
