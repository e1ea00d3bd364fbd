"""Lets only the last run of a validation or test step count in what Lightning has logged.

A value is logged at once, since the step may read it back, and is taken back before a rerun.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..compat.compiling import eager
from ..compat.devices import world_size
from .lightning_logs import Entry, log_replaced

# Lightning assigns new tensors to these, and changes none in place.
_STATE = ("value", "cumulated_batch_size", "has_reset")


class LoggedLoss(dict[str, Any]):
    """It shows the guard the loss of a step that has returned nothing."""


class ScoreLogs:
    """There is one for each batch, over all runs of its step."""

    def __init__(self, module: Any) -> None:
        self._module, self._results, self._log = module, module.trainer._results, module.log
        self._before = {
            key: {name: getattr(each, name) for name in _STATE if hasattr(each, name)}
            for key, each in self._results.items()
        }
        # Other ranks have matched the collective of these names once, and would not again.
        self._reduced: set[str] = set()
        self._counted: list[Entry] = []
        self._rescored: list[Entry] | None = None

    def run(self, step: Callable[[], Any]) -> Any:
        self.take_back()
        return self._run(step, self._counted, partial(self._pass_on, frozenset(self._reduced)))

    def trial(self, step: Callable[[], Any], is_rescoring: bool) -> Any:
        """It logs nothing. If it `is_rescoring`, `finish` puts its values in the others' place."""
        entries: list[Entry] = []
        result = self._run(step, entries, id)
        self._rescored = entries if is_rescoring else self._rescored
        return result

    def finish(self, result: Any) -> Any:
        if self._rescored is not None:
            self.take_back()
            reduced = frozenset(self._reduced)
            for entry in self._rescored:
                self._pass_on(reduced, entry)
        return None if isinstance(result, LoggedLoss) else result

    def _run(
        self, step: Callable[[], Any], entries: list[Entry], use: Callable[[Entry], object]
    ) -> Any:
        def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            use(Entry(name, value, args, kwargs))
            # The step may go on to change the tensor in place.
            copy = value.detach().clone() if isinstance(value, Tensor) else value
            entries.append(Entry(name, copy, args, kwargs))

        with log_replaced(self._module, eager(log)):
            result = step()
        tensors = (each for each in entries if isinstance(each.value, Tensor))
        loss = next((each.value for each in tensors if "loss" in each.name.lower()), None)
        return LoggedLoss(loss=loss) if result is None and loss is not None else result

    def _pass_on(self, reduced: frozenset[str], entry: Entry) -> None:
        name, value, args, kwargs = entry
        if name not in reduced:
            self._log(name, value, *args, **kwargs)
            if kwargs.get("sync_dist") and kwargs.get("on_step") and world_size() > 1:
                self._reduced.add(name)

    def take_back(self) -> None:
        """A metric that is an object belongs to the module, and is put back with that."""
        for key, each in self._results.items() if self._counted else ():
            if each.is_tensor and each.meta.name not in self._reduced:
                if key not in self._before:
                    each.reset()
                for name, value in self._before.get(key, {}).items():
                    setattr(each, name, value)
        self._counted.clear()
