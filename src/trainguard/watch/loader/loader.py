"""The stand-in for a DataLoader."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from ...batch.items.names import rank_suffix
from ...compat.loaders import has_waiting_iterator, is_loader_iterator
from .direct import guarded_dataset, loads_cuts
from .epoch import Epoch
from .feed import Feed, LoaderOptions, LoaderParts

_ACCELERATE = "accelerate"


class GuardedLoader:
    """Yields checked batches. Every attribute is that of the user's loader."""

    _feed: Feed

    def __init__(self, feed: Feed) -> None:
        vars(self).update(
            _feed=feed, _has_rewired=False, _knew_accelerate=_ACCELERATE in sys.modules
        )

    def __iter__(self) -> Iterator[Any]:
        return self._start()

    def __len__(self) -> int:
        return len(self._feed.loader)

    def __bool__(self) -> bool:
        return bool(self._feed.loader)

    def __getattr__(self, name: str) -> Any:
        if name == "_feed":
            raise AttributeError(name)
        if name == "dataset" and loads_cuts(self._feed):
            if "_dataset" not in vars(self):
                vars(self)["_dataset"] = guarded_dataset(self._feed)
            return self._dataset
        return getattr(self._feed.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._feed.loader, name, value)
        if name == "_iterator" and value is None:
            self._feed.rewiring.forget_workers()

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A deep copy is not guarded, as that of a model is not."""
        return itemgetter(0), ((self._feed.loader,),)

    def _start(self, continues: Iterator[Any] | None = None) -> Iterator[Any]:
        feed, reporter = self._feed, self._feed.parts.reporter
        if not reporter.policy.active:
            # A loader that was changed in place may have kept its workers.
            plain: Iterator[Any] = iter(feed.loader)
            return Epoch(feed, plain, feed.source) if self._has_rewired else plain
        if not self._knew_accelerate and _ACCELERATE in sys.modules and rank_suffix(feed.loader):
            reporter.log.once(
                _ACCELERATE,
                "Each rank gets this loader's whole dataset. If accelerator.prepare was to shard "
                "it, import accelerate before you call guard.loader.",
            )
        if feed.rewiring.finds_workers_running():
            reporter.log.once(
                "workers",
                "This loader's persistent workers were started before trainguard wrapped it, and "
                "new ones would change the random streams. Its batches are checked, but a file "
                "that fails to load raises, and items have no names. Wrap it before its first use.",
            )
        batches = self._rewired(iter)
        if (
            isinstance(continues, Epoch)
            and continues.batches is batches
            and not continues.has_ended
        ):
            return continues
        reporter.tell_scored(feed.source)
        if feed.expects_training():
            reporter.tell_scored()
        feed.parts.load_errors.read_journals()
        with reporter.log.survives("read the other ranks' journals"):
            feed.parts.monitors.on_pass()
        reporter.passes.start(feed.source)
        return Epoch(feed, batches, feed.source)

    def _rewired(self, use: Any) -> Any:
        feed = self._feed
        if feed.rewiring.is_in_place and not self._has_rewired:
            vars(self)["_has_rewired"] = True
            if has_waiting_iterator(feed.loader):
                feed.parts.reporter.log.once(
                    "waiting iterator",
                    "This loader's state_dict() was called before trainguard wrapped it. Until its "
                    "next pass, a file that fails to load raises, and items have no names.",
                )
        feed.parts.reporter.tracker.presume(feed.source)
        with feed.rewiring.applied(feed.fetch_options()) as loader:
            return use(loader)


class GuardedIterator(GuardedLoader):
    """For a loader that is its own iterator, such as a generator or `iter(loader)`."""

    def __iter__(self) -> Iterator[Any]:
        # Some loaders, such as DALI's, start their next epoch here.
        vars(self)["_epoch"] = self._start(continues=vars(self).get("_epoch"))
        return self

    def __bool__(self) -> bool:
        """torch's iterator asks its sampler for a length, which lhotse's do not have."""
        return is_loader_iterator(self._feed.loader) or super().__bool__()

    def __next__(self) -> Any:
        if "_epoch" not in vars(self):
            iter(self)
        return next(vars(self)["_epoch"])


class _GuardedList(GuardedLoader):
    """A list of batches may be shuffled between epochs."""

    def __getitem__(self, index: Any) -> Any:
        return self._feed.loader[index]

    def __setitem__(self, index: Any, batch: Any) -> None:
        self._feed.loader[index] = batch


class _WithState(GuardedLoader):
    """Lightning looks for these methods on the class, where `__getattr__` does not put them."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        feed = self._feed
        if not (feed.rewiring.is_in_place and feed.parts.reporter.policy.active):
            return feed.loader.state_dict(*args, **kwargs)
        # Before the first pass, torchdata starts that pass to tell its state.
        return self._rewired(lambda loader: loader.state_dict(*args, **kwargs))

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._feed.loader.load_state_dict(*args, **kwargs)


class _IteratorWithState(GuardedIterator, _WithState):
    pass


class PassingLoader(GuardedLoader):
    """It passes `isinstance` for the user's loader, where a trainer would rebuild anything else."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._feed.loader.__class__

    def __getattr__(self, name: str) -> Any:
        if name == "state_dict" and hasattr(self._feed.loader, name):
            return _WithState.state_dict.__get__(self)
        return super().__getattr__(name)


def guard_loader(
    loader: Any, parts: LoaderParts, options: LoaderOptions, passing: bool = False
) -> GuardedLoader:
    if isinstance(loader, GuardedLoader):
        # Another guard's wrapper, as from an earlier run of a notebook's cell, is replaced.
        earlier = loader._feed
        loader, options = (
            earlier.loader,
            options.over(earlier.options) if earlier.parts is parts else options,
        )
    feed = Feed(loader, parts, options)
    has_state = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    if passing:
        return PassingLoader(feed)
    if isinstance(loader, (list, tuple)):
        return _GuardedList(feed)
    if isinstance(loader, Iterator):
        return (_IteratorWithState if has_state else GuardedIterator)(feed)
    return (_WithState if has_state else GuardedLoader)(feed)


def feed_of(loader: Any) -> Feed | None:
    return loader._feed if isinstance(loader, GuardedLoader) else None
