"""WeNet's mapping of `keys`, `feats` and `target`, with the lengths of both."""

from __future__ import annotations

from typing import Any

from .rows import ids_in
from .tuples import read_four
from .view import BatchView, Fields

_KEYS = ("feats", "feats_lengths", "target", "target_lengths")
_FIELDS = Fields(("feats",), ("feats_lengths",), targets=("target",), target_lengths=_KEYS[3:])
# Each of these has an entry for each row. Any other field may be one that no repair could keep.
_ALL_KEYS = frozenset([*_KEYS, "keys", "pcm", "pcm_length", "langs", "tasks", "speaker"])


def read(batch: Any, provenance: object) -> BatchView | None:
    if not (all(map(batch.__contains__, _KEYS)) and _ALL_KEYS.issuperset(batch)):
        return None
    return read_four([batch[key] for key in _KEYS], _FIELDS, ids_in(batch.get("keys")))
