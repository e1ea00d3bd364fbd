"""The state of the random streams that a forward pass may draw from."""

from __future__ import annotations

import pickle
import random
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from . import compat
from .device import by_portable_name, module_of, portable_name

HOST_STREAMS = frozenset(("python", "numpy"))
_FIRST_CALLS, _LOOK_EVERY = 32, 50


class RandomState(NamedTuple):
    # Each of these two is `None` if the code that is to be run again does not draw from it.
    python: Any
    numpy: Any
    cpu: torch.Tensor
    # The state of each accelerator, by its `portable_name`.
    devices: dict[str, torch.Tensor]

    @classmethod
    def capture(
        cls, devices: Iterable[torch.device] | None = None, streams: Container[str] = HOST_STREAMS
    ) -> RandomState:
        """Where the model's `devices` are not known, the current accelerator is taken."""
        states = {
            portable_name(device): module.get_rng_state(device)
            for device in (compat.accelerator_in_use() if devices is None else devices)
            if hasattr(module := module_of(device), "get_rng_state")
        }
        python = random.getstate() if "python" in streams else None
        numpy = np.random.get_state() if "numpy" in streams else None
        return cls(python, numpy, torch.get_rng_state(), states)

    def completed(self) -> RandomState:
        """With each stream that was left out as it is now."""
        python, numpy = self.python or random.getstate(), self.numpy or np.random.get_state()
        return self._replace(python=python, numpy=numpy)

    def restore(self) -> None:
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy is not None:
            np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        for device, state in self._present().items():
            module_of(device).set_rng_state(state, device)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Run with this state, then put back the one that was there."""
        present = RandomState.capture(self._present())
        self.restore()
        try:
            yield
        finally:
            present.restore()

    def _present(self) -> dict[torch.device, torch.Tensor]:
        """A dump may come from a machine with other devices."""
        pairs = ((by_portable_name(name), state) for name, state in self.devices.items())
        return {device: state for device, state in pairs if device is not None}


class StreamsInUse:
    """Copying Python's and NumPy's states is slow, so this learns if a function draws from them."""

    def __init__(self) -> None:
        self._used: frozenset[str] = frozenset()
        self._calls = 0

    def before_call(self) -> frozenset[str]:
        """The streams to capture. All are, in the first calls and now and then after them."""
        self._calls += 1
        looks = self._calls <= _FIRST_CALLS or not self._calls % _LOOK_EVERY
        return HOST_STREAMS if looks else self._used

    def after_call(self, before: RandomState) -> None:
        if before.python and "python" not in self._used and before.python != random.getstate():
            self._used |= {"python"}
        if before.numpy and "numpy" not in self._used:
            same = pickle.dumps(before.numpy) == pickle.dumps(np.random.get_state())
            self._used |= set() if same else {"numpy"}
