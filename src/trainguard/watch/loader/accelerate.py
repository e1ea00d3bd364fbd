"""Guards the loaders of Fabric, and of Accelerate before or after its `prepare`.

The guard goes inside their loader, around the DataLoader that this one reads from. There a batch
is still on the host, and Accelerate still knows which batch is the last.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ...compat.devices import world_size
from ...patching import CodePatch, Patch, SharedPatches
from .feed import Feed, LoaderOptions, LoaderParts
from .loader import feed_of, guard_loader

_DISPATCHER = "DataLoaderDispatcher"


def guard_any_loader(loader: Any, parts: LoaderParts, options: LoaderOptions) -> Any:
    if "accelerate" in sys.modules:
        _stand_ins.acquire(id(parts))
    if type(loader).__name__ == "_FabricDataLoader" and "_dataloader" in vars(loader):
        loader._dataloader = guard_loader(loader._dataloader, parts, options, passing=True)
        return loader
    if not _can_guard_inside(loader):
        dispatches = type(loader).__name__ == _DISPATCHER
        return guard_loader(loader, parts, options._replace(is_collective=dispatches))
    keep_whole = functools.partial(_keep_last_whole, weakref.ref(loader))
    options = options._replace(is_read_ahead=True, on_last_left_out=keep_whole)
    loader.base_dataloader = guard_loader(loader.base_dataloader, parts, options, passing=True)
    return loader


def _keep_last_whole(reference: weakref.ref[Any]) -> None:
    """`gather_for_metrics` would cut the batch before it to the size of the one that was lost."""
    if (loader := reference()) is not None:
        loader.remainder = -1


def is_guarded(loader: Any) -> bool:
    return _feed_within(loader) is not None


def _feed_within(loader: Any) -> Feed | None:
    return feed_of(loader) or feed_of(getattr(loader, "__dict__", {}).get("base_dataloader"))


def release(parts: LoaderParts) -> None:
    _stand_ins.release(id(parts))


def _can_guard_inside(loader: Any) -> bool:
    # A dispatcher reads on one rank for all, and cuts equal shares, so it can lose no row inside.
    kind = type(loader).__name__
    is_whole = kind == "DataLoaderShard" or (kind == _DISPATCHER and world_size() == 1)
    return is_whole and "base_dataloader" in vars(loader)


def _guarded_like(feed: Feed | None, loader: Any) -> Any:
    return loader if feed is None else guard_any_loader(loader, feed.parts, feed.options)


def _inner(value: Any) -> Any:
    feed = feed_of(value)
    return value if feed is None else feed.loader


def _prepare(original: Callable[..., Any], accelerator: Any, *given: Any, **kwargs: Any) -> Any:
    """Accelerate shards only what is a DataLoader, and passes anything else on in silence."""
    result = original(accelerator, *map(_inner, given), **kwargs)
    if not any(map(feed_of, given)):
        return result
    guarded = tuple(map(_guarded_like, map(feed_of, given), result if given[1:] else [result]))
    return guarded if given[1:] else guarded[0]


def _prepare_loader(
    original: Callable[..., Any], accelerator: Any, data_loader: Any, *args: Any, **kwargs: Any
) -> Any:
    prepared = original(accelerator, _inner(data_loader), *args, **kwargs)
    return _guarded_like(feed_of(data_loader), prepared)


def _skip_first_batches(original: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    """It builds a new loader for the rest of an epoch."""
    feed, rest = _feed_within(dataloader), original(_inner(dataloader), num_batches)
    if feed is None:
        return rest
    unused = getattr(rest, "skip_batches", 0) if _can_guard_inside(rest) else 0
    options = feed.options._replace(is_remainder=True, unused_batches=unused)
    return guard_any_loader(rest, feed.parts, options)


@functools.cache
def _patches() -> list[Patch]:
    library = sys.modules["accelerate"]
    return [
        _method("prepare", _prepare),
        _method("prepare_data_loader", _prepare_loader),
        CodePatch(library.skip_first_batches, _skip_first_batches),
    ]


def _method(name: str, stand_in: Callable[..., Any]) -> Patch:
    """In `prepare(guard.loader(loader))`, the method is looked up before the guard is called."""
    owner = sys.modules["accelerate"].Accelerator
    # Another library may have wrapped it, and the code of a closure cannot be replaced.
    if getattr(getattr(owner, name), "__closure__", True):
        return Patch(owner, name, stand_in, runs_model=True)
    return CodePatch(getattr(owner, name), stand_in, runs_model=True)


_stand_ins = SharedPatches(_patches)
