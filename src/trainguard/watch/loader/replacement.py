"""Replaces a lost batch: by a repeat, which trains, or by a dummy, which adds no gradient."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from ... import compat, tree
from ...explain.batch.repair import Repair
from ...explain.batch.select import select
from ...incidents.findings import Finding
from ...incidents.log import Log
from ...incidents.reporter import Reporter
from ...policy import as_unavoidable
from ..tracker import BatchInfo, CallBatch
from .batches import BatchGuard
from .checked import NOTHING, Checked, Loaded, Options
from .plan import BatchPlan

_LEFT_OUT = Options()
_TAKES_TURN = Options(replacement="A good batch takes its turn, and trains nothing.")
_REPEATED = Options(gathers=True, replacement="A good batch is repeated in its place.")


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
        """For a batch that the loop is about to get, and that may have to train again.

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


class BatchQueue:
    """The batches of one epoch that are ready for the loop, with the lost ones replaced.

    Every rank must run as many batches as its peers. It cannot ask them, since a collective would
    hang where only some ranks iterate. So with many ranks, no batch is ever left out.
    """

    def __init__(
        self,
        reporter: Reporter,
        batches: BatchGuard,
        plan: BatchPlan,
        last_good: LastGoodBatch,
        keeps_count: bool,
        excludes: bool,
    ) -> None:
        self._reporter, self._batches, self._plan = reporter, batches, plan
        self._last_good, self._keeps_count, self._excludes = last_good, keeps_count, excludes
        self.ready: deque[Loaded] = deque()
        # The lost batches that wait for a good one to take their place.
        self._owed: list[Loaded] = []
        self._good_rows: int | None = None

    @property
    def waiting(self) -> int:
        return len(self._owed)

    def options(self, training: bool) -> Options:
        if compat.world_size() > 1:
            replacement = "A good batch is repeated in its place, so that no rank waits."
            return Options(gathers=self._batches.gathers(training), replacement=replacement)
        if training:
            return _TAKES_TURN if self._keeps_count else _LEFT_OUT
        return _REPEATED if self._batches.gathers(training) else _LEFT_OUT

    def loaded(
        self,
        info: BatchInfo,
        checked: Checked,
        original: Any,
        options: Options,
        rows: int | None,
        failed: int,
        excluded: int,
    ) -> Loaded:
        """`rows` counts those that `failed` to load, and not those that were `excluded`."""
        wanted = rows and rows + excluded
        if (failed or excluded) and options.gathers and checked.batch is not NOTHING:
            checked = self.with_rows(checked, rows and rows - failed, wanted)
        if self._reporter.tracker.budget.is_unchecked:
            self._reporter.enforce_budget(info)
        return Loaded(info, checked, options, wanted, original)

    def add(self, loaded: Loaded) -> None:
        """For a batch that would be replaced if it were lost."""
        lost, policy = loaded.checked.batch is NOTHING, self._reporter.policy
        options = loaded.options
        if policy.repairs or self._excludes:
            dummy = compat.world_size() == 1 and loaded.info.training
            if lost:
                self._owed.append(loaded)
            else:
                batch, utterances = loaded.checked
                if dummy:
                    # The loop may take keys out of its batch, so a dummy needs its own containers.
                    self._last_good.keep(Checked(tree.copy(batch), utterances))
                else:
                    self._last_good.keep_intact(loaded.checked)
                self._good_rows = loaded.rows
            while self._owed and self._last_good:
                owed, checked = self._owed.pop(0), self._last_good.take()
                if options.gathers:
                    checked = self.with_rows(checked, self._good_rows, owed.rows)
                # An excluded batch has size zero, and what takes its turn must not train twice.
                is_dummy = dummy or (owed.info.training and not owed.info.size)
                info = self._reporter.tracker.replace(owed.info, is_dummy)
                self.ready.append(Loaded(info, checked, options))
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
        self.ready.extend(Loaded(each.info, Checked(each.original), each.options) for each in owed)
        return True

    def with_rows(self, checked: Checked, has: int | None, wanted: int | None) -> Checked:
        """The batch cut to `wanted` rows, or filled up to them with copies of its last."""
        has = len(checked.utterances) or has
        if not has or not wanted or has == wanted:
            return checked
        picks = [min(row, has - 1) for row in range(wanted)]
        with self._reporter.log.survives("fill a batch up"):
            view = self._batches.read(checked.batch, self._plan) if checked.utterances else None
            if view is None:
                return Checked(select(checked.batch, picks, has))
            view = view.with_utterances(checked.utterances)
            return self._batches.checker.rebuilt(checked.batch, view, Repair(picks), self._plan)
        return checked
