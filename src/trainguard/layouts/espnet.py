"""ESPnet's `(ids, {"speech", "speech_lengths", "text", "text_lengths"})`, or that mapping alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .rows import ids_in, is_float
from .tuples import read_four
from .view import BatchView, Fields

_KEYS = ("speech", "speech_lengths", "text", "text_lengths")


def _fields(*outer: int) -> Fields:
    inputs, lengths, targets, counts = ((*outer, key) for key in _KEYS)
    return Fields(inputs, lengths, targets=targets, target_lengths=counts)


_ALONE, _IN_PAIR = _fields(), _fields(1)


def read(batch: Any, provenance: object) -> BatchView | None:
    is_pair = isinstance(batch, (tuple, list)) and len(batch) == 2
    ids, tensors = batch if is_pair else (None, batch)
    if not isinstance(tensors, Mapping) or not all(map(tensors.__contains__, _KEYS)):
        return None
    view = read_four([tensors[key] for key in _KEYS], _IN_PAIR if is_pair else _ALONE, ids_in(ids))
    if view is not None and is_float(tensors.get("spembs")):
        view.other_inputs = ((*view.fields.inputs[:-1], "spembs"),)
    return view
