"""ESPnet's `(ids, {"speech", "speech_lengths", "text", "text_lengths"})`, or that mapping alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..view import BatchView, Fields
from .rows import names_from_ids
from .tuples import read_four

_KEYS = ("speech", "speech_lengths", "text", "text_lengths")


def read(batch: Any, provenance: object) -> BatchView | None:
    is_pair = isinstance(batch, (tuple, list)) and len(batch) == 2
    ids, tensors = batch if is_pair else (None, batch)
    if not isinstance(tensors, Mapping) or not all(key in tensors for key in _KEYS):
        return None
    inputs, lengths, targets, counts = ((1, key) if is_pair else (key,) for key in _KEYS)
    fields = Fields(inputs, lengths, targets=targets, target_lengths=counts)
    return read_four([tensors[key] for key in _KEYS], fields, names_from_ids(ids))
