"""Takes one batch through the screen, and to the full checks if that is not clear."""

from __future__ import annotations

import math
from typing import Any

from ... import tree
from ...batch.cuts.names import Provenance
from ...batch.utterances import NO_UTTERANCES, Utterances
from ...compat.devices import world_size
from ...explain.batch.checker import Checker
from ...explain.batch.repair import Repair
from ...explain.rows.slicing import Slicer
from ...incidents.findings import Finding
from ...incidents.record import UsageError
from ...incidents.reporter import Reporter
from ...layouts import read_view
from ...layouts.view import BatchView
from ...monitors.protocol import Monitors
from ..batch_info import BatchInfo, Source
from .checked import Checked, Options
from .exclusion import Excluded
from .fields import has_own_fields
from .gathering import GatherWatch
from .plan import BatchPlan
from .screen import Screening, screen

_SPANS = "span-mismatch"


class BatchGuard:
    def __init__(self, reporter: Reporter, monitors: Monitors) -> None:
        self._reporter, self._policy, self._monitors = reporter, reporter.policy, monitors
        self.checker = Checker(reporter)
        # An integration sets these: its trainer pairs each row's result with an item of the
        # dataset; it never gathers a result for each row; it evaluates in a guarded function.
        self.pairs_rows = self.never_gathers = self.strips = False
        # What `trainguard run` leaves out of every loader.
        self.excluded = Excluded()
        self.gathering = GatherWatch()

    def gathers(self, training: bool, source: Source | None) -> bool:
        """Whether a result must keep its number of rows, as in evaluation on many ranks."""
        if training or self.never_gathers:
            return False
        return self.pairs_rows or (world_size() > 1 and not (source and source.varies))

    def with_rows(self, checked: Checked, has: int, picks: list[int], plan: BatchPlan) -> Checked:
        """A batch of these of its `has` rows, in any layout. One may come several times."""
        view = read_view(checked.batch, self._policy.settings.layout)
        if view is None or view.malformed or len(view.utterances) != len(checked.utterances):
            return Checked(Slicer(checked.batch, has, plan.fields.samples).pick(picks))
        view = view.with_utterances(checked.utterances)
        return self.checker.rebuilt(checked.batch, view, Repair(picks), plan)

    def may_read(self, batch: Any, warn: bool = True) -> bool:
        """Checking a batch that is on a device means waiting for the device."""
        if self._policy.sync or tree.is_on_host(batch):
            return True
        if warn:
            self._reporter.log.once(
                "device",
                "trainguard does not check batches that are already on a device when sync=False. "
                "Wrap a loader that yields them on the host.",
            )
        return False

    def read(
        self, batch: Any, plan: BatchPlan, provenance: Provenance | None = None
    ) -> BatchView | None:
        """`None` unless the layout is certain. Raises `UsageError` if a `Layout` does not fit."""
        try:
            view = read_view(batch, self._policy.settings.layout, provenance)
        except UsageError:
            raise
        except Exception as error:
            self._reporter.log.trouble("read a batch", error)
            return None
        return view if view is None or not view.ambiguous or plan.settles(view) else None

    def check(
        self,
        batch: Any,
        view: BatchView | None,
        info: BatchInfo,
        plan: BatchPlan,
        options: Options,
        screening: Screening | None = None,
        held: Utterances = NO_UTTERANCES,
    ) -> Checked:
        """The utterances of `view` must have their names. `screening` is that of a worker.

        With no view, `held` are the utterances that the batch's items have shown.
        """
        advice: list[Finding] = []
        given = Checked(batch, held if view is None else view.utterances)
        try:
            screening = screening or screen(batch, view)
            if plan.fields.to_come and screening.regular:
                plan.fields.note(batch, len(given.utterances))
                plan.has_own_fields |= bool(view and has_own_fields(batch, view))
            if view is None:
                self._warn_of_layout(batch)
                is_clear = screening.regular
            elif is_clear := not view.malformed and plan.fits(view):
                limits, extremes = self._policy.limits, screening.extremes
                in_range = (
                    extremes and -limits.max_abs <= extremes[0] <= extremes[1] <= limits.max_abs
                )
                peak = extremes[1] if extremes and in_range and extremes[1] < math.inf else None
                for monitor in self._monitors.on_batch:
                    advice += () if monitor.is_idle else monitor.on_batch(view, info, peak)
                is_clear = not advice and screening.regular and self._is_within(view, screening)
                if is_clear:
                    plan.learn(batch, view)
                elif view.by_position and plan.lengths.are_doubtful(batch, view):
                    view, screening = None, screen(batch, None)
                    is_clear = screening.regular
                    self._warn_of_layout(batch)
            else:
                is_clear = plan.gives_up_on(view) and screening.regular
        except Exception as error:
            self._reporter.log.trouble("check a batch", error)
            return given
        if is_clear:
            return given
        return self.checker.check(given, view, screening.extremes, info, plan, options, advice)

    def _is_within(self, view: BatchView, screening: Screening) -> bool:
        """Whether a regular batch meets the limits, which may have changed since a worker began."""
        limits, policy = self._policy.limits, self._policy
        lengths, transcripts, counts, starts, _, _ = view.utterances.columns
        longest = max(lengths)
        if not screening.reach <= limits.max_abs or screening.reach == math.inf:
            return False
        if not view.lengths_guessed and (
            min(lengths) < view.kind.fewest_frames(limits)
            or (limits.max_frames is not None and longest > limits.max_frames)
        ):
            return False
        if limits.max_tokens is not None:
            sizes = map(len, map(str.split, transcripts)) if view.has_texts else counts
            if max(sizes, default=0) > limits.max_tokens:
                return False
        is_tight = longest >= view.inputs.shape[view.time_axis] and not any(starts)
        if is_tight or view.fields.starts is None:
            return True
        # People pad on purpose, so once that has been mentioned it is nothing to look into.
        is_settled = self._reporter.has_advised(_SPANS) and not policy.is_requested(_SPANS)
        return is_settled or policy.ignores(_SPANS)

    def _warn_of_layout(self, batch: Any) -> None:
        self._reporter.log.once(
            "layout",
            f"trainguard does not know the layout of this {type(batch).__name__} batch, and "
            "checks it only for NaN. For its lengths and targets too, pass "
            "Guard(layout=trainguard.Layout(...)).",
        )
