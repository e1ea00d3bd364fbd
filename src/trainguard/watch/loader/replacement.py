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
    """The last good batches of the function that trained last, and of the one that evaluated."""

    def __init__(self, log: Log) -> None:
        self._log = log
        # By whether it trained: the `id` of the function, and its batches by their argument.
        self._kept: dict[bool, tuple[int, dict[tree.Path, Checked]]] = {}

    def of(self, function: object, path: tree.Path, training: bool = True) -> LastGoodBatch:
        """Another function, or another argument, may take batches of another kind."""
        last_good = LastGoodBatch(self._log)
        for owner, batches in filter(None, map(self._kept.get, (True, training))):
            if owner == id(function) and path in batches:
                last_good.keep(batches[path])
        return last_good

    def keep(
        self, function: object, arguments: Any, batches: Sequence[CallBatch], training: bool
    ) -> None:
        if training not in self._kept or self._kept[training][0] != id(function):
            self._kept[training] = id(function), {}
        for _, utterances, path, *_ in batches:
            if path is not None:
                self._kept[training][1][path] = Checked(tree.get(arguments, path), utterances)

    def forget(self) -> None:
        self._kept = {}
