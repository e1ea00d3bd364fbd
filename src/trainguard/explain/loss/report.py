"""Turns the numbers of one loss call into findings, and learns whether its function sorts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...device import Values, read
from ...incidents.findings import Finding, fix_of
from ...losses.screened import LossRows
from ...policy import Policy
from ...watch.loss.call import Call
from ...watch.model.models import are_same
from ...watch.model.statistics import Snapshot, statistics_are_finite
from ...watch.training import Purpose
from ..rows.findings import BAD_INDEX, of_only_row
from ..step.statistics import bad_statistics
from ..tracing.locate import locate
from . import findings, naming
from .samples import rows_moved, take_samples


def explain_call(
    call: Call,
    rows: Sequence[LossRows],
    totals: Sequence[float],
    largest: Values,
    statistics: Snapshot,
    samples: Values,
) -> tuple[list[Finding], bool]:
    """The findings, and whether the loss is finite. A guess at the call's batch gets settled.

    `largest` and `statistics` are those after the call.
    """
    plan, training = call.plan, bool(call.training)
    policy, losses = plan.policy, list(zip(call.row_losses, rows))
    call.batches = tuple(
        naming.settle(each, rows) if each.rivals else each for each in call.batches
    )
    if not samples and any(each.faults or each.with_nan for each in rows):
        # After a fault another read is worth it, if the model's inputs are still there.
        samples = read(take_samples(call.tensors, call.model_inputs))
    same = call.has_same_inputs or are_same(call.tensors, call.model_inputs)
    plan.names.learn(rows, call.batches, rows_moved(samples, same))

    if call.has_bad_index:
        # What was computed from a clamped index is no result, and shows no other fault.
        is_skipped = training and not call.ran_backward and bool(plan.has_worked)
        fatal = replace(BAD_INDEX, remedy="raised", fatal=True)
        return [
            findings.with_diagnosis(BAD_INDEX if is_skipped else fatal, call.batches, None)[0]
        ], False
    if plan.fields.to_come and plan.names.is_learning and call.function is not None:
        plan.fields.note(dict(call.kept.each()), len(call.batches[0].utterances))
    found = findings.row_findings(call, losses, training)
    bad = findings.bad_loss(call, totals, losses, training)
    if bad is not None and not (policy.ignores(bad.code) or _has_no_row_left(call, losses, totals)):
        # An infinite row that was not left out is no second incident.
        found = [each for each in found if each.code != bad.code or _is_left_out(each, policy)]
        found += (
            _from_unalignable_rows(call, bad, found, totals)
            or of_only_row(call, bad)
            or locate(call, bad, backward=False)
            or findings.with_diagnosis(bad, call.batches, None)
        )
    # A skipped batch takes its statistics with it, and that is no second incident either.
    skipped = bad is not None and training and policy.intervenes(bad.code)
    if not skipped and not statistics_are_finite(largest):
        found.append(bad_statistics(statistics))
    return found, bad is None


def _has_no_row_left(call: Call, losses: findings.Explained, totals: Sequence[float]) -> bool:
    """The guard itself makes such a validation loss infinite, and the rows' incident says so."""
    if call.training or sum(totals) != math.inf:
        return False
    return any(
        loss.purpose is Purpose.VALIDATION
        and sum(f.own and call.plan.policy.intervenes(f.code) for f in rows.faults)
        == len(rows.frames)
        for loss, rows in losses
        if not loss.zero_infinity
    )


def _from_unalignable_rows(
    call: Call, bad: Finding, found: Sequence[Finding], totals: Sequence[float]
) -> list[Finding]:
    """An unalignable row that was left in has an infinite loss, and a trace would blame the CTC."""
    left_in = [
        f for f in found if f.code == "unalignable" and not _is_left_out(f, call.plan.policy)
    ]
    if not left_in or sum(totals) != math.inf:
        return []
    named = (*bad.named, *(each for finding in left_in for each in finding.named))
    explained = replace(bad, named=named, fix=fix_of(left_in[0]))
    return findings.with_diagnosis(explained, call.batches, None)


def _is_left_out(finding: Finding, policy: Policy) -> bool:
    return finding.handled or (finding.remedy == "dropped" and policy.intervenes(finding.code))
