"""Replaces a lost batch: by a repeat, which trains, or by a dummy, which adds no gradient."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

from .. import compat, tree
from ..incidents.findings import Finding
from ..incidents.log import Log
from ..incidents.reporter import Reporter
from ..policy import as_unavoidable
from ..tracker import BatchInfo
from .expected import ExpectedShape
from .guard import NOTHING, BatchGuard, Checked, Options, with_utterances
from .repair import Plan
from .select import select


class Loaded(NamedTuple):
    info: BatchInfo
    checked: Checked
    # How many rows the user's loader meant it to have, if that is known.
    rows: int | None = None
    # What the user's loader gave, before any check.
    original: Any = NOTHING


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


class BatchQueue:
    """The batches of one epoch that are ready for the loop, with the lost ones replaced.

    Every rank must run as many batches as its peers. It cannot ask them, since a collective would
    hang where only some ranks iterate. So with many ranks, no batch is ever left out.
    """

    def __init__(
        self,
        reporter: Reporter,
        batches: BatchGuard,
        expected: ExpectedShape,
        last_good: LastGoodBatch,
        keeps_count: bool,
        excludes: bool,
    ) -> None:
        self._reporter, self._batches, self._expected = reporter, batches, expected
        self._last_good, self._keeps_count, self._excludes = last_good, keeps_count, excludes
        self.ready: deque[Loaded] = deque()
        # The lost batches that wait for a good one to take their place.
        self._owed: list[Loaded] = []
        self._good_rows: int | None = None

    @property
    def waiting(self) -> int:
        return len(self._owed)

    def options(self, training: bool) -> Options:
        gathers = self._batches.gathers(training)
        if compat.world_size() > 1:
            replacement = "A good batch is repeated in its place, so that no rank waits."
            return Options(gathers=gathers, replacement=replacement)
        if gathers:
            return Options(gathers=True, replacement="A good batch is repeated in its place.")
        if training and self._keeps_count:
            return Options(replacement="A good batch takes its turn, and trains nothing.")
        return Options()

    def add(self, loaded: Loaded) -> None:
        lost, policy = loaded.checked.batch is NOTHING, self._reporter.policy
        options = self.options(loaded.info.training)
        if options.replacement and (policy.repairs or self._excludes):
            dummy = compat.world_size() == 1 and loaded.info.training
            if lost:
                self._owed.append(loaded)
            else:
                # The loop may take keys out of its batch, so even a dummy needs its own containers.
                kept = tree.copy(loaded.checked.batch) if dummy else loaded.checked.batch
                self._last_good.keep(loaded.checked._replace(batch=kept), copy=not dummy)
                self._good_rows = loaded.rows
            while self._owed and self._last_good:
                owed, checked = self._owed.pop(0), self._last_good.take()
                if options.gathers:
                    checked = self.with_rows(checked, self._good_rows, owed.rows)
                # An excluded batch has size zero, and what takes its turn must not train twice.
                is_dummy = dummy or (owed.info.training and not owed.info.size)
                info = self._reporter.tracker.replace(owed.info, is_dummy)
                self.ready.append(Loaded(info, checked))
            if options.gathers and len(self._owed) > policy.limits.max_lost_batches:
                self.give_up_waiting()
        if not lost:
            self.ready.append(loaded)

    def give_up_waiting(self) -> bool:
        """With no good batch to repeat, evaluation runs the lost ones, and training raises."""
        owed, self._owed = self._owed, []
        if not owed or compat.world_size() == 1:
            return False
        runs = all(not each.info.training and each.original is not NOTHING for each in owed)
        finding = Finding(
            "budget",
            "this rank has no good batch to repeat, and the others would wait for it.",
            "logged" if runs else "raised",
            wording={"logged": "Ran the skipped batches after all, as they are."},
            fix="Fix the data that the earlier incidents name.",
        )
        self._reporter.report([owed[-1].info], as_unavoidable(finding))
        self.ready.extend(Loaded(each.info, Checked(each.original, ())) for each in owed)
        return True

    def with_rows(self, checked: Checked, has: int | None, wanted: int | None) -> Checked:
        """The batch cut to `wanted` rows, or filled up to them with copies of its last."""
        has = len(checked.utterances) or has
        if not has or not wanted or has == wanted:
            return checked
        picks = [min(row, has - 1) for row in range(wanted)]
        with self._reporter.log.survives("fill a batch up"):
            view = self._batches.read(checked.batch, self._expected) if checked.utterances else None
            if view is None:
                return Checked(select(checked.batch, picks, has), ())
            view = with_utterances(view, checked.utterances)
            return self._batches.rebuilt(checked.batch, view, Plan(picks), self._expected)
        return checked
