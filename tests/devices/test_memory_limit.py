"""Out of memory against a real limit of the allocator."""

import contextlib
import gc

import pytest
import torch
from torch import nn

from ..helpers import DEVICE, accelerated, batch_of, compute_loss, net, same, seen, state, train
from .memory import measure_peak

pytestmark = accelerated
# CUDA's allocator takes memory in blocks of 2 to 20 MiB, so there the activations must be larger.
WIDTH = 256 if DEVICE == "sim" else 2**15
DATA = [batch_of(0), batch_of(1, (24, 400, 16, 12)), batch_of(2)]


class Repeat(nn.Module):
    """Many activations, and almost no weights."""

    def __init__(self):
        super().__init__()
        self.scales = nn.Parameter(torch.ones(12))

    def forward(self, x):
        wide = x.repeat(1, 1, WIDTH // 8)
        for scale in self.scales:
            wide = (wide * scale).tanh()
        return wide.unflatten(2, (-1, 8)).mean(2)


@contextlib.contextmanager
def limited(size):
    # Garbage that was freed later would leave more room than `size`.
    gc.collect()
    if DEVICE == "sim":
        from ..simulated import memory_limited

        with memory_limited(torch.sim.memory_allocated() + size):
            yield
        return
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def run(guard, loss=compute_loss):
    return state(*train(DATA, guard, net(middle=Repeat()), loss=loss))


@pytest.fixture
def expected():
    """The weights, and the most memory that the run took: in all, and in a forward pass."""
    peak, forward = measure_peak(), []

    def loss(model, batch):
        value = compute_loss(model, batch)
        forward.append(peak())
        return value

    return run(None, loss), peak(), forward[1]


@pytest.mark.parametrize("when", ["forward", pytest.param("backward", marks=pytest.mark.on("sim"))])
def test_the_weights_are_those_of_a_run_that_had_the_memory(make_guard, expected, when):
    weights, peak, forward = expected
    guard = make_guard(overrides={"out-of-memory": "repair"})
    with limited(int(0.6 * forward) if when == "forward" else (forward + peak) // 2):
        with pytest.raises(torch.cuda.OutOfMemoryError):
            run(None)
        actual = run(guard)
    assert same(actual, weights) and seen(guard) == [("out-of-memory", "repaired")]
    assert ("in the backward pass" in guard.incidents[0].message) == (when == "backward")


def test_if_no_layer_fits_the_long_row_is_dropped(make_guard, expected):
    guard = make_guard(overrides={"out-of-memory": "repair"})
    with limited(expected[1] // 10):
        run(guard)
    assert seen(guard) == [("out-of-memory", "dropped", "batch 2 row 1")]
