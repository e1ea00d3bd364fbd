"""Measures the memory that a piece of a test takes on the device."""

import gc

import torch

from ..helpers import DEVICE


def measure_peak():
    """Return a function that gives the most memory taken since this call, in bytes."""
    module = getattr(torch, DEVICE)
    # An earlier test's tensors must not be freed during the measurement, which would lower it.
    gc.collect()
    before = module.memory_allocated()
    module.reset_peak_memory_stats()
    return lambda: module.max_memory_allocated() - before
