"""Keeps the last good batch, to take the place of one that is lost."""

from __future__ import annotations

from typing import Any

from .. import tree
from ..incidents.log import Log
from .guard import Checked


class LastGoodBatch:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._kept: Checked | None = None

    def __bool__(self) -> bool:
        return self._kept is not None

    def keep(self, checked: Checked, copy: bool) -> None:
        """`copy` is for a batch that will train again, since a forward pass may change it."""
        self._kept = checked._replace(batch=self._copied(checked.batch)) if copy else checked

    def take(self) -> Checked:
        if self._kept is None:
            raise LookupError("no good batch has been kept")
        return self._kept._replace(batch=self._copied(self._kept.batch))

    def _copied(self, batch: Any) -> Any:
        with self._log.survives("keep a copy of a batch"):
            return tree.clone(batch)
        return batch


class LastGoodArguments:
    """The last good batches of the loss function that trained last, by their argument."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._function: int | None = None
        self._batches: dict[tree.Path, LastGoodBatch] = {}

    def of(self, function: object, path: tree.Path) -> LastGoodBatch:
        """Another function, or another argument, may take batches of another kind."""
        kept = self._batches.get(path) if id(function) == self._function else None
        return kept or LastGoodBatch(self._log)

    def keep(self, function: object, path: tree.Path, checked: Checked) -> None:
        if id(function) != self._function:
            self._function, self._batches = id(function), {}
        if path not in self._batches:
            self._batches[path] = LastGoodBatch(self._log)
        self._batches[path].keep(checked, copy=False)

    def forget(self) -> None:
        self._batches = {}
