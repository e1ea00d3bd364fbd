"""Screens a batch in the worker that has loaded it, so that the training process need not."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.utils.data import get_worker_info

from ... import tree
from ...layouts import read_view
from .notes import NO_NOTES, Fetched, Notes, Sealed
from .options import FetchOptions
from .screen import screen


def collate_and_screen(collate: Callable[[Any], Any], options: FetchOptions, made: Any) -> Fetched:
    """The collate function for an iterable dataset that makes whole batches."""
    return sealed_in_worker(collate(made), NO_NOTES, options)


def sealed_in_worker(batch: Any, notes: Notes, options: FetchOptions) -> Fetched:
    """Whatever a worker cannot settle, it leaves to the training process, which has the plan."""
    if get_worker_info() is None or not notes.is_uneventful:
        return Fetched(batch, notes)
    # An error here comes again in the training process, and is reported there.
    with suppress(Exception):
        if not tree.is_on_host(batch):
            return Fetched(batch, notes)
        view = read_view(batch, options.layout, notes.provenance)
        if view is None:
            utterances = notes.without_layout(batch, options.row_order)
        elif view.ambiguous or view.malformed:
            return Fetched(batch, notes)
        else:
            utterances = notes.named(view, options.row_order, options.names.suffix)
        if not (options.exclude and any(map(options.exclude.may_name, utterances or notes.loaded))):
            return Fetched(
                batch, Sealed(notes, screen(batch, view), utterances.sealed(), options.layout)
            )
    return Fetched(batch, notes)
