"""Decides whether an optimizer may step: by one norm over its gradients, the same on all ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import compat
from ..device import Flag, HostQueue, Values, all_of, is_finite, to_device_of
from ..incidents.record import Finding, Ruling
from ..incidents.reporter import Reporter
from ..incidents.text import some
from ..incidents.ticket import Ticket
from ..model.findings import bad_statistics, conclude
from ..model.guard import ModelGuard
from ..model.statistics import Snapshot
from .gradients import Gradients
from .window import Contribution, Evidence, Window

_FLOAT32_MAX = 3.4028234e38


@dataclass
class _Docket:
    """What is needed to read one step's numbers."""

    tickets: list[Ticket]
    optimizer: Any
    parameters: list[Tensor]
    order: list[int]
    evidence: Evidence | None
    # The statistics as they are now, if no loss has looked at them.
    statistics: Snapshot | None
    did: str = "Skipped the step."


class StepGuard:
    def __init__(
        self, reporter: Reporter, models: ModelGuard, window: Window, verdicts: HostQueue
    ) -> None:
        self.reporter = reporter
        self.models = models
        self.window = window
        self._verdicts = verdicts

    def note_forward(self) -> None:
        """With no guarded loss, a forward pass is all that marks a micro-batch."""
        ticket = self.reporter.current
        ticket = ticket if ticket and not ticket.stepped else None
        self.window.add(Contribution(ticket, self.models.statistics.snapshot()))
        self.window.unchecked = True

    def approve(self, optimizer: Any, gradients: Gradients, under_way: bool = False) -> bool:
        """Whether to call `step`. A fused optimizer is always called, and told by `found_inf`.

        Not so if its step is already `under_way`: nobody would take that attribute off again.
        """
        try:
            with torch.no_grad():
                fused = not under_way and compat.obeys_found_inf(optimizer)
                return not gradients.collect(optimizer) or self._approve(
                    optimizer, gradients, fused
                )
        finally:
            gradients.release()

    def _approve(self, optimizer: Any, gradients: Gradients, fused: bool) -> bool:
        settings, window = self.reporter.settings, self.window
        self._verdicts.deliver()
        tickets = self._close_window(optimizer)
        before = window.first.statistics if window.first else None
        present = before.again() if before and window.unchecked else None
        evidence, window.evidence = window.evidence, None
        evidence = evidence if evidence and evidence.ticket in tickets else None
        docket = _Docket(
            tickets, optimizer, gradients.parameters, gradients.order, evidence, present
        )

        reads_now = self._reads_now(optimizer, fused)
        # A late verdict must bring all it takes to name the parameters: by then they have changed.
        squares = _squares(optimizer, gradients, each=not reads_now)
        numbers = [squares, *(present.totals() if present else ())]
        # Ranks cannot tell each other what they zeroed. That all did shows as a norm of zero.
        touched = settings.repairs if compat.world_size() > 1 else window.touched

        go: Flag
        statistics_ok: Flag
        rulings: list[Ruling] = []
        if reads_now:
            values = self._verdicts.read(numbers)
            if _too_large(values[0]) and len(values[0]) < len(docket.order):
                (values[0],) = self._verdicts.read([_squares(optimizer, gradients, each=True)])
            rulings = self._rule(docket, values)
            actions = {action for _, action in rulings}
            emptied = touched is not False and not values[0].any() and bool(touched)
            go = not (emptied or "skipped" in actions or "raised" in actions)
            statistics_ok = go and "repaired" not in actions
            if emptied and window.touched is False:
                self.reporter.log.once(
                    "zero norm",
                    "trainguard skips steps whose gradients are all exactly zero: with many ranks "
                    "that is how it knows that every rank lost its batch.",
                )
        else:
            go, statistics_ok = self._flags(numbers, touched)
            if not fused:
                docket.did = "Stepped with zero gradients, since sync=False."
            self._verdicts.send(numbers, partial(self._report_late, docket))
        if before:
            before.restore(unless=statistics_ok, present=present)
        self._report(docket, rulings)
        self.reporter.enforce_budget(tickets[-1])
        if not isinstance(go, Tensor):
            return go
        if not fused:
            gradients.zero(unless=go)
        elif isinstance(overflow := vars(optimizer).get("found_inf"), Tensor):
            optimizer.found_inf = (~go | to_device_of(overflow != 0, go)).float()
        else:
            optimizer.found_inf = (~go).float()
        return True

    def _flags(self, numbers: list[Tensor], touched: Flag) -> tuple[Flag, Flag]:
        """Whether to step and whether to keep the statistics, worked out on the device."""
        settings = self.reporter.settings
        total = numbers[0].sum()
        go: Flag = total < math.inf if settings.intervenes("non-finite-grad") else True
        if touched is not False:
            # A total of zero is finite, so this clears `go` exactly when the guard emptied it.
            go = go ^ all_of([total == 0, touched])
        checked = numbers[1:] if settings.intervenes("non-finite-buffer") else []
        return go, all_of([go, *map(is_finite, checked)])

    def _reads_now(self, optimizer: Any, fused: bool) -> bool:
        settings = self.reporter.settings
        if fused and not optimizer.state:
            # A skipped first step still makes its state, and SGD's is then uninitialised memory.
            return settings.sync or any(group.get("momentum") for group in optimizer.param_groups)
        return settings.sync and (not fused or settings.may_raise)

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
        if _too_large(values[0]):
            finding = self._bad_gradients(docket, values[0])
            if settings.action(finding):
                evidence = docket.evidence
                ticket = evidence.ticket if evidence else docket.tickets[-1]
                extra = conclude(finding, ticket, evidence.locate() if evidence else None)
                return settings.rule([*extra, finding])
        if docket.statistics and not all(np.isfinite(value).all() for value in values[1:]):
            return settings.rule(filter(None, [bad_statistics(docket.statistics)]))
        return []

    def _bad_gradients(self, docket: _Docket, squares: Any) -> Finding:
        names = {id(p): name for model in self.models for name, p in model.named_parameters()}
        for g, group in enumerate(docket.optimizer.param_groups):
            for i, parameter in enumerate(group["params"]):
                names.setdefault(id(parameter), f"param_groups[{g}][{i}] {tuple(parameter.shape)}")
        bad = np.flatnonzero(~np.isfinite(squares)).tolist() or [int(squares.argmax())]
        indexes = sorted(docket.order[index] for index in bad)
        parameters = [names.get(id(docket.parameters[index]), "?") for index in indexes]
        norm = "nan" if np.isnan(squares).any() else "inf in float32"
        return Finding(
            "non-finite-grad",
            f"the gradient norm is {norm}, from {some(parameters)} "
            f"({len(bad)} of {len(squares)} parameters).",
            "skipped",
            docket.did,
            details={"parameters": parameters},
        )

    def _report_late(self, docket: _Docket, values: Values) -> None:
        # Such a loss could not be gated in time. It is on record, and these are its gradients.
        if self.reporter.settings.sync or not all(t.had_bad_loss for t in docket.tickets):
            self._report(docket, self._rule(docket, values))

    def _report(self, docket: _Docket, rulings: list[Ruling]) -> None:
        if rulings:
            *earlier, last = docket.tickets
            dump = docket.evidence.dump if docket.evidence else None
            self.reporter.report(last, rulings, dump, earlier)


def _too_large(squares: Any) -> bool:
    return not sum(squares.tolist()) <= _FLOAT32_MAX


def _squares(optimizer: Any, gradients: Gradients, each: bool) -> Tensor:
    squares = gradients.squares(each)
    # GradScaler calls a fused optimizer with gradients still scaled, and even on overflow,
    # which is its own business and no fault.
    scale, overflow = vars(optimizer).get("grad_scale"), vars(optimizer).get("found_inf")
    if not isinstance(overflow, Tensor):
        return squares
    excused = to_device_of(overflow, squares) != 0
    if isinstance(scale, Tensor):
        scale = to_device_of(scale, squares)
        squares = squares / scale / scale
        # Under bfloat16 the scale grows until the squares of sound gradients overflow.
        excused = excused | (scale > 2.0**40)
    return torch.where(excused, squares.nan_to_num(1.0, 1.0), squares)
