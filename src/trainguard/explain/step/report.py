"""Says what is wrong with the gradients of a step, and whose they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ...device import Values
from ...incidents.findings import Action, Finding, batch_holds, ids_of
from ...incidents.reporter import Reporter
from ...incidents.text import some
from ...parallel import ddp
from ...watch.batch_info import BatchInfo
from ...watch.model.models import ModelGuard
from ...watch.model.statistics import statistics_are_finite
from ...watch.step.accumulation import Step
from ...watch.step.verdict import is_sound
from ..loss.kept import dump_call
from ..tracing.locate import locate
from .statistics import bad_statistics
from .weights import parameter_names


def report_step(
    reporter: Reporter,
    models: ModelGuard,
    step: Step,
    squares: Sequence[float],
    largest: Values,
    may_rerun: bool,
) -> None:
    """`squares` are those of each gradient's norm, unless their sum is sound."""
    policy, (batches, accumulated, calls) = reporter.policy, step.inputs
    findings: list[Finding] = []
    if not is_sound(sum(squares)) and policy.intervenes("non-finite-grad"):
        ddp.forget_feedback(models.guests())
    if not is_sound(sum(squares)) and not policy.ignores("non-finite-grad"):
        # A bad loss whose gradients could not be masked in time is on record already.
        if all(info.skipped_for == "non-finite-loss" for info in batches):
            return
        finding = _bad_gradients(models, step, squares)
        located = locate(calls[-1], finding, backward=True) if calls and may_rerun else None
        certain = accumulated is not None and accumulated.certain
        findings = located or [with_candidates(finding, batches, certain)]
    is_skipped = bool(findings) and policy.intervenes("non-finite-grad")
    if not is_skipped and not statistics_are_finite(largest):
        findings.append(bad_statistics(step.statistics))
    findings = policy.decide(findings)
    # Among several micro-batches, the latest is dumped only if a rerun has shown it at fault.
    is_located = bool(findings) and "cause" in findings[-1].details
    is_dumped = calls and (is_located or len(calls[-1].batches) == len(batches))
    reporter.report(batches, findings, partial(dump_call, calls[-1]) if is_dumped else None)


def with_candidates(finding: Finding, batches: Sequence[BatchInfo], certain: bool) -> Finding:
    """For bad gradients whose origin is not known."""
    held = [each for info in batches for each in info.utterances]
    found = finding.found
    if len(batches) > 1:
        found += f" They are the sum of {len(batches)} batches."
    elif certain:
        found += batch_holds(held)
    details = {**finding.details, "candidates": list(ids_of(held))}
    return replace(finding, found=found, details=details if certain else finding.details)


def _bad_gradients(models: ModelGuard, step: Step, values: Sequence[float]) -> Finding:
    names, squares = parameter_names(models, step.optimizer), np.asarray(values)
    bad = np.flatnonzero(~np.isfinite(squares)).tolist() or [int(squares.argmax())]
    indexes = sorted(step.order[index] for index in bad)
    parameters = [names.get(id(step.parameters[index]), "?") for index in indexes]
    norm = "nan" if np.isnan(squares).any() else "inf in float32"
    gradient = step.parameters[indexes[0]].grad
    if norm != "nan" and getattr(gradient, "dtype", None) == torch.float16:
        norm = "too large for float16"
    wording: dict[Action, str] = {"skipped": "Skipped the step."}
    if step.steps_on_zeros:
        wording["skipped"] = "Stepped with zero gradients, since sync=False."
    return Finding(
        "non-finite-grad",
        f"the gradient norm is {norm}, from {some(parameters)} "
        f"({len(bad)} of {len(squares)} parameters).",
        "skipped",
        wording=wording,
        details={"parameters": parameters},
    )
