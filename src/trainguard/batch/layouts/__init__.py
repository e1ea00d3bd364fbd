"""Reads a batch of any layout into a `BatchView`. A new layout is one file and one line here."""

from __future__ import annotations

from typing import Any

from ...incidents.record import UsageError
from ..cuts.names import Provenance
from ..layout import Layout
from ..view import BatchView
from . import declared, espnet, hubert, huggingface, lhotse, speechbrain, synthesis, tuples

_KNOWN = (
    lhotse.read,
    huggingface.read,
    tuples.read,
    hubert.read,
    synthesis.read,
    espnet.read,
    speechbrain.read,
)


def read_view(
    batch: Any, layout: Layout | None, provenance: Provenance | None = None
) -> BatchView | None:
    """`None` for an unknown layout. Raises `UsageError` if only `layout` could fit and does not."""
    if layout is None:
        return _read_known(batch, provenance)
    try:
        return declared.read(batch, layout)
    except UsageError:
        # One guard may see a custom loader and a standard one.
        view = _read_known(batch, provenance)
        if view is None:
            raise
        return view


def _read_known(batch: Any, provenance: Provenance | None) -> BatchView | None:
    for read in _KNOWN:
        view = read(batch, provenance)
        if view is not None:
            return view
    return None
