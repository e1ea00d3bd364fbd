"""Brings what the checks need of a batch on a device to the host, in one read."""

from __future__ import annotations

from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from .. import tree
from ..device import read
from .view import InputSummary

# So many frames from the start of each row, and so many more spread over its width, are sampled.
_FIRST, _SPREAD = 16, 256


def read_fields(
    fields: Any, inputs: Tensor, batch_axis: int = 0, time_axis: int = 1
) -> tuple[Any, InputSummary | None]:
    """`fields` with its tensors on the host, and a summary of the inputs if they are not there."""
    values = fields.values() if isinstance(fields, dict) else fields
    if inputs.is_cpu and all(map(getattr, values, repeat("is_cpu"), repeat(True))):
        return fields, None
    # Floats here would be targets such as a spectrogram, of which only the shape is looked at.
    tensors = (each for _, each in tree.find_tensors(fields))
    distant = [each for each in tensors if not (each.is_cpu or each.is_floating_point())]
    summarised = not inputs.is_cpu and inputs.numel() > 0 and not inputs.is_complex()
    if not distant and not summarised:
        return fields, None
    extra, frames = [], []
    if summarised:
        inputs = inputs.detach()
        by_row = inputs.movedim((batch_axis, time_axis), (0, 1))
        while by_row.dim() > 2:
            by_row = by_row[..., 0]
        width = by_row.shape[1]
        parts = slice(_FIRST), slice(_FIRST, None, -(-width // _SPREAD))
        frames = [frame for part in parts for frame in range(width)[part]]
        extra = [inputs.amin(), inputs.amax(), torch.cat([by_row[:, part] for part in parts], 1)]
    numbers = read([*distant, *extra])
    copies = {id(old): torch.from_numpy(new).to(old.dtype) for old, new in zip(distant, numbers)}
    fields = tree.map_tensors(fields, lambda tensor: copies.get(id(tensor), tensor))
    if not summarised:
        return fields, None
    low, high, samples = numbers[len(distant) :]
    return fields, InputSummary(float(low), float(high), frames, samples)
