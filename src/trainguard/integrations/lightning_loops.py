"""Follows Lightning's loops: which one sets a loader up, and whether a finder is running one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from ..internals import Internals
from ..patching import Patch

# Only a finder has this attribute. It is true if the `Tuner` has added that finder.
_EXITS = "_early_exit"


def is_tuning(trainer: Any) -> bool:
    """The `Tuner`'s whole `fit` is a finder's trials."""
    return any(getattr(each, _EXITS, False) for each in trainer.callbacks)


class Loops:
    def __init__(self, trainer: Any, internals: Internals) -> None:
        self._trainer, self._internals = trainer, internals
        # The trainer's stage does not tell what a loader is for, once a finder has reset them.
        self.sets_up_training = False

    def patches(self) -> list[Patch]:
        trainer = self._trainer
        loops = trainer.fit_loop, trainer.validate_loop, trainer.test_loop
        runs = [Patch(each, "run", self._run, runs_model=True) for each in loops]
        setup = Patch(trainer.fit_loop, "setup_data", self._setup_data, runs_model=True)
        return [setup, *runs] if self._has_finder() else [setup]

    def _setup_data(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.sets_up_training = True
        try:
            return original(*args, **kwargs)
        finally:
            self.sets_up_training = False

    def _run(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A finder takes all callbacks away for its trials, which must diverge or fail freely."""
        with nullcontext() if self._has_finder() else self._internals.paused():
            return original(*args, **kwargs)

    def _has_finder(self) -> bool:
        return any(hasattr(each, _EXITS) for each in self._trainer.callbacks)
