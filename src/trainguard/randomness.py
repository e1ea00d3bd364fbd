"""The state of the random streams that a forward pass may draw from."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    cpu: torch.Tensor
    # Only the current GPU's state is kept, since asking another GPU would open a context on it.
    cuda: torch.Tensor | None

    @classmethod
    def capture(cls) -> RandomState:
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.cuda is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(self.cuda)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Run with this state, then put back the one that was there."""
        present = RandomState.capture()
        self.restore()
        try:
            yield
        finally:
            present.restore()
