"""A tiny CTC model, its batches, and a training loop that does not know about the guard."""

import copy
import importlib
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
NAN, INF = float("nan"), float("inf")
FEATURES, VOCABULARY = 6, 8
TORCH_2 = not torch.__version__.startswith("1.")
VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
# `pytest --device` sets this. Batches are made on the host, and the loss function moves them.
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
if DEVICE == "sim":
    importlib.import_module("tests.simulated")
needs_torch_2 = pytest.mark.skipif(not TORCH_2, reason="needs torch 2")
on_cpu, accelerated = pytest.mark.on("cpu"), pytest.mark.on("sim", "cuda")
on_sim = pytest.mark.on("sim")
needs_fsdp2 = pytest.mark.skipif(VERSION < (2, 6), reason="FSDP2 is public from torch 2.6")
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="../shared/data is absent")


class Net(nn.Module):
    """Halves the frame rate."""

    def __init__(self, norm=True):
        super().__init__()
        self.embed = nn.Linear(FEATURES, 8)
        self.middle = nn.Identity()
        self.norm = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.dropout = nn.Dropout(0.1)
        self.output = nn.Linear(8, VOCABULARY)

    def forward(self, x):
        x = self.middle(self.embed(x[:, ::2].to(self.embed.weight.device)))
        x = self.norm(x.transpose(1, 2)).transpose(1, 2)
        return self.output(self.dropout(x)).float().log_softmax(-1)


class Calls(list):
    """The guard takes back what a rerun adds to a plain list, and this one shows every run."""


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def net(norm=True, middle=None):
    seed(0)
    model = Net(norm)
    if middle is not None:
        model.middle = middle if isinstance(middle, nn.Module) else Apply(middle)
    return model.to(DEVICE)


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def batch_of(number=0, lengths=(24, 20, 16, 12)):
    generator = torch.Generator().manual_seed(number)
    inputs = torch.randn(len(lengths), max(lengths), FEATURES, generator=generator)
    targets = torch.stack(
        [torch.randperm(VOCABULARY - 1, generator=generator)[:5] + 1 for _ in lengths]
    )
    counts = [5] + [3] * (len(lengths) - 1)
    return inputs, torch.tensor(lengths), targets, torch.tensor(counts)


def batches(count=4):
    return [batch_of(number) for number in range(count)]


# A first feature of this size asks `compute_loss` for a fault that no check of the batch can see.
MARKS = {"nan-loss": 1001.0, "nan-grad": 1002.0, "huge": 1003.0, "exception": 1004.0}


def with_fault(batch, fault, row=1):
    inputs, lengths, targets, counts = (part.clone() for part in batch)
    if fault in MARKS:
        inputs[row, 1, 0] = MARKS[fault]
    elif fault == "nan-input":
        inputs[row, 2] = NAN
    elif fault == "all-nan":
        inputs[:] = NAN
    elif fault == "zero-length":
        lengths[row] = 0
    elif fault == "unalignable":
        lengths[row] = 4
    elif fault == "all-unalignable":
        lengths[:] = 2
    elif fault == "bad-token":
        targets[row, 0] = 10**8
    elif fault == "bad-shape":
        lengths = lengths[:-1]
    else:
        raise ValueError(fault)
    return inputs, lengths, targets, counts


def compute_loss(model, batch, **options):
    inputs, lengths, targets, counts = batch
    marked = {name: inputs[:, 1, 0] == mark for name, mark in MARKS.items()}
    if marked["exception"].any():
        raise KeyError("no such word")
    inputs = inputs.masked_fill(marked["nan-loss"][:, None, None], NAN).to(DEVICE)
    log_probs = model(inputs * 1e20 if marked["huge"].any() else inputs)
    frames = torch.div(lengths + 1, 2, rounding_mode="floor")
    targets = targets.to(DEVICE)
    loss = nn.functional.ctc_loss(log_probs.transpose(0, 1), targets, frames, counts, **options)
    if marked["nan-grad"].any():
        loss = loss + (log_probs.sum() * 0).sqrt()
    return loss


def train(data, guard=None, model=None, optimizer=None, loss=compute_loss, accumulate=1):
    """Returns the model and the optimizer."""
    model = net() if model is None else model
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    if guard is not None:
        loss, data = guard.loss(loss), guard.loader(data)
        model, optimizer = guard.model(model), guard.optimizer(optimizer)
    for index, batch in enumerate(data, 1):
        loss(model, batch).backward()
        if index % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model, optimizer


def state(*owners):
    return copy.deepcopy([owner.state_dict() for owner in owners])


def random_states():
    own = [] if DEVICE == "cpu" else [getattr(torch, DEVICE).get_rng_state()]
    return [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state(), *own]


def same(a, b):
    """Bit for bit, at any depth."""
    if isinstance(a, torch.Tensor):
        a, b = a.cpu(), b.cpu()
        alike = a.shape == b.shape and a.dtype == b.dtype
        return alike and bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b


def finite(model):
    return all(tensor.isfinite().all() for tensor in model.state_dict().values())


def seen(guard):
    return [(incident.code, incident.action, *incident.ids) for incident in guard.incidents]


def quarantine(guard):
    return {name for each in guard.incidents for name in each.details.get("quarantine", ())}


def run_python(*arguments, timeout=200, cwd=ROOT, **environment):
    """In a process group of its own, so that a hang leaves nothing running."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "src"), *filter(None, [os.getenv("PYTHONPATH")])])
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        pytest.fail(f"still running after {timeout} s: {process.communicate()[1][-2000:]}")
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)
