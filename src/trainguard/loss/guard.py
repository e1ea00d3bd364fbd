"""After the loss function has returned: judges the result, and keeps a bad one from training."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batch.guard import BatchGuard
from ..device import Flag, HostQueue, Values, all_of, any_of, is_finite, to_device_of
from ..diagnosis.causes import Diagnosis
from ..incidents.record import Ruling
from ..model.findings import conclude
from ..model.guard import ModelGuard
from ..model.statistics import Snapshot
from ..step.window import Contribution, Evidence, Window
from .backward import BackwardPasses, Undo, leaves_of, stand_in_again, zero_gradients
from .call import Call
from .judgement import Docket, Judgement
from .rerun import Locator
from .results import with_loss
from .run import Run


class _Outcome(NamedTuple):
    """The flags are bools if the verdict was read at once, and otherwise still on the device."""

    loss_bad: Flag
    statistics_ok: Flag
    # The guard zeroed some or all of the gradient.
    touched: Flag
    restore_to: Snapshot
    rulings: list[Ruling]


class LossGuard:
    def __init__(
        self, batches: BatchGuard, models: ModelGuard, window: Window, verdicts: HostQueue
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
        if run.void:
            outcome = _Outcome(True, False, True, run.statistics, [])
        else:
            outcome = self._judge(run, losses, present, training)
        outcome.restore_to.restore(unless=outcome.statistics_ok, present=present)
        if outcome.rulings:
            self.reporter.report(run.ticket, outcome.rulings, run.dump)
        self.reporter.enforce_budget(run.ticket)
        if outcome.loss_bad is not False:
            # Zero on the real graph: DDP and GradScaler need this backward pass like any other.
            with torch.enable_grad():
                losses = [_zeroed(loss, outcome.loss_bad) for loss in losses]
            for (path, _), loss in zip(found, losses):
                result = with_loss(result, path, loss)
        if any(loss.requires_grad for loss in losses):
            self._await_backward(run, losses, outcome, on_backward)
        return result

    def _judge(self, run: Run, losses: list[Tensor], present: Snapshot, training: bool) -> _Outcome:
        totals = [x if x.numel() == 1 else x.detach().sum(dtype=torch.float32) for x in losses]
        sums, terms = present.totals(), run.call.terms
        numbers = [*totals, *sums, *(tensor for term in terms for tensor in term.evidence)]
        judges = [(len(t.evidence), t.judge, t.trains, t.zero_infinity) for t in terms]
        docket = Docket(run.ticket, training, len(totals), present, len(sums), judges)
        if not self.reporter.settings.sync:
            self.verdicts.send(numbers, partial(self._report_late, docket))
            return self._on_device(run, totals, sums, training)

        judgement = docket.judge(self.verdicts.read(numbers), self.reporter)
        restore_to = run.statistics
        if judgement.bad_statistics is None:
            self._last_finite = present
        elif self._last_finite and restore_to.non_finite_modules():
            restore_to = self._last_finite
        if not judgement:
            run.call.known_clean = True
            return _Outcome(False, True, False, restore_to, [])
        rulings = self._rule(judgement, docket, partial(self._locate, run, False))
        bad = training and any(action in ("skipped", "raised") for _, action in rulings)
        mended = any(f.code == "non-finite-buffer" and action != "logged" for f, action in rulings)
        dropped = any(action == "dropped" and not finding.handled for finding, action in rulings)
        return _Outcome(bad, not (bad or mended), bad or dropped, restore_to, rulings)

    def _on_device(
        self, run: Run, totals: list[Tensor], sums: list[Tensor], training: bool
    ) -> _Outcome:
        settings, call = self.reporter.settings, run.call
        with torch.no_grad():
            statistics = list(
                map(is_finite, sums if settings.intervenes("non-finite-buffer") else ())
            )
            if not training:
                return _Outcome(False, all_of(statistics), False, run.statistics, [])
            fine = list(map(is_finite, totals if settings.intervenes("non-finite-loss") else ()))
            fine += [~rows.any() for rows in call.skipping]
            fine += statistics if settings.mode_for("non-finite-buffer") == "skip" else []
            ok = all_of(fine)
            bad = ~ok if isinstance(ok, Tensor) else False
            touched = any_of([bad, *(rows.any() for rows in call.left_out)])
            return _Outcome(bad, all_of([ok, *statistics]), touched, run.statistics, [])

    def _rule(
        self, judgement: Judgement, docket: Docket, locate: Callable[[], Diagnosis | None]
    ) -> list[Ruling]:
        settings, bad_loss = self.reporter.settings, judgement.bad_loss
        findings = list(judgement.of_rows)
        action = settings.action(bad_loss) if bad_loss else None
        if bad_loss is not None and action is not None:
            docket.ticket.had_bad_loss = True
            findings += [*conclude(bad_loss, docket.ticket, locate()), bad_loss]
        # A skipped batch takes its statistics with it, and that is no second incident.
        if judgement.bad_statistics and action not in ("skipped", "raised"):
            findings.append(judgement.bad_statistics)
        rulings = settings.rule(findings)
        if docket.training:
            return rulings
        # Zero would become the best validation loss, so evaluation skips nothing.
        return [Ruling(f, f.remedy if action == "skipped" else action) for f, action in rulings]

    def _report_late(self, docket: Docket, values: Values) -> None:
        if judgement := docket.judge(values, self.reporter):
            self.reporter.report(docket.ticket, self._rule(judgement, docket, lambda: None))

    def _locate(self, run: Run, backward: bool) -> Diagnosis | None:
        if run.conditions is None:
            return None
        return self._locator.locate(run.pristine, run.conditions, run.ticket, backward)

    def _await_backward(
        self, run: Run, losses: list[Tensor], outcome: _Outcome, on_backward: Callable[[], None]
    ) -> None:
        gated = []
        if outcome.loss_bad is True:
            inside = [p for module in run.invocation.modules() for p in module.parameters()]
            gated = leaves_of(losses, [*self.models.parameters(), *inside])
        replay = Call(self.batches, run.ticket, quiet=True) if run.call.may_recur else None
        contribution = Contribution(run.ticket, outcome.restore_to, outcome.touched)
        statistics = self.models.statistics
        # The run is kept until the step, and so must let go of the activations.
        run.call.forget()
        run.invocation = run.pristine
        if run.conditions is not None and not run.void:
            self._window.evidence = Evidence(run.ticket, partial(self._locate, run, True), run.dump)

        def restore_if_run_again(written: int) -> None:
            # Checkpointing runs the forward pass a second time.
            if statistics.write_count() != written:
                outcome.restore_to.restore(unless=outcome.statistics_ok)

        # This lives as long as the user's loss, so it must not hold the run and its batch.
        def enter(undo: Undo) -> None:
            on_backward()
            self.on_backward()
            undo.append(self._window.add_in_backward(contribution))
            zero_gradients(gated, undo)
            if replay is not None:
                stand_in_again(replay, undo)
            if outcome.statistics_ok is not True:
                undo.append(partial(restore_if_run_again, statistics.write_count()))

        self.passes.around(losses, enter)


def _zeroed(loss: Tensor, bad: Flag) -> Tensor:
    if isinstance(bad, Tensor):
        return loss.masked_fill(
            to_device_of(bad, loss).squeeze() if bad.dim() else to_device_of(bad, loss), 0
        )
    return loss.masked_fill(torch.ones_like(loss, dtype=torch.bool), 0)
