"""Turns the numbers of one loss call into findings, and learns whether its function sorts."""

from __future__ import annotations

from collections.abc import Sequence

from ...device import Values, read
from ...incidents.findings import Finding
from ...losses.screened import LossRows
from ...policy import Policy
from ...watch.loss.call import Call
from ...watch.model.models import are_same
from ...watch.model.statistics import Snapshot, statistics_are_finite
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
    probed: Sequence[Values],
) -> tuple[list[Finding], bool]:
    """The findings, and whether the loss is finite. A guess at the call's batch gets settled.

    `largest` and `statistics` are those after the call, and `probed` is for `call.probes`.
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

    found = findings.row_findings(call, losses, training)
    bad = findings.bad_loss(call, totals, losses, training)
    if bad is not None and not policy.ignores(bad.code):
        # An infinite row that was not left out is no second incident.
        found = [each for each in found if each.code != bad.code or _is_left_out(each, policy)]
        found += locate(call, bad, backward=False) or findings.with_diagnosis(
            bad, call.batches, None
        )
    # A skipped batch takes its statistics with it, and that is no second incident either.
    skipped = bad is not None and training and policy.intervenes(bad.code)
    if not skipped and not statistics_are_finite(largest):
        found.append(bad_statistics(statistics))
    for (_, advise), values in zip(call.probes, probed):
        found += plan.reporter.news(advise(values))
    return found, bad is None


def _is_left_out(finding: Finding, policy: Policy) -> bool:
    return finding.handled or (finding.remedy == "dropped" and policy.intervenes(finding.code))
