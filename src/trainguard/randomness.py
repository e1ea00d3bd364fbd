"""The state of the random streams that a forward pass may draw from."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from . import compat
from .device import by_portable_name, module_of, portable_name


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    cpu: torch.Tensor
    # The state of each accelerator, by its `portable_name`.
    devices: dict[str, torch.Tensor]

    @classmethod
    def capture(cls, devices: Iterable[torch.device] | None = None) -> RandomState:
        """Where the model's `devices` are not known, the current accelerator is taken."""
        states = {
            portable_name(device): module.get_rng_state(device)
            for device in (compat.accelerator_in_use() if devices is None else devices)
            if hasattr(module := module_of(device), "get_rng_state")
        }
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), states)

    def restore(self) -> None:
        random.setstate(self.python)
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
