"""Gives the audio gain and the blank share to a recipe's own TensorBoard writer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ...incidents.reporter import Reporter


class RecipeWriter:
    """`step` gives the number that the recipe logs its own scalars under, if it shows one."""

    def __init__(self, reporter: Reporter, step: Callable[[], object]) -> None:
        self._reporter, self._step = reporter, step
        self._writer: Any = None

    def adopt(self, arguments: Iterable[Any]) -> None:
        writers = (each for each in arguments if hasattr(type(each), "add_scalar"))
        self._writer = next(writers, self._writer)

    def __call__(self, metrics: dict[str, float]) -> None:
        step = self._step()
        step = step if isinstance(step, int) else self._reporter.tracker.step
        with self._reporter.log.survives("write to TensorBoard"):
            for name, value in metrics.items() if self._writer is not None else ():
                self._writer.add_scalar(name, value, step)
