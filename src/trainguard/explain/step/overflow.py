"""Tells a step that GradScaler skipped for an overflow from one that no scale could have saved."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial

from ...incidents.findings import Finding
from ...incidents.reporter import Reporter
from ...incidents.text import describe_module
from ...parallel import agreement
from ...watch.loss.call import Call
from ...watch.step.accumulation import StepInputs
from ..loss.kept import dump_call
from ..tracing.locate import locate_if_incurable, overflowing_module
from .report import with_candidates

# A rank whose own gradients are sound waits so long for the others, and ten times its own rerun.
_PATIENCE_SECONDS = 10.0


def find_incurable(inputs: StepInputs, is_shared: bool) -> tuple[list[Finding], Call | None] | None:
    """The findings and the call at fault, if the gradients are non-finite at any scale."""
    start = time.monotonic()
    finding = Finding(
        "non-finite-grad",
        "the gradients are non-finite at any loss scale.",
        "skipped",
        wording={
            "skipped": "Skipped the step, and kept the scale.",
            "logged": "GradScaler skipped the step, and lowered its scale.",
        },
    )
    own = None
    for call in reversed(inputs.calls):
        found = locate_if_incurable(call, finding)
        if found is not None:
            batches = [batch.info for batch in call.batches]
            certain = not any(batch.rivals for batch in call.batches)
            own = found or [with_candidates(finding, batches, certain)], call
            break
    patience = _PATIENCE_SECONDS + 10 * (time.monotonic() - start)
    if is_shared and not agreement.on_any_rank(own is not None, patience):
        return None
    if is_shared and own is None:
        elsewhere = "the gradients of another rank are non-finite at any loss scale."
        return [replace(finding, found=elsewhere, fix="That rank's log has the cause.")], None
    return own


def report_incurable(
    reporter: Reporter, inputs: StepInputs, findings: list[Finding], call: Call | None
) -> None:
    dump = partial(dump_call, call) if call else None
    reporter.report(inputs.batches, reporter.policy.decide(findings), dump)


def report_falls(
    reporter: Reporter, inputs: StepInputs, falls: int, scale: float, lowered: float
) -> None:
    if reporter.policy.ignores("loss-scale"):
        return
    modules = (overflowing_module(each, scale) for each in reversed(inputs.calls))
    module = next((each for each in modules if each is not None), None)
    found = f"the loss scale has fallen {falls} times without growing, to {lowered:g}."
    if module is not None:
        found += f" The gradients overflow in {describe_module(module)}."
    fix = None if module is not None else "Look for overflow, or a NaN that no scale can cure."
    finding = Finding(
        "loss-scale", found, "logged", fix=fix, module=module, details={"scale": lowered}
    )
    reporter.report(inputs.batches, reporter.policy.decide([finding]))
