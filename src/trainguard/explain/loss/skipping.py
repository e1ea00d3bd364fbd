"""Keeps a bad loss from training when a backward pass reaches it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import tree
from ...incidents.findings import Finding
from ...incidents.reporter import Reporter
from ...watch.loss.call import Call
from ...watch.loss.decision import SKIP, Decision
from ...watch.step.passes import (
    LOSS_OF,
    Attachments,
    BackwardPass,
    BackwardPasses,
    MicroBatch,
    graph_nodes,
    leaves_of,
    runs_own_backward,
)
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


def zero_gradients(
    call: Call, micro_batch: MicroBatch, losses: Sequence[Tensor], passes: BackwardPasses
) -> None:
    known = (p for module in (*call.plan.models, *call.modules()) for p in module.parameters())
    leaves, reporter = list(map(weakref.ref, leaves_of(losses, known))), call.plan.reporter

    # This function lives as long as the user's loss, so it must not refer to the call.
    def prepare(backward: BackwardPass) -> None:
        alive = [leaf for each in leaves if (leaf := each()) is not None]
        if not _cut_off_from_good_losses(backward, passes.roots, alive):
            backward.zero_gradients(alive)
            backward.after_success(partial(_report_shared_pass, reporter, backward.reached))

    micro_batch.is_bad = True
    micro_batch.prepare += (prepare,)


def clear_gradients_of_outputs(result: Any) -> None:
    """A balancer asks for a loss's gradient at the model's output, and keeps its mean norm."""
    for output in tree.tensors(result):
        if output.grad_fn is not None and output.dim() and output.is_floating_point():
            output.register_hook(_without_nan)


def _without_nan(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.nan_to_num(0, 0, 0)


def _cut_off_from_good_losses(backward: BackwardPass, roots: Any, leaves: list[Tensor]) -> bool:
    """If a good loss was added to a bad one, zeroes only what flows out of the bad one's graph."""
    tensors = roots if isinstance(roots, (list, tuple)) else [roots]
    reached = set(graph_nodes((getattr(each, "grad_fn", None) for each in tensors), _is_bad))
    good = {node for node in reached if not _is_bad(node)}
    if not any(getattr(node.metadata.get(LOSS_OF), "function", None) for node in good):
        return False
    behind = graph_nodes(reached - good, good.__contains__)
    bad = {node for node in behind if node not in good and not hasattr(node, "variable")}
    reentrant = list(filter(runs_own_backward, bad))
    if reentrant:
        # Such a node writes to the parameters by itself, so they take zeros while it runs.
        inside = Attachments()
        inside.zero_gradients(leaves)
        inside.active = False
        backward.at_end(inside.end)
        for node in reentrant:
            inside.at_end(node.register_prehook(lambda _: setattr(inside, "active", True)).remove)
            inside.at_end(node.register_hook(lambda *_: setattr(inside, "active", False)).remove)
    for node in bad:
        leaving = [following not in bad for following, _ in node.next_functions]
        if any(leaving):
            backward.at_end(node.register_hook(partial(_zero_some, leaving)).remove)
    return True


def _is_bad(node: Any) -> bool:
    return getattr(node.metadata.get(LOSS_OF), "is_bad", False)


def _zero_some(chosen: Sequence[bool], gradients: Sequence[Any], received: object) -> Any:
    pairs = zip(gradients, chosen)
    return tuple(torch.zeros_like(g) if is_one and g is not None else g for g, is_one in pairs)


def _report_shared_pass(reporter: Reporter, reached: Sequence[MicroBatch]) -> None:
    """Zeroing the parameters' gradients zeroes those of any loss that was added to the bad one."""
    bad = [batch.info for each in reached if each.is_bad for batch in each.batches]
    others = (batch.info for each in reached if not each.is_bad for batch in each.batches)
    good = [info for info in others if info.lost < info.size]
    if good:
        fix = "Call backward on each loss by itself, and only the bad one is lost."
        reporter.record(good, lost_with(bad[0], "had its loss added to", fix))
