"""`train_dl.dataset[cuts]`, with which icefall tries its largest batches before training.

`train_dl.dataset` stays the user's own object, so the guard stands in front of its class's
`__getitem__`, from when the dataset is first asked of a guarded loader.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from ..patching import Patch, SharedPatches
from ..tree import is_cut_set
from .epoch import Epoch
from .feed import Feed, LoaderParts
from .fetch import Fetcher
from .guard import NOTHING, Checked
from .replacement import Loaded

_MOST_TRIED = 8
# These call the dataset on behalf of a loader, guarded or not.
_LOADERS = ("trainguard.", "torch.utils.data.", "lhotse.dataset.iterable_dataset")


class DirectLoading:
    def __init__(self, feed: Feed) -> None:
        # These batches are no part of the loader's passes, so they have a source of their own.
        self._feed, self._source = feed, feed.new_source()
        kind: Any = type(feed.loader.dataset)
        stand_in = _stand_in_for(kind)
        stand_in.acquire(id(self))
        self.stop = weakref.finalize(self, stand_in.release, id(self))

    def watch(self) -> None:
        _watched[id(self._feed.loader.dataset)] = self
        # The caller may let go of the guarded loader before it uses the dataset.
        self._feed.parts.direct[:] = [self]

    @property
    def is_active(self) -> bool:
        return self._feed.parts.reporter.policy.active and get_worker_info() is None

    def load(self, cuts: Any) -> Any:
        """`NOTHING` if neither these cuts nor any others load."""
        feed, tracker = self._feed, self._feed.parts.reporter.tracker
        fetcher = Fetcher(feed.loader.dataset, lambda batch: batch, False, feed.fetch_options())
        tracker.start_pass(self._source)
        epoch = Epoch(feed, iter([fetcher[feed.exclusion.request(cuts)]]), self._source)
        loaded = epoch.load()
        if loaded is None or loaded.checked.batch is not NOTHING:
            return loaded and epoch.hand_out(loaded)
        # The caller needs a batch, so another cut runs, and adds no gradient.
        for cut in feed.manifests.first_cuts(_MOST_TRIED):
            batch, notes = fetcher[feed.exclusion.request(cuts.from_cuts([cut]))]
            if not notes.nothing_left:
                dummy = tracker.replace(loaded.info, dummy=True)
                return epoch.hand_out(Loaded(dummy, Checked(batch, ())))
        return NOTHING


def loads_cuts(feed: Feed) -> bool:
    """Only then does one index give a whole batch."""
    if not feed.rewiring.is_possible or feed.loader.batch_sampler is not None:
        return False
    is_lhotses = (
        kind.__module__.startswith("lhotse.") for kind in type(feed.loader.sampler).__mro__
    )
    return any(is_lhotses) and feed.parts.reporter.policy.active


def release(parts: LoaderParts) -> None:
    for each in list(_watched.values()):
        if each._feed.parts is parts:
            each.stop()
    parts.direct.clear()


_watched: weakref.WeakValueDictionary[int, DirectLoading] = weakref.WeakValueDictionary()


@functools.cache
def _stand_in_for(kind: Any) -> SharedPatches:
    def getitem(original: Callable[..., Any], dataset: Any, index: Any) -> Any:
        direct = _watched.get(id(dataset)) if type(dataset) is kind else None
        if direct is not None and direct.is_active and is_cut_set(index):
            caller = str(sys._getframe(2).f_globals.get("__name__"))
            batch = NOTHING if caller.startswith(_LOADERS) else direct.load(index)
            if batch is not NOTHING:
                return batch
        return original(dataset, index)

    patch = Patch(kind, "__getitem__", getitem, runs_model=True)
    return SharedPatches(lambda: [patch])
