"""Copies numbers from the device to the host: in one blocking read, or later without waiting."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Union

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# For each tensor, what its `tolist` gives. Whole numbers come from a device as floats.
Values = list[Any]
# An answer that the host knows, or a boolean tensor with no axes that is still on the device.
Flag = Union[bool, Tensor]
# It gets the values, and whether the training loop is the caller, so that the model may be run.
Receiver = Callable[[list[Values], bool], object]

# A device's own launch queue holds far fewer steps, so this bounds memory without ever blocking.
_MOST_PENDING = 256
_HOST = torch.device("cpu")


def to_device_of(tensor: Tensor, other: Tensor) -> Tensor:
    """`tensor` on the device of `other`. Only a copy to the host has to wait."""
    device = other.device
    return tensor if tensor.device == device else tensor.to(device, non_blocking=not other.is_cpu)


def as_array(tensor: Tensor) -> NDArray[Any]:
    """It shares the memory of a tensor on the host, unless that is bfloat16, which NumPy lacks."""
    tensor = (tensor.detach() if tensor.requires_grad else tensor).cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def module_of(device: torch.device) -> Any:
    """torch's module for that kind of device, such as `torch.cuda`, if it is there to be used."""
    module: Any = getattr(torch, device.type, None)
    usable = device.type != "cpu" and hasattr(module, "is_available") and module.is_available()
    return module if usable else None


def has_streams(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "current_stream")


def portable_name(device: torch.device) -> str:
    """The current device goes without its index, so that rank 3's dump can be replayed alone."""
    current = getattr(module_of(device), "current_device", None)
    return device.type if current is None or device.index in (None, current()) else str(device)


def by_portable_name(name: str) -> torch.device | None:
    """That device, or else the current one of its kind, or `None` if this machine has neither."""
    kind = name.partition(":")[0]
    device = torch.device(name) if hasattr(torch, kind) else _HOST
    module = module_of(device)
    if module is None:
        return None
    return (
        device if not device.index or device.index < module.device_count() else torch.device(kind)
    )


def all_of(flags: Iterable[Any]) -> Flag:
    return _combine(flags, torch.logical_and, neutral=True)


def any_of(flags: Iterable[Any]) -> Flag:
    return _combine(flags, torch.logical_or, neutral=False)


def negate(flag: Any) -> Flag:
    return ~flag if isinstance(flag, Tensor) else not flag


def fails_or(holds: Any, flag: Any) -> Flag:
    """`not holds or flag`, in one op if both are on the device."""
    if isinstance(holds, Tensor) and isinstance(flag, Tensor):
        return holds <= to_device_of(flag, holds)
    if isinstance(holds, Tensor) or isinstance(flag, Tensor):
        return any_of([negate(holds), flag])
    return not holds or bool(flag)


# These four take a tensor, or the host's copy of it.


def number(value: Any) -> Any:
    """A tensor as it is, or the one number of a list."""
    return value[0] if isinstance(value, list) else value


def sum_of(values: Any) -> Any:
    return values.sum() if isinstance(values, Tensor) else sum(values)


def any_row(flags: Any) -> Flag:
    return flags.any() if isinstance(flags, Tensor) else any(flags)


def any_nan(values: Any) -> Flag:
    return (values != values).any() if isinstance(values, Tensor) else any(map(math.isnan, values))


def _combine(flags: Iterable[Any], operation: Callable[..., Tensor], neutral: bool) -> Flag:
    result: Flag = neutral
    for flag in flags:
        if not isinstance(flag, Tensor):
            if bool(flag) != neutral:
                return not neutral
        elif isinstance(result, Tensor):
            result = operation(result, to_device_of(flag, result))
        else:
            result = flag
    return result


class PendingCopy:
    """Groups of tensors on their way to the host, packed into one copy for each device."""

    def __init__(self, groups: Sequence[Sequence[Tensor]], wait: bool) -> None:
        self._copies: dict[torch.device, Tensor] = {}
        self._events: list[Any] = []
        # What is on the host already. `values` fills in the rest.
        self.groups: list[Values] = []
        # For each tensor that is on a device: its place in the groups, its device and its shape.
        self.places: list[tuple[Values, int, torch.device, torch.Size]] = []
        parts: dict[torch.device, list[Tensor]] = {}
        for group in groups:
            values: Values = []
            for tensor in group:
                if not tensor.is_cpu:
                    device = tensor.device
                    parts.setdefault(device, []).append(tensor)
                    self.places.append((values, len(values), device, tensor.shape))
                values.append(tensor.tolist() if tensor.is_cpu else None)
            self.groups.append(values)
        for device, tensors in parts.items():
            # A non-blocking copy lands in pinned memory, and an event tells when.
            later = not wait and has_streams(device)
            self._copies[device] = _pack(tensors, device).to(_HOST, non_blocking=later)
            if later:
                self._events.append(
                    getattr(torch, device.type).current_stream(device).record_event()
                )

    def has_arrived(self) -> bool:
        return not self._events or all(event.query() for event in self._events)

    def values(self, as_arrays: bool = False) -> list[Values]:
        """With `as_arrays`, what comes from a device is left as NumPy's array."""
        for event in self._events:
            if not event.query():
                event.synchronize()
        starts = dict.fromkeys(self._copies, 0)
        arrays = dict(zip(self._copies, map(Tensor.numpy, self._copies.values())))
        for values, index, device, shape in self.places:
            start, starts[device] = starts[device], starts[device] + shape.numel()
            array = arrays[device][start : starts[device]].reshape(shape)
            values[index] = array if as_arrays else array.tolist()
        return self.groups


def _pack(tensors: list[Tensor], device: torch.device) -> Tensor:
    first, *others = tensors
    if not (others or first.requires_grad) and first.dim() == 1 and first.dtype == torch.float32:
        return first
    # float64 holds token ids exactly, but Apple's devices lack it.
    dtype = torch.float32 if device.type == "mps" else torch.float64
    with torch.no_grad():
        flat = [tensor if tensor.dim() == 1 else tensor.flatten() for tensor in tensors]
        return torch.cat(flat, out=torch.empty(0, dtype=dtype, device=device))


def read(tensors: Sequence[Tensor]) -> list[NDArray[np.float64]]:
    """A blocking read outside the queue, into arrays."""
    (values,) = PendingCopy([tensors], wait=True).values(as_arrays=True)
    return [np.asarray(each, float).reshape(tensor.shape) for each, tensor in zip(values, tensors)]


def read_lists(tensors: Sequence[Tensor]) -> Values:
    """A blocking read outside the queue, in the form that the queue gives."""
    return PendingCopy([tensors], wait=True).values()[0]


class HostQueue:
    """Hands copies to their receivers in the order in which they were sent."""

    def __init__(self) -> None:
        self.pending: deque[tuple[PendingCopy, Receiver]] = deque()

    def read(self, groups: Sequence[Sequence[Tensor]]) -> list[Values]:
        """The blocking read of a clean step. Earlier copies are delivered first."""
        copy = PendingCopy(groups, wait=True)
        if self.pending:
            self.deliver(wait=True, in_loop=True)
        return copy.values() if copy.places else copy.groups

    def send(self, groups: Sequence[Sequence[Tensor]], receive: Receiver) -> None:
        self.pending.append((PendingCopy(groups, wait=False), receive))

    def deliver(self, wait: bool = False, in_loop: bool = False) -> None:
        """Hand over what has arrived, or with `wait` everything."""
        queue = self.pending
        while queue and (wait or len(queue) > _MOST_PENDING or queue[0][0].has_arrived()):
            copy, receive = queue.popleft()
            receive(copy.values(), in_loop)
