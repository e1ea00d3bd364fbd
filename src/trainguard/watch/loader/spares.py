"""Loads a good batch from the start of a dataset, for a loader that has given none to repeat."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...batch.cuts.sampled import as_sampled
from ...batch.items.names import length_of
from ...explain.batch.spoilt import is_spoilt_batch
from ...failures import unless_fatal
from ...layouts import read_view
from .checked import Checked
from .feed import Feed
from .fetch import Fetcher
from .reloading import reloading
from .samplers import batch_sampler_of

_MOST_TRIED = 8


def spare_of(feed: Feed) -> Checked | None:
    """A resumed epoch, or a rank's share of a small dev set, may hold only bad utterances."""
    fetcher = feed.rewiring.fetcher(feed.fetch_options())
    if fetcher is None:
        return None
    return unless_fatal(reloading, feed.loader, partial(first_good, feed, fetcher), True)


def first_good(feed: Feed, fetcher: Fetcher) -> Checked | None:
    """A batch of one utterance."""
    options = feed.fetch_options()
    for index in _first_indexes(feed):
        batch, notes = fetcher.load(feed.exclusion.request(index))
        if not (notes.nothing_left or is_spoilt_batch(batch, options)):
            view = read_view(batch, options.layout, notes.provenance)
            return Checked(batch, view.utterances) if view else Checked(batch)
    return None


def _first_indexes(feed: Feed) -> Iterator[Any]:
    if feed.rewiring.samples_cuts:
        yield from (as_sampled([cut]) for cut in feed.manifests.first_cuts(_MOST_TRIED))
    elif batch_sampler_of(feed.loader) is not None:
        yield from ([at] for at in range(min(length_of(feed.loader.dataset) or 0, _MOST_TRIED)))
