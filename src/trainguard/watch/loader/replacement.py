"""Keeps the last good batch, which runs as a dummy in place of a lost one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ... import tree
from ...incidents.log import Log
from ..batch_info import CallBatch
from .checked import Checked


class LastGoodBatch:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._kept: Checked | None = None

    def __bool__(self) -> bool:
        return self._kept is not None

    def keep(self, checked: Checked) -> None:
        """For a batch that will add no gradient, or that nobody else has."""
        self._kept = checked

    def keep_intact(self, checked: Checked) -> None:
        """For a batch that the loop is about to get, and that may have to run again.

        Nothing shows a change that the loop makes through NumPy or `.data`, so this takes a copy.
        """
        self._kept = self._cloned(checked)

    def take(self) -> Checked:
        if self._kept is None:
            raise LookupError("no good batch has been kept")
        return self._cloned(self._kept)

    def _cloned(self, checked: Checked) -> Checked:
        with self._log.survives("keep a copy of a batch"):
            return checked._replace(batch=tree.clone(checked.batch))
        return checked


class LastGoodArguments:
    """The last good batches of the loss function that trained last, by their argument."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._function: int | None = None
        self._batches: dict[tree.Path, Checked] = {}

    def of(self, function: object, path: tree.Path) -> LastGoodBatch:
        """Another function, or another argument, may take batches of another kind."""
        last_good = LastGoodBatch(self._log)
        if id(function) == self._function and path in self._batches:
            last_good.keep(self._batches[path])
        return last_good

    def keep(self, function: object, arguments: Any, batches: Sequence[CallBatch]) -> None:
        if id(function) != self._function:
            self._function, self._batches = id(function), {}
        for _, utterances, path, _, _ in batches:
            if path is not None:
                self._batches[path] = Checked(tree.get(arguments, path), utterances)

    def forget(self) -> None:
        self._batches = {}
