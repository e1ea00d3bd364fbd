"""The state of the random streams that a forward pass may draw from."""

from __future__ import annotations

import ctypes
import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from .compat.devices import accelerator_in_use, random_state_lent
from .device import by_portable_name, module_of, portable_name


class _NumpyState:
    """`np.random.get_state` copies 624 numbers one by one, and most steps draw nothing from it."""

    # The key of a Mersenne Twister, and the position within it.
    _BYTES = 625 * 4

    def __init__(self) -> None:
        self._generator: Any = None
        self._memory: Any = None
        self._seen: tuple[bytes, Any] = b"", None

    def __call__(self) -> Any:
        generator = np.random.mtrand._rand._bit_generator
        if generator is not self._generator:
            if type(generator) is not np.random.MT19937:
                return np.random.get_state()
            address = generator.ctypes.state_address
            self._memory = (ctypes.c_char * self._BYTES).from_address(address)
            self._generator = generator
        content, (seen, state) = self._memory.raw, self._seen
        # Drawing a cached Gaussian leaves the generator as it is, so with one it is asked anew.
        if content != seen or state[3]:
            state = np.random.get_state()
            self._seen = content, state
        return state


_numpy_state = _NumpyState()


class Training:
    # The thread of the latest guarded call.
    thread = threading.main_thread().ident


def draws_undone(devices: Iterable[torch.device] | None = None) -> AbstractContextManager[None]:
    """For loading once more. On a prefetcher's thread, that would undo training's draws too."""
    is_beside = threading.get_ident() != Training.thread and get_worker_info() is None
    return nullcontext() if is_beside else RandomState.capture(devices).borrowed()


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    cpu: torch.Tensor
    # The state of each accelerator, by its `portable_name`.
    devices: dict[str, torch.Tensor]

    @classmethod
    def capture(cls, devices: Iterable[torch.device] | None = None) -> RandomState:
        """Where the model's `devices` are not known, the current accelerator is taken."""
        states = {}
        for device in accelerator_in_use() if devices is None else devices:
            module = module_of(device)
            if hasattr(module, "get_rng_state"):
                states[portable_name(device)] = module.get_rng_state(device)
        return cls(random.getstate(), _numpy_state(), torch.get_rng_state(), states)

    def restore(self) -> None:
        self._restore_host()
        for device, state in self._present().items():
            module_of(device).set_rng_state(state, device)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Run with this state, then put back the one that was there."""
        with ExitStack() as stack:
            stack.callback(RandomState.capture(())._restore_host)
            self._restore_host()
            for device, state in self._present().items():
                stack.enter_context(random_state_lent(device, state))
            yield

    def _restore_host(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)

    def _present(self) -> dict[torch.device, torch.Tensor]:
        """A dump may come from a machine with other devices."""
        pairs = ((by_portable_name(name), state) for name, state in self.devices.items())
        return {device: state for device, state in pairs if device is not None}
