"""Finds where a NaN began, by a trial of the call that made it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import tree
from ...compat.autograd import gradient_hooks_set_aside, in_backward
from ...compat.compiling import compilation_paused, uncompiled
from ...compat.devices import in_process_group
from ...compat.tensors import sparse_values
from ...device import read, read_lists
from ...incidents.findings import Finding, Utterance
from ...losses.screened import LossRows
from ...parallel import ddp
from ...parallel.collectives import CollectiveRefused
from ...randomness import RandomState
from ...watch.loss.call import Call
from ...watch.loss.running import BackwardInRerun, running
from ...watch.step.passes import graph_nodes, leaves_of, runs_own_backward
from ..loss import findings
from ..rerun import gradients_set_aside, trial, why_not_again
from .causes import Diagnosis, diagnose
from .reordering import RowWatch
from .tracer import Tracer

_OTHER_DRAWS = 3
_AT_RANDOM = "Check the noise and the other random augmentations of your loss function."
_KEPT_FROM_RERUN = (
    "This backward pass has reached a tensor that your code kept from trainguard's rerun of a bad "
    "batch. Pass Guard(locate=False)."
)


class _Seen(NamedTuple):
    diagnosis: Diagnosis | None
    gradients_are_finite: bool
    rows: list[LossRows]
    # Where the trial left the random streams.
    next_draw: RandomState | None


def locate(call: Call, finding: Finding, backward: bool) -> list[Finding] | None:
    """The finding with where its NaN began, or `None` if no rerun shows that."""
    if not (_may_run(call) and call.plan.models and call.plan.reporter.take_turn_to_trace()):
        return None
    return _located(call, finding, 1.0 if backward else None) or None


def locate_if_incurable(call: Call, finding: Finding) -> list[Finding] | None:
    """Nothing can overflow at a scale of zero, so what is still non-finite has another cause.

    The list is empty if it is not known where that is. Only the search for it is rate-limited.
    """
    seen = _attempt(call, 0.0, traced=False) if _may_run(call) else None
    if seen is None or seen.gradients_are_finite:
        return None
    if not call.plan.reporter.take_turn_to_trace():
        return []
    return _located(call, finding, 0.0)


def overflowing_module(call: Call, scale: float) -> str | None:
    seen = _attempt(call, scale, traced=True) if _may_run(call) else None
    return seen.diagnosis.module if seen and seen.diagnosis else None


def _may_run(call: Call) -> bool:
    # A gradient hook holds its parameter's lock, for which a second backward pass would wait.
    is_wanted = call.plan.policy.settings.locate and not in_backward()
    return is_wanted and why_not_again(call) is None


def _located(call: Call, finding: Finding, seed: float | None) -> list[Finding]:
    seen = _attempt(call, seed, traced=True)
    if seen is None or seen.diagnosis is None:
        return []
    *before, located = findings.with_diagnosis(
        finding, call.batches, seen.diagnosis, _affected(call, seen)
    )
    culprits = _at_every_draw(call, located.culprits, seen, seed)
    if located.culprits and not culprits:
        found = f"{located.found} Other random draws do not repeat that."
        located = replace(located, found=found, fix=_AT_RANDOM)
    return [*before, replace(located, culprits=culprits)]


def _affected(call: Call, seen: _Seen) -> list[Utterance]:
    return findings.affected(call, seen.diagnosis, seen.rows) if seen.diagnosis else []


def _at_every_draw(
    call: Call, culprits: tuple[Utterance, ...], seen: _Seen | None, seed: float | None
) -> tuple[Utterance, ...]:
    """The function may mix noise into its rows, and a bad clip of that is no fault of theirs."""
    other = call.again()
    for _ in range(_OTHER_DRAWS):
        if not culprits or seen is None or seen.next_draw is None:
            break
        other.random_state = seen.next_draw
        if (seen := _attempt(other, seed, traced=True)) is not None:
            culprits = tuple(filter(_affected(call, seen).__contains__, culprits))
    return culprits


def _attempt(call: Call, seed: float | None, traced: bool) -> _Seen | None:
    """The backward pass starts from a gradient of `seed`. With none, there is no backward pass."""
    # One rank alone must issue no collective, so a function that has one is abandoned there.
    with (
        call.plan.reporter.log.survives("rerun a batch to find where a NaN began"),
        suppress(CollectiveRefused),
    ):
        return _run(call, seed, traced)
    return None


def _run(call: Call, seed: float | None, traced: bool) -> _Seen:
    call = call.again()
    call.kept = call.kept.map(uncompiled)
    watch = RowWatch(t for value in call.kept.values() for _, t in tree.find_tensors(value))
    rows: list[LossRows] = []
    refusals: list[object] = []

    @contextmanager
    def around_forward() -> Iterator[None]:
        with ExitStack() as stack:
            # The rows are wanted even if the function is stopped at its own backward pass.
            stack.callback(note_rows, running()[-1])
            if seed is None:
                # The first run's activations are still there, and a second set may not fit.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_forget, refuse))
            if traced:
                stack.enter_context(watch)
            try:
                yield
            except RuntimeError:
                # torch 1.13 turns what a hook raises into this.
                if refusals:
                    raise BackwardInRerun from None
                raise

    def refuse(forgotten: object) -> Any:
        """The function takes gradients of its own, as by `torch.autograd.grad`."""
        if not running():
            raise RuntimeError(_KEPT_FROM_RERUN)
        refusals.append(forgotten)
        raise BackwardInRerun

    def note_rows(again: Call) -> None:
        rows.extend(each.explain(read_lists(each.numbers)) for each in again.row_losses if traced)

    models, finite, next_draw = call.models(), True, None
    with (
        compilation_paused(),
        Tracer(models if traced else (), traced and seed is not None, watch) as tracer,
    ):
        # A trace changes no result, and so need not repeat what is done only at this step.
        with suppress(BackwardInRerun), trial(call, around_forward(), rewinds=False) as every:
            losses = [loss for loss in every if loss.requires_grad]
            tracer.stop_forward(losses)
            next_draw = RandomState.capture(call.plan.models.accelerators())
            if seed is not None and losses:
                known = (p for module in (*models, *call.modules()) for p in module.parameters())
                with ddp.bypassed():
                    finite = _run_backward(losses, leaves_of(losses, known), seed)
        return _Seen(diagnose(tracer), finite, rows, next_draw)


def _run_backward(losses: list[Tensor], leaves: list[Tensor], seed: float) -> bool:
    """Returns whether the gradients are finite."""
    seeds = [torch.full_like(loss, seed) for loss in losses]
    is_reentrant = any(map(runs_own_backward, graph_nodes(loss.grad_fn for loss in losses)))
    with gradient_hooks_set_aside(leaves):
        if not is_reentrant:
            return _are_finite(torch.autograd.grad(losses, leaves, seeds, allow_unused=True))
        # Reentrant checkpointing needs a real backward pass, which would start DDP's all-reduce.
        if in_process_group():
            raise BackwardInRerun
        with gradients_set_aside(leaves):
            torch.autograd.backward(losses, seeds)
            return _are_finite([leaf.grad for leaf in leaves])


def _are_finite(gradients: Sequence[Tensor | None]) -> bool:
    dense = (sparse_values(g) if g.is_sparse else g for g in gradients if g is not None)
    sums = read([each.sum(dtype=torch.float32) for each in dense if not each.is_complex()])
    return all(map(math.isfinite, sums))


def _forget(tensor: object) -> Any:
    return None
