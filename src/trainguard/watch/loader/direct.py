"""`train_dl.dataset[cuts]`, with which icefall tries its largest batches before training."""

from __future__ import annotations

import functools
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from ...callers import is_called_by
from ...tree import is_cut_set
from .checked import NOTHING
from .epoch import Epoch
from .feed import Feed
from .fetch import Fetcher
from .spares import first_good

_LOADERS = ("torch", "torchdata", "lhotse", "trainguard")


def guarded_dataset(feed: Feed) -> Any:
    """A guarded loader's `dataset`. Indexed by cuts, it loads and checks as that loader does.

    It is of a subclass and shares the attributes, so the user's class and object stay as they are.
    """
    dataset = feed.loader.dataset
    with feed.parts.reporter.log.survives("stand in for a dataset"):
        stand_in: Any = object.__new__(_subclass_of(dataset.__class__))
        object.__setattr__(stand_in, "__dict__", vars(dataset))
        object.__setattr__(stand_in, "_trainguard", _Direct(feed))
        return stand_in
    return dataset


@functools.cache
def _subclass_of(kind: Any) -> type:
    class StandIn(kind):  # type: ignore[misc]
        __slots__ = ("_trainguard",)
        _trainguard: _Direct

        @property  # type: ignore[misc]
        def __class__(self) -> Any:
            return kind

        def __getitem__(self, index: Any) -> Any:
            # Another loader may be built on it, and only its own wrapper may guard that.
            is_direct = is_cut_set(index) and not is_called_by(_LOADERS)
            batch = self._trainguard.load(index) if is_direct else NOTHING
            return self._trainguard.dataset[index] if batch is NOTHING else batch

        def __eq__(self, other: object) -> Any:
            return other is self or self._trainguard.dataset == other

        def __hash__(self) -> int:
            return hash(self._trainguard.dataset)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return self._trainguard.dataset.__reduce_ex__(protocol)

    StandIn.__name__ = kind.__name__
    return StandIn


class _Direct:
    def __init__(self, feed: Feed) -> None:
        self._feed, self.dataset = feed, feed.loader.dataset
        # These batches are no part of the loader's passes, so they have a source of their own.
        self._source = feed.new_source(is_probe=True)

    def load(self, cuts: Any) -> Any:
        """`NOTHING` if the guard is off, or if neither these cuts nor any others load."""
        feed, reporter = self._feed, self._feed.parts.reporter
        if not reporter.policy.active or get_worker_info() is not None:
            return NOTHING
        fetcher = Fetcher(self.dataset, lambda batch: batch, False, feed.fetch_options())
        reporter.passes.start(self._source)
        epoch = Epoch(feed, iter([fetcher[feed.exclusion.request(cuts)]]), self._source)
        loaded = epoch.load()
        if loaded is None or loaded.checked.batch is not NOTHING:
            return loaded and epoch.hand_out(loaded)
        # The caller needs a batch, so another cut runs, and adds no gradient.
        if (spare := first_good(feed, fetcher)) is None:
            return NOTHING
        dummy = reporter.tracker.replace(loaded.info)
        return epoch.hand_out(loaded._replace(info=dummy, checked=spare))


def loads_cuts(feed: Feed) -> bool:
    """Only then does one index give a whole batch."""
    is_possible = feed.rewiring.samples_cuts and feed.parts.reporter.policy.active
    return is_possible and not isinstance(feed.loader.dataset, IterableDataset)
