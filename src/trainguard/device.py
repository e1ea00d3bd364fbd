"""Brings numbers back from the device: in one blocking read, or later and without waiting."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Union

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Values = list[NDArray[np.float64]]
# A verdict that has been read, or one that is still on the device.
Flag = Union[bool, Tensor]

# A device's own launch queue holds far fewer steps, so this bounds memory without ever blocking.
_MOST_IN_FLIGHT = 256
_HOST = torch.device("cpu")


def to_device_of(tensor: Tensor, other: Tensor) -> Tensor:
    """On the other's device. Only a copy to the host has to wait."""
    device = other.device
    return tensor if tensor.device == device else tensor.to(device, non_blocking=not other.is_cpu)


def is_finite(tensor: Tensor) -> Tensor:
    # Two kernels, where `torch.isfinite` launches four.
    return tensor.abs() < float("inf")


def all_of(flags: Iterable[Flag]) -> Flag:
    return _combine(flags, torch.logical_and, neutral=True)


def any_of(flags: Iterable[Flag]) -> Flag:
    return _combine(flags, torch.logical_or, neutral=False)


def _combine(flags: Iterable[Flag], operation: Callable[..., Tensor], neutral: bool) -> Flag:
    result: Flag = neutral
    for flag in flags:
        if isinstance(flag, Tensor):
            result = (
                operation(result, to_device_of(flag, result))
                if isinstance(result, Tensor)
                else flag
            )
        elif flag != neutral:
            return flag
    return result


class PendingCopy:
    """Some tensors on their way to the host, packed into one copy for each device."""

    def __init__(self, tensors: Sequence[Tensor], wait: bool) -> None:
        self._shapes = [(tensor.device, tensor.shape) for tensor in tensors]
        self._copies: dict[torch.device, Tensor] = {}
        self._events: list[Any] = []
        parts: dict[torch.device, list[Tensor]] = {}
        with torch.no_grad():
            for tensor, (device, shape) in zip(tensors, self._shapes):
                parts.setdefault(device, []).append(tensor if len(shape) == 1 else tensor.flatten())
            for device, flat in parts.items():
                self._send(_pack(flat, device), device, wait)

    def _send(self, packed: Tensor, device: torch.device, wait: bool) -> None:
        # A non-blocking copy lands in pinned memory, and an event tells when.
        signals = device.type in ("cuda", "xpu")
        later = not wait and (signals or packed.is_meta)
        self._copies[device] = packed.to(_HOST, non_blocking=later)
        if later and signals:
            self._events.append(getattr(torch, device.type).current_stream(device).record_event())

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def open(self) -> Values:
        for event in self._events:
            if not event.query():
                event.synchronize()
        rest = {device: copy.numpy() for device, copy in self._copies.items()}
        values = []
        for device, shape in self._shapes:
            size = shape.numel()
            values.append(rest[device][:size].reshape(shape))
            rest[device] = rest[device][size:]
        return values


def _pack(flat: list[Tensor], device: torch.device) -> Tensor:
    if len(flat) == 1 and flat[0].dtype == torch.float32 and not flat[0].requires_grad:
        return flat[0]
    # float64 holds token ids exactly; Apple's devices lack it.
    dtype = torch.float32 if device.type == "mps" else torch.float64
    return torch.cat(flat, out=torch.empty(0, dtype=dtype, device=device))


class HostQueue:
    def __init__(self) -> None:
        self._in_flight: deque[tuple[PendingCopy, Callable[[Values], object]]] = deque()

    def read(self, tensors: Sequence[Tensor]) -> Values:
        """The one intended blocking read. Earlier verdicts are delivered first."""
        parcel = PendingCopy(tensors, wait=True)
        self.deliver(wait=True)
        return parcel.open()

    def send(self, tensors: Sequence[Tensor], receive: Callable[[Values], object]) -> None:
        self._in_flight.append((PendingCopy(tensors, wait=False), receive))

    def deliver(self, wait: bool = False) -> None:
        """Hand over, in order, what has arrived; with `wait`, everything."""
        queue = self._in_flight
        while queue and (wait or len(queue) > _MOST_IN_FLIGHT or queue[0][0].has_arrived()):
            parcel, receive = queue.popleft()
            receive(parcel.open())
