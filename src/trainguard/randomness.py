"""The state of the random streams that a forward pass may draw from."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

# The Mersenne Twister's 624 words and its position.
_TWISTER_BYTES = 625 * 4
_last_numpy: tuple[bytes, Any] = (b"", None)


def _numpy_state(quick: bool) -> Any:
    """NumPy's own copy takes 50 times as long as seeing that nothing has been drawn."""
    global _last_numpy
    generator = np.random.get_bit_generator() if hasattr(np.random, "get_bit_generator") else None
    if not quick or type(generator) is not np.random.MT19937:
        return np.random.get_state()
    raw = ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
    if raw != _last_numpy[0]:
        _last_numpy = raw, np.random.get_state()
    return _last_numpy[1]


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    cpu: torch.Tensor
    # The current device only: asking about the others would open a context on each.
    cuda: torch.Tensor | None

    @classmethod
    def capture(cls, quick: bool = False) -> RandomState:
        """`quick` is for every step: it may miss that NumPy used a normal value it had spare."""
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(random.getstate(), _numpy_state(quick), torch.get_rng_state(), cuda)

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
