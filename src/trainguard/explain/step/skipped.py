"""Tells a step that the loop or the trainer has skipped from other uses of a backward pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ...compat.devices import world_size
from ...device import read_lists
from ...incidents.findings import Finding
from ...incidents.record import Incident
from ...incidents.reporter import Reporter
from ...policy import Policy
from ...watch.batch_info import BatchInfo
from ...watch.loss.call import Call
from ...watch.step.accumulation import GradientProbes
from .report import with_candidates
from .weights import CODE as BAD_STATE

CODE = "skipped-step"
_BY_HAND = Finding(
    BAD_STATE,
    "the gradients were non-finite, and an update by hand has put them into the weights.",
    "raised",
    fix="Resume from an earlier checkpoint, and update through a torch.optim.Optimizer.",
)
_NO_LOSS = Finding(
    CODE,
    "the function returned None in place of its loss, so this call trains nothing.",
    "logged",
    on_request="skipped",
    fix="If that loss was not finite, return it: the guard then drops only the rows at fault. "
    'To count each such batch as lost, pass overrides={"skipped-step": "skip"}.',
)


def skipped_by_trainer(
    probes: GradientProbes, batches: Sequence[BatchInfo], usual: int | None, policy: Policy
) -> list[Finding]:
    """For gradients that are gone with no step. `usual` is how many batches the last step had."""
    if not batches or batches[-1].is_probe or probes.have_moved():
        return []
    plain = [each for each in probes.marked if type(each) is Tensor and not each.is_sparse]
    sums = read_lists([each.sum() for each in plain if policy.sync or each.is_cpu])
    if not all(map(math.isfinite, map(abs, sums))):
        if not all(map(math.isfinite, map(abs, read_lists(probes.sums_of_weights())))):
            return [_BY_HAND]
        return [_finding("the gradients were non-finite, and were cleared without a step.")]
    # A trial before training is no skipped step, nor is what accumulation leaves over.
    if usual is None or len(batches) < usual or batches[-1].source is None:
        return []
    if not policy.sync and probes.gradients():
        # Without a read, gradients that are still there may have been clipped and not cleared.
        return []
    if sums and not any(sums) and probes.were_worked_on_and_let_go():
        # Clipping by an infinite norm leaves zeros.
        return [_finding("the gradients were clipped to zero, and then cleared without a step.")]
    found = "the gradients were cleared without a step."
    fix = (
        "That is fine if you only measure them, or add them up by hand. The summary counts each "
        'such step. To count them as lost, pass overrides={"skipped-step": "skip"}.'
    )
    return [replace(_finding(found), remedy="logged", on_request="skipped", fix=fix)]


def report_skipped(
    reporter: Reporter, batches: tuple[BatchInfo, ...], found: list[Finding]
) -> list[Incident]:
    if not found or reporter.policy.ignores(CODE):
        return []
    if found[0] is not _BY_HAND:
        reporter.tracker.note_skipped_step(batches, was_due=False)
    # The loop may pass over a batch that the guard has skipped, and that is on record already.
    if all(info.skipped_for or info.dummy for info in batches):
        return []
    found = _decided(reporter, batches, found)
    return reporter.record(batches, found) if found else []


def _decided(
    reporter: Reporter, batches: tuple[BatchInfo, ...], found: list[Finding]
) -> list[Finding]:
    """What is only logged is advice, and is given once."""
    found = reporter.policy.decide([with_candidates(each, batches, certain=True) for each in found])
    return reporter.news(found) if found and found[0].action == "logged" else found


def note_no_loss(call: Call) -> None:
    """A function that usually returns a loss has returned `None`, as to make Lightning skip."""
    reporter, batches = call.plan.reporter, tuple(batch.info for batch in call.batches)
    if call.ran_backward or call.dummy:
        return
    take_back_nan(call)
    if found := _decided(reporter, batches, [_NO_LOSS]):
        reporter.report(batches, found)


def take_back_nan(call: Call) -> None:
    """For a call that trains nothing, and has put a NaN into a meter or a memory on the way."""
    with call.plan.reporter.log.survives("take a NaN out of what the function keeps"):
        call.plan.habits.use_spares(call.roots(call.function, call.arguments))
        if call.before is not None:
            # Ranks may stack their own lists and gather them, so there those must stay even.
            with_lists = call.dummy and world_size() == 1
            rows = {len(each) for each in call.tensors if each.dim() > 1 and not each.is_nested}
            call.plan.habits.later = call.before.take_back_nan(rows, with_lists)


def _finding(found: str) -> Finding:
    skipped = "The training loop skipped the step by itself."
    return Finding(CODE, found, "skipped", wording={"skipped": skipped})
