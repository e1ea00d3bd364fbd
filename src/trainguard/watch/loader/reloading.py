"""Loads items once more, and leaves the dataset and the collate function as they were."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from ...compat.loaders import show_worker_dataset
from ...effects.habits import Habits
from ...explain.side_effects import SideEffects
from ...failures import is_fatal, unless_fatal
from ...incidents.text import describe_error
from ...randomness import draws_undone

Result = TypeVar("Result")


def reloading(loader: Any, load: Callable[[], Result], inits: bool = False) -> Result:
    """A loader with workers gets one for this too.

    A file that its dataset opened in the training process would be shared by all later workers,
    which would then read each other's data. With `inits`, that worker runs the `worker_init_fn`,
    which may be slow, and without which a dataset may lack its files or its noise.
    """
    with draws_undone():
        if getattr(loader, "num_workers", 0):
            context = loader.multiprocessing_context or multiprocessing
            if context.get_start_method() != "fork":
                raise LookupError("a worker that is not forked takes too long to start")
            tasks: Any = [partial(_in_worker, loader, load, inits)]
            # The worker's seed is drawn from a copy of the stream that training draws from.
            own = torch.Generator().set_state(torch.get_rng_state())
            options: Any = {"multiprocessing_context": "fork", "generator": own}
            ((result, error),) = DataLoader(tasks, None, num_workers=1, collate_fn=_call, **options)
            if error is not None:
                raise LookupError(error)
            return result  # type: ignore[no-any-return]
        roots = {name: getattr(loader, name, None) for name in ("dataset", "collate_fn")}
        effects = SideEffects(roots, (), Habits(), None, weights=False)
        try:
            return load()
        finally:
            effects.undo()


def _in_worker(loader: Any, load: Callable[[], Any], inits: bool) -> tuple[Any, str | None]:
    """An error goes back as text. One that torch raised again would keep its callers alive."""
    show_worker_dataset(loader.dataset)
    if inits and loader.worker_init_fn is not None:
        unless_fatal(loader.worker_init_fn, 0)
    try:
        return load(), None
    except Exception as error:
        if is_fatal(error):
            raise
        return None, describe_error(error)


def _call(load: Any) -> Any:
    return load()
