"""Turns a batch into JSON and a list of tensors, and back, without pickling any object."""

from __future__ import annotations

import sys
from collections import namedtuple
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import tree
from ..device import by_portable_name, portable_name
from .record import UsageError


def encode(value: Any, store: list[Tensor], root: bool = False) -> Any:
    """A plain value as it is; anything else as `[kind, content, ...]`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Tensor):
        # A view would drag its whole storage into the file.
        store.append(value.detach().to("cpu", copy=True))
        return ["tensor", len(store) - 1, portable_name(value.device)]
    if isinstance(value, bytes):
        return ["bytes", encode(np.frombuffer(value, np.uint8), store)]
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biufc":
            return encode(value.tolist(), store)
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return ["array", encode(raw, store), value.dtype.str, list(value.shape)]
    if tree.is_cut_set(value):
        return ["cuts", encode(list(value), store)]
    if tree.is_cut(value):
        return ["cut", encode(value.to_dict(), store)]
    items = tree.children(value, root)
    if items is None:
        return f"<{type(value).__name__}, not saved>"
    if isinstance(value, (list, tuple)):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, [encode(item, store) for item in value], getattr(value, "_fields", None)]
    pairs = [[encode(key, store), encode(item, store)] for key, item in items]
    return ["mapping" if isinstance(value, Mapping) else "object", pairs, type(value).__name__]


def decode(value: Any, store: list[Tensor], live: bool) -> Any:
    """With `live`, cuts are built and tensors return to their device; else nothing is imported.

    No class is ever looked up by a name in the file, so users' own types come back as look-alikes.
    """
    if not isinstance(value, list):
        return value
    kind, content, *extra = value
    if kind == "tensor":
        device = by_portable_name(extra[0]) if live else None
        return store[content] if device is None else store[content].to(device)
    if kind in ("list", "tuple"):
        items = [decode(item, store, live) for item in content]
        if extra[0]:
            return namedtuple("Batch", extra[0], rename=True)(*items)
        return items if kind == "list" else tuple(items)
    if kind in ("mapping", "object"):
        fields = {decode(key, store, live): decode(item, store, live) for key, item in content}
        if kind == "object":
            return SimpleNamespace(**fields)
        if live and extra[0] == "BatchFeature" and "transformers" in sys.modules:
            return sys.modules["transformers"].BatchFeature(fields)
        return fields
    inner = decode(content, store, live)
    if kind == "array":
        return np.frombuffer(inner.numpy().tobytes(), extra[0]).reshape(extra[1]).copy()
    if kind == "bytes":
        return inner.tobytes()
    if not live:
        return inner
    try:
        from lhotse import CutSet
    except ImportError as error:
        raise UsageError("This batch holds lhotse cuts. Install lhotse to replay it.") from error
    return CutSet.from_cuts(inner) if kind == "cuts" else next(iter(CutSet.from_dicts([inner])))
