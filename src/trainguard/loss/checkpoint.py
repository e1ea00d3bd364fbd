"""After the loss function has returned: judges the result, and keeps a bad one from training."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..batch.checkpoint import BatchCheckpoint
from ..incidents.record import Ruling
from ..model.diagnosis import Diagnosis
from ..model.findings import conclude
from ..model.registry import Models
from ..model.statistics import Snapshot
from ..step.window import Contribution, Evidence, Window
from ..verdicts import Flag, Values, Verdicts, all_of, any_of, beside
from .backward import BackwardPasses, leaves_of, stand_in_again, zero_gradients
from .call import Call
from .judgement import Docket, Judgement
from .rerun import Locator
from .results import with_loss
from .run import Run

_INF = float("inf")


class LossCheckpoint:
    def __init__(
        self, batches: BatchCheckpoint, models: Models, window: Window, verdicts: Verdicts
    ) -> None:
        self.batches = batches
        self.reporter = batches.reporter
        self.models = models
        self.verdicts = verdicts
        self.passes = BackwardPasses()
        self.on_backward: Callable[[], None] = lambda: None
        self._window = window
        self._locator = Locator(batches, models)
        # For a forward pass that poisons the statistics outside the loss function.
        self._last_finite: Snapshot | None = None

    def settle(
        self,
        run: Run,
        result: Any,
        found: list[tuple[Any, Tensor]],
        training: bool,
        on_backward: Callable[[], None],
    ) -> Any:
        losses = [loss for _, loss in found]
        present = run.statistics.again()
        with torch.no_grad():
            totals = [x if x.numel() == 1 else x.sum(dtype=torch.float32) for x in losses]
        sums = present.totals()
        terms = [] if run.void else run.call.terms
        evidence = [*totals, *sums, *(tensor for term in terms for tensor in term.evidence)]
        docket = Docket(
            run.ticket,
            training,
            0 if run.void else len(totals),
            present,
            len(sums),
            [(len(t.evidence), t.judge, t.trains, t.zero_infinity) for t in terms],
        )
        evidence = evidence[len(totals) :] if run.void else evidence

        # The flags say what is fine. They are bools if the verdict is read now, else on the device.
        loss_ok: Flag
        statistics_ok: Flag
        rulings: list[Ruling] = []
        restore_to = run.statistics
        if self.reporter.settings.sync:
            judgement = docket.judge(self.verdicts.read(evidence), self.reporter)
            rulings = self._rule(judgement, docket, partial(self._locate, run, False))
            acted = {
                r.finding.code for r in rulings if r.action in ("repaired", "skipped", "raised")
            }
            loss_ok = not (training and any(r.action in ("skipped", "raised") for r in rulings))
            statistics_ok = loss_ok and "non-finite-buffer" not in acted
            touched: Flag = not loss_ok or any(
                r.action == "dropped" and not r.finding.handled for r in rulings
            )
            if judgement.bad_statistics is None:
                self._last_finite = present
            elif self._last_finite and restore_to.non_finite_modules():
                restore_to = self._last_finite
        else:
            loss_ok, statistics_ok, touched = self._flags(run.call, totals, sums, training)
            self.verdicts.send(evidence, partial(self._report_late, docket))
        if run.void:
            loss_ok, statistics_ok, touched = False, False, True

        _restore(restore_to, statistics_ok, present)
        self.reporter.report(run.ticket, rulings, run.dump)
        self.reporter.enforce_budget(run.ticket)
        if loss_ok is not True and training:
            # Zero on the real graph: DDP and GradScaler need this backward pass like any other.
            with torch.enable_grad():
                losses = [_zeroed(loss, loss_ok) for loss in losses]
            for (path, _), loss in zip(found, losses):
                result = with_loss(result, path, loss)
        if any(loss.requires_grad for loss in losses):
            contribution = Contribution(run.ticket, restore_to, touched)
            self._await_backward(run, losses, contribution, loss_ok, statistics_ok, on_backward)
        return result

    def _rule(
        self, judgement: Judgement, docket: Docket, locate: Callable[[], Diagnosis | None] | None
    ) -> list[Ruling]:
        settings, bad_loss = self.reporter.settings, judgement.bad_loss
        findings = list(judgement.of_rows)
        action = bad_loss and settings.action(bad_loss)
        if bad_loss is not None and action:
            docket.ticket.had_bad_loss = True
            findings += [*conclude(bad_loss, docket.ticket, locate and locate()), bad_loss]
        # A skipped batch takes its statistics with it, and that is no second incident.
        if judgement.bad_statistics and action not in ("skipped", "raised"):
            findings.append(judgement.bad_statistics)
        rulings = settings.rule(findings)
        if docket.training:
            return rulings
        # Zero would become the best validation loss, so evaluation skips nothing.
        return [Ruling(f, f.remedy if action == "skipped" else action) for f, action in rulings]

    def _report_late(self, docket: Docket, values: Values) -> None:
        rulings = self._rule(docket.judge(values, self.reporter), docket, None)
        self.reporter.report(docket.ticket, rulings)

    def _flags(
        self, call: Call, totals: list[Tensor], sums: list[Tensor], training: bool
    ) -> tuple[Flag, Flag, Flag]:
        """What `settle` works out from rulings, worked out on the device."""
        settings = self.reporter.settings
        with torch.no_grad():
            statistics = [t.abs() < _INF for t in sums if settings.intervenes("non-finite-buffer")]
            fine = [t.abs() < _INF for t in totals if settings.intervenes("non-finite-loss")]
            fine += [~rows.any() for rows in call.skipping]
            fine += statistics if settings.mode_for("non-finite-buffer") == "skip" else []
            loss_ok = all_of(fine if training else [])
            statistics_ok = all_of([*statistics, loss_ok])
            if not training:
                return True, statistics_ok, False
            marks = [rows.any() for rows in call.left_out]
            touched = any_of([*marks, ~loss_ok if isinstance(loss_ok, Tensor) else False])
        return loss_ok, statistics_ok, touched

    def _locate(self, run: Run, backward: bool) -> Diagnosis | None:
        if run.conditions is None:
            return None
        return self._locator.locate(run.pristine, run.conditions, run.ticket, backward)

    def _await_backward(
        self,
        run: Run,
        losses: list[Tensor],
        contribution: Contribution,
        loss_ok: Flag,
        statistics_ok: Flag,
        on_backward: Callable[[], None],
    ) -> None:
        # `enter` lives as long as the user's loss, so it must hold neither batch nor activations.
        gated = []
        if loss_ok is False:
            inside = [p for module in run.invocation.modules() for p in module.parameters()]
            gated = leaves_of(losses, [*self.models.parameters(), *inside])
        replay = Call(self.batches, run.ticket, quiet=True) if run.call.terms else None
        models, window = self.models, self._window
        if run.conditions is not None and not run.void:
            kept = Run(
                Call(self.batches, run.ticket),
                run.pristine,
                run.pristine,
                run.history,
                run.statistics,
                run.conditions,
            )
            window.evidence = Evidence(run.ticket, partial(self._locate, kept, True), kept.dump)

        def restore_if_run_again(written: int) -> None:
            # Checkpointing runs the forward pass a second time.
            if models.statistics.write_count() != written:
                _restore(contribution.statistics, statistics_ok)

        def enter(scope: ExitStack) -> None:
            on_backward()
            self.on_backward()
            window.add_in_backward(contribution, scope)
            zero_gradients(gated, scope)
            if replay is not None:
                stand_in_again(replay, scope)
                scope.callback(replay.forget)
            if statistics_ok is not True:
                scope.callback(restore_if_run_again, models.statistics.write_count())

        self.passes.around(losses, enter)


def _zeroed(loss: Tensor, unless: Flag) -> Tensor:
    if isinstance(unless, Tensor):
        return loss.masked_fill(~beside(unless, loss).reshape(()), 0)
    return loss.masked_fill(torch.ones_like(loss, dtype=torch.bool), 0)


def _restore(snapshot: Snapshot, ok: Flag, present: Snapshot | None = None) -> None:
    if ok is not True:
        snapshot.restore(unless=ok if isinstance(ok, Tensor) else None, present=present)
