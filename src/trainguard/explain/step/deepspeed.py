"""Puts on record the steps that were skipped under DeepSpeed, whose gradients are out of reach."""

from __future__ import annotations

from ...incidents.findings import Action, Finding
from ...incidents.reporter import Reporter
from ...watch.step.accumulation import StepInputs
from .report import with_candidates

_SKIPPED = "DeepSpeed skipped the step."


def report_overflow(reporter: Reporter, inputs: StepInputs, scale: float) -> None:
    """DeepSpeed tries scales that are too high on purpose, so this is no fault."""
    finding = Finding(
        "skipped-step",
        f"the gradients are non-finite at a loss scale of {scale:g}.",
        "logged",
        wording={"logged": _SKIPPED},
        fix="That is normal at the start, and each time that the scale has grown.",
        details={"scale": scale},
    )
    reporter.report(inputs.batches, reporter.policy.decide([finding]))


def report_bad_gradients(reporter: Reporter, inputs: StepInputs, by_deepspeed: bool) -> None:
    batches, accumulated, _ = inputs
    # A bad loss whose gradients could not be masked in time is on record already.
    if all(info.skipped_for == "non-finite-loss" for info in batches):
        return
    wording: dict[Action, str] = {"skipped": "Skipped the step."}
    if by_deepspeed:
        wording = {"skipped": _SKIPPED, "logged": _SKIPPED}
    found = "the gradient norm is not finite."
    finding = Finding("non-finite-grad", found, "skipped", wording=wording)
    is_certain = accumulated is not None and accumulated.certain
    reporter.report(
        batches, reporter.policy.decide([with_candidates(finding, batches, is_certain)])
    )
