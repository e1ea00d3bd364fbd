"""`train_dl.dataset[cuts]`, with which icefall tries its largest batches before training."""

from __future__ import annotations

from typing import Any

from torch.utils.data import get_worker_info

from ...tree import is_cut_set
from .checked import NOTHING, Checked
from .epoch import Epoch
from .feed import Feed
from .fetch import Fetcher
from .rewiring import DatasetStandIn

_MOST_TRIED = 8


class GuardedDataset(DatasetStandIn):
    """A guarded loader's `dataset`. Indexed by cuts, it loads and checks as that loader does."""

    def __init__(self, feed: Feed) -> None:
        super().__init__(feed.loader.dataset)
        # These batches are no part of the loader's passes, so they have a source of their own.
        vars(self).update(_feed=feed, _source=feed.new_source())

    def __getitem__(self, index: Any) -> Any:
        is_active = self._feed.parts.reporter.policy.active and get_worker_info() is None
        batch = self._load(index) if is_active and is_cut_set(index) else NOTHING
        return self.__wrapped__[index] if batch is NOTHING else batch

    def _load(self, cuts: Any) -> Any:
        """`NOTHING` if neither these cuts nor any others load."""
        feed, tracker = self._feed, self._feed.parts.reporter.tracker
        fetcher = Fetcher(self.__wrapped__, lambda batch: batch, False, feed.fetch_options())
        tracker.start_pass(self._source)
        epoch = Epoch(feed, iter([fetcher[feed.exclusion.request(cuts)]]), self._source)
        loaded = epoch.load()
        if loaded is None or loaded.checked.batch is not NOTHING:
            return loaded and epoch.hand_out(loaded)
        # The caller needs a batch, so another cut runs, and adds no gradient.
        for cut in feed.manifests.first_cuts(_MOST_TRIED):
            batch, notes = fetcher.load(feed.exclusion.request(cuts.from_cuts([cut])))
            if not notes.nothing_left:
                dummy = tracker.replace(loaded.info, dummy=True)
                return epoch.hand_out(loaded._replace(info=dummy, checked=Checked(batch)))
        return NOTHING


def loads_cuts(feed: Feed) -> bool:
    """Only then does one index give a whole batch."""
    if not feed.rewiring.is_possible or feed.loader.batch_sampler is not None:
        return False
    is_lhotses = (
        kind.__module__.startswith("lhotse.") for kind in type(feed.loader.sampler).__mro__
    )
    return any(is_lhotses) and feed.parts.reporter.policy.active
