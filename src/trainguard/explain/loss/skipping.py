"""Keeps a bad loss from training when a backward pass reaches it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from ...incidents.findings import Finding
from ...incidents.reporter import Reporter
from ...watch.loss.call import Call
from ...watch.loss.decision import SKIP, Decision
from ...watch.step.passes import BackwardPass, MicroBatch, leaves_of
from .findings import lost_with


def skip_if_it_trains(call: Call, micro_batch: MicroBatch, found: list[Finding]) -> Decision | None:
    """A bad loss that was taken for evaluation is skipped after all if backward reaches it."""
    bad = (each for each in found if each.code == "non-finite-loss" and "batch" in each.details)
    decided = call.plan.policy.decide(replace(each, remedy="skipped") for each in bad)
    skipped = [each for each in decided if each.action == "skipped"]
    if not skipped:
        return None
    reporter, infos = call.plan.reporter, [batch.info for batch in call.batches]
    micro_batch.grad_masked = True
    micro_batch.prepare += (lambda _: reporter.record(infos, skipped),)
    return SKIP


def zero_gradients(call: Call, micro_batch: MicroBatch, losses: Sequence[Tensor]) -> None:
    known = (p for module in (*call.plan.models, *call.modules()) for p in module.parameters())
    leaves, reporter = list(map(weakref.ref, leaves_of(losses, known))), call.plan.reporter

    # This function lives as long as the user's loss, so it must not refer to the call.
    def prepare(backward: BackwardPass) -> None:
        backward.zero_gradients(leaf for each in leaves if (leaf := each()) is not None)
        backward.after_success(partial(_report_shared_pass, reporter, backward.reached))

    micro_batch.is_bad = True
    micro_batch.prepare += (prepare,)


def _report_shared_pass(reporter: Reporter, reached: Sequence[MicroBatch]) -> None:
    """Zeroing the gradients of a bad loss zeroes those of any loss that was added to it."""
    bad = [batch.info for each in reached if each.is_bad for batch in each.batches]
    others = (batch.info for each in reached if not each.is_bad for batch in each.batches)
    good = [info for info in others if info.lost < info.size]
    if good:
        fix = "Call backward on each loss by itself, and only the bad one is lost."
        reporter.record(good, lost_with(bad[0], "had its loss added to", fix))
