"""Reads a batch of any layout into a `BatchView`. A new layout is one file and one line here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from ..batch.cuts.names import Provenance
from ..batch.layout import Layout
from ..incidents.record import UsageError
from . import declared, espnet, hubert, huggingface, lhotse, speechbrain, synthesis, tuples, wenet
from .view import BatchView

Reader = Callable[[Any, "Provenance | None"], "BatchView | None"]
# Each reader comes with the containers in which its batches can be. The first that fits is taken.
_KNOWN: tuple[tuple[Any, Reader], ...] = (
    (Mapping, lhotse.read),
    (Mapping, huggingface.read),
    ((tuple, list), tuples.read),
    (Mapping, hubert.read),
    (Mapping, synthesis.read),
    (Mapping, wenet.read),
    ((tuple, list, Mapping), espnet.read),
    (object, speechbrain.read),
)


def read_view(
    batch: Any, layout: Layout | None, provenance: Provenance | None = None
) -> BatchView | None:
    """`None` for an unknown layout. Raises `UsageError` if only `layout` could fit and does not."""
    if layout is not None:
        try:
            return declared.read(batch, layout)
        except UsageError:
            # One guard may see a custom loader and a standard one.
            view = read_view(batch, None, provenance)
            if view is None:
                raise
            return view
    for read in _readers_for(type(batch)):
        view = read(batch, provenance)
        if view is not None:
            return view
    return None


def _find_readers(kind: type) -> list[Reader]:
    return [read for containers, read in _KNOWN if issubclass(kind, containers)]


_readers_for: Callable[[type], list[Reader]] = lru_cache(maxsize=64)(_find_readers)
