"""Loads items once more, and leaves the dataset and the collate function as they were."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from ...effects.habits import Habits
from ...explain.side_effects import SideEffects
from ...randomness import RandomState

Result = TypeVar("Result")


def reloading(loader: Any, load: Callable[[], Result]) -> Result:
    """A loader with workers gets one for this too.

    A file that its dataset opened in the training process would be shared by all later workers,
    which would then read each other's data.
    """
    with RandomState.capture().borrowed():
        if getattr(loader, "num_workers", 0):
            context = loader.multiprocessing_context or multiprocessing
            if context.get_start_method() != "fork":
                raise LookupError("a worker that is not forked takes too long to start")
            tasks: Any = [load]
            (result,) = DataLoader(
                tasks, None, num_workers=1, collate_fn=_call, multiprocessing_context="fork"
            )
            return result  # type: ignore[no-any-return]
        roots = {name: getattr(loader, name, None) for name in ("dataset", "collate_fn")}
        effects = SideEffects(roots, (), Habits(), None, weights=False)
        try:
            return load()
        finally:
            effects.undo()


def _call(load: Any) -> Any:
    return load()
