"""Takes one batch through reading, checking, ruling and repair."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from .. import tree
from ..incidents.dumps import Dump
from ..incidents.record import Finding, Origin, Ruling, UsageError
from ..incidents.reporter import Reporter
from ..incidents.ticket import Ticket
from ..randomness import RandomState
from .checks import check, has_nan
from .cuts import Provenance
from .handover import Handover
from .history import History
from .recognise import read_view
from .repair import Plan, make_plan, rebuild
from .rules import Rules
from .view import View

# Stands for a batch of which nothing is left. `None` could be a user's batch.
NOTHING: Any = object()


class BatchGuard:
    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.handover = Handover()
        # The last good training batch.
        self.spare: Any = NOTHING
        # The loss function that it is good for: another may take other batches.
        self.spare_owner: int | None = None
        # A loss that rejects a batch with no token at all has been called.
        self.empty_is_fatal = False
        self._told_of_spans = False

    def spare_for(self, function: object) -> Any:
        return self.spare if self.spare_owner == id(function) else NOTHING

    def read(
        self, batch: Any, history: History, provenance: Provenance | None = None
    ) -> View | None:
        log = self.reporter.log
        try:
            view = read_view(batch, self.reporter.settings.layout, provenance)
        except UsageError:
            raise
        except Exception as error:
            log.trouble("read a batch", error)
            return None
        if view is not None and (not view.doubtful or history.knows(view)):
            return view
        log.once(
            "layout",
            f"trainguard does not know the layout of this {type(batch).__name__} batch, and "
            "checks it only for NaN. Describe it with Guard(layout=trainguard.Layout(...)).",
        )
        return None

    def may_read(self, batch: Any) -> bool:
        """Checking a batch on a device means waiting for the device."""
        elsewhere = off_host(batch)
        if not elsewhere or (self.reporter.settings.sync and not elsewhere[0].is_meta):
            return True
        self.reporter.log.once(
            "device",
            "trainguard does not check batches that are already on a device when sync=False. "
            "Wrap a loader that yields them on the host.",
        )
        return False

    def inspect(
        self,
        batch: Any,
        view: View | None,
        ticket: Ticket,
        history: History,
        can_skip: bool = True,
    ) -> Any:
        """The batch itself, a repaired one, or `NOTHING`. Fills in the ticket."""
        rulings: list[Ruling] = []
        result = batch
        with self.reporter.log.survives("check a batch"):
            result, rulings = self._rule(batch, view, ticket, history)
        if result is NOTHING and not can_skip:
            result, rulings = batch, [Ruling(finding, "logged") for finding, _ in rulings]
        if rulings:
            self.reporter.report(ticket, rulings, lambda: dump_of(batch, view))
        return result

    def _rule(
        self, batch: Any, view: View | None, ticket: Ticket, history: History
    ) -> tuple[Any, list[Ruling]]:
        settings = self.reporter.settings
        findings = self._find(batch, view, ticket, history)
        if not findings:
            return batch, []
        rulings = [r for r in settings.rule(findings) if not self._is_old_news(r, ticket)]
        actions = {action for _, action in rulings}
        if "raised" in actions or actions <= {"logged"}:
            return batch, rulings
        if view is not None and "skipped" not in actions:
            plan = make_plan(view, rulings, settings.limits.max_abs, history.tight)
            if plan.keep:
                return self.apply(batch, view, plan, ticket), rulings
        return NOTHING, [Ruling(f, a if a == "logged" else "skipped") for f, a in rulings]

    def apply(self, batch: Any, view: View, plan: Plan, ticket: Ticket) -> Any:
        repaired = rebuild(batch, view, plan)
        after = read_view(repaired, self.reporter.settings.layout, None)
        if after is None or after.malformed:
            raise ValueError("the repaired batch does not fit its own layout")
        describe(ticket, replace(after, origins=[view.origins[index] for index in plan.keep]))
        return repaired

    def _find(
        self, batch: Any, view: View | None, ticket: Ticket, history: History
    ) -> list[Finding]:
        if view is None:
            if not has_nan(tree.tensors(batch)):
                return []
            return [Finding("non-finite-input", f"{ticket.position} holds NaN.", "skipped")]
        describe(ticket, view)
        bad_shape = history.check(view)
        if bad_shape is not None:
            return [bad_shape]
        if not view.lengths and not view.row_count:
            return [Finding("bad-shape", "the batch has no rows.", "skipped")]
        rules = Rules(self.reporter.settings.limits, view.kind)
        findings = check(view, rules, ticket.position, self.empty_is_fatal)
        # Lengths that do not fit may mean that this batch's axes are the wrong way round.
        if sum(len(f.rows) for f in findings if f.code == "bad-length") * 2 <= len(view.lengths):
            history.learn(view)
        return findings

    def _is_old_news(self, ruling: Ruling, ticket: Ticket) -> bool:
        code = ruling.finding.code
        if ruling.action != "logged":
            return False
        if code != "span-mismatch":
            return code in ticket.reported
        told, self._told_of_spans = self._told_of_spans, True
        return told


def off_host(batch: Any) -> list[Tensor]:
    return [tensor for tensor in tree.tensors(batch) if not tensor.is_cpu]


def describe(ticket: Ticket, view: View) -> None:
    """Give every utterance of the view an origin, and copy what the loss will need."""
    known: Sequence[Origin] = view.origins
    if len(known) != len(view.lengths):
        known = [Origin("")] * len(view.lengths)
    rows = view.rows if len(view.rows) == len(known) else range(len(known))
    view.origins = ticket.origins = [
        origin if origin.id else Origin(f"{ticket.position} row {row}", positional=True)
        for origin, row in zip(known, rows)
    ]
    ticket.rows, ticket.starts = view.rows, view.starts
    ticket.lengths, ticket.token_counts = view.lengths, view.token_counts


def dump_of(batch: Any, view: View | None, random_state: RandomState | None = None) -> Dump:
    dump = Dump(batch, random_state or RandomState.capture())
    if view is None or view.malformed:
        return dump
    dump.inputs = {
        "path": list(view.fields.inputs),
        "batch_axis": view.batch_axis,
        "time_axis": view.time_axis,
    }
    for index, origin in enumerate(view.origins):
        dump.utterances.append(
            {
                "id": origin.id,
                "row": view.rows[index],
                "start": view.starts[index],
                "length": view.lengths[index],
                "text": view.texts[index] if view.texts else _tokens(batch, view, index),
            }
        )
    return dump


def _tokens(batch: Any, view: View, index: int) -> str | None:
    if view.fields.targets is None or not view.token_counts:
        return None
    targets, count = tree.get(batch, view.fields.targets), view.token_counts[index]
    if getattr(targets, "ndim", None) == 1:
        tokens = targets[sum(view.token_counts[:index]) :][:count]
    else:
        tokens = targets[index][: max(count, 0)]
    return " ".join(map(str, tokens.tolist() if hasattr(tokens, "tolist") else tokens))
