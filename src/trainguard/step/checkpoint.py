"""Decides whether an optimizer may step: by one norm over its gradients, the same on all ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import compat
from ..incidents.record import Finding, Ruling
from ..incidents.reporter import Reporter
from ..incidents.text import some
from ..incidents.ticket import Ticket
from ..model.findings import bad_statistics, conclude
from ..model.registry import Models
from ..model.statistics import Snapshot
from ..model.tracer import HUGE
from ..verdicts import Flag, Values, Verdicts, all_of, beside
from .gradients import Gradients, Zeros
from .window import Contribution, Evidence, Window


@dataclass
class _Docket:
    """What is needed to read one step's numbers."""

    tickets: list[Ticket]
    gradients_of: list[Tensor]
    optimizer: Any
    evidence: Evidence | None
    # The statistics as they are now, if no loss has looked at them.
    statistics: Snapshot | None
    did: str = "Skipped the step."


class StepCheckpoint:
    def __init__(
        self, reporter: Reporter, models: Models, window: Window, verdicts: Verdicts
    ) -> None:
        self.reporter = reporter
        self.models = models
        self.window = window
        self._verdicts = verdicts
        self._zeros = Zeros()

    def note_forward(self) -> None:
        """With no guarded loss, a forward pass is all that marks a micro-batch."""
        window, ticket = self.window, self.reporter.current
        window.add(
            Contribution(
                ticket if ticket and not ticket.stepped else None, self.models.statistics.snapshot()
            )
        )
        window.unchecked = True

    def approve(self, optimizer: Any, under_way: bool = False) -> bool:
        """Whether to call `step`. A fused optimizer is always called, and told by `found_inf`.

        Not so if its step is already `under_way`: nobody would take that attribute off again.
        """
        with torch.no_grad():
            gradients = Gradients(optimizer)
            return not gradients or self._approve(optimizer, gradients, under_way)

    def _approve(self, optimizer: Any, gradients: Gradients, under_way: bool) -> bool:
        settings, window = self.reporter.settings, self.window
        self._verdicts.deliver()
        tickets = self._close_window(optimizer)
        before = window.first.statistics if window.first else None
        present = before.again() if before and window.unchecked else None
        evidence = (
            window.evidence if window.evidence and window.evidence.ticket in tickets else None
        )
        window.evidence = None
        docket = _Docket(tickets, gradients.parameters, optimizer, evidence, present)

        norms = gradients.norms()
        scale = getattr(optimizer, "grad_scale", None)
        norms = norms if scale is None else norms / beside(scale, norms)
        total = torch.linalg.vector_norm(norms, dim=0, keepdim=True)
        # GradScaler calls a fused optimizer even on overflow, which is its business and no fault.
        overflow = getattr(optimizer, "found_inf", None)
        if isinstance(overflow, Tensor):
            total = total.masked_fill(beside(overflow, total) != 0, 1)
        sums = present.totals() if present else []
        # Ranks cannot tell each other what they zeroed. That all did shows as a norm of zero.
        repairs = settings.mode in ("repair", "skip") or bool(
            {"repair", "skip"} & {*settings.overrides.values()}
        )
        touched = repairs if compat.world_size() > 1 else window.touched
        fused = compat.obeys_found_inf(optimizer) and not under_way

        go: Flag
        rulings: list[Ruling] = []
        if self._reads_now(optimizer, fused):
            values = self._verdicts.read([total, norms, *sums])
            rulings = self._rule(docket, values)
            emptied = values[0].item() == 0 and bool(touched)
            stopped = any(r.action in ("skipped", "raised") for r in rulings)
            go = not (emptied or stopped)
            statistics_ok: Flag = go and not any(r.action == "repaired" for r in rulings)
            if emptied and window.touched is False:
                self.reporter.log.once(
                    "zero norm",
                    "trainguard skips steps whose gradients are all exactly zero: with many ranks "
                    "that is how it knows that every rank lost its batch.",
                )
        else:
            go = total < HUGE if settings.intervenes("non-finite-grad") else True
            if touched is not False:
                go = all_of([go, ~all_of([total == 0, touched])])  # type: ignore[list-item]
            checked = sums if settings.intervenes("non-finite-buffer") else []
            statistics_ok = all_of([go, *(each.abs() < float("inf") for each in checked)])
            if not fused:
                docket.did = "Stepped with zero gradients, since sync=False."
            self._verdicts.send(
                [total, norms, *sums], lambda values: self._report_late(docket, values)
            )
        if before and statistics_ok is not True:
            before.restore(statistics_ok if isinstance(statistics_ok, Tensor) else None, present)
        self._report(docket, rulings)
        self.reporter.enforce_budget(tickets[-1])
        if not isinstance(go, Tensor):
            return go
        if fused:
            found_inf = (~go).float().reshape(())
            if isinstance(overflow, Tensor):
                found_inf = torch.maximum(found_inf, beside(overflow, found_inf).sign())
            optimizer.found_inf = found_inf
        else:
            gradients.zero(go, self._zeros)
        return True

    def _reads_now(self, optimizer: Any, fused: bool) -> bool:
        settings = self.reporter.settings
        if fused and not optimizer.state and _would_create_state(optimizer, settings.sync):
            return True
        return settings.sync and (
            not fused or "strict" in (settings.mode, *settings.overrides.values())
        )

    def _close_window(self, optimizer: Any) -> list[Ticket]:
        window, reporter = self.window, self.reporter
        if id(optimizer) in window.stepped_by:
            window.reset()
        if not window.tickets:
            ticket = reporter.current
            if ticket is None or ticket.stepped or not ticket.account.training:
                ticket = reporter.open(1, training=True)
            window.tickets.append(ticket)
        window.stepped_by.add(id(optimizer))
        window.closed = True
        for ticket in window.tickets:
            ticket.stepped = True
        return list(window.tickets)

    def _rule(self, docket: _Docket, values: Values) -> list[Ruling]:
        settings = self.reporter.settings
        total = values[0].item()
        if not total < HUGE:
            finding = self._bad_gradients(docket, total, values[1])
            if settings.action(finding):
                evidence = docket.evidence
                ticket = evidence.ticket if evidence else docket.tickets[-1]
                extra = conclude(finding, ticket, evidence and evidence.locate())
                return settings.rule([*extra, finding])
        if docket.statistics and not all(np.isfinite(value).all() for value in values[2:]):
            return settings.rule(filter(None, [bad_statistics(docket.statistics)]))
        return []

    def _bad_gradients(self, docket: _Docket, total: float, norms: Any) -> Finding:
        names = {id(p): name for model in self.models for name, p in model.named_parameters()}
        for g, group in enumerate(docket.optimizer.param_groups):
            for i, parameter in enumerate(group["params"]):
                names.setdefault(id(parameter), f"param_groups[{g}][{i}] {tuple(parameter.shape)}")
        bad = np.flatnonzero(~(norms < HUGE)).tolist() or [int(norms.argmax())]
        parameters = [names.get(id(docket.gradients_of[index]), "?") for index in bad]
        return Finding(
            "non-finite-grad",
            f"the gradient norm is {total:.3g}, from {some(parameters)} "
            f"({len(bad)} of {len(norms)} parameters).",
            "skipped",
            docket.did,
            details={"parameters": parameters},
        )

    def _report_late(self, docket: _Docket, values: Values) -> None:
        # Such a loss could not be gated in time. It is on record, and these are its gradients.
        if self.reporter.settings.sync or not all(t.had_bad_loss for t in docket.tickets):
            self._report(docket, self._rule(docket, values))

    def _report(self, docket: _Docket, rulings: list[Ruling]) -> None:
        *earlier, last = docket.tickets
        self.reporter.report(last, rulings, docket.evidence and docket.evidence.dump, earlier)


def _would_create_state(optimizer: Any, sync: bool) -> bool:
    """A fused first step makes its state even when skipped, and SGD's is then uninitialised."""
    if isinstance(optimizer, torch.optim.SGD):
        return any(group["momentum"] for group in optimizer.param_groups)
    return sync
