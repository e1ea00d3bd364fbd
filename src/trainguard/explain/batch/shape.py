"""Says how the shape of a batch differs from that of earlier ones, or from its own fields."""

from __future__ import annotations

from ...incidents.findings import Finding, batch_holds
from ...layouts.view import BatchView
from ...watch.loader.plan import BatchPlan


def check_shape(view: BatchView, plan: BatchPlan) -> Finding | None:
    if not plan.fits(view):
        plan.note_misfit(view)
    shape, first = tuple(view.inputs.shape), plan.first(view)
    if first is not None and not plan.fits(view):
        earlier, axis = first.shape, first.feature_axis
        if len(shape) != len(earlier) or axis is None:
            problem = f"earlier batches had {len(earlier)} axes, such as {earlier}"
        else:
            problem = f"earlier batches had {earlier[axis]} features on axis {axis}"
            other = view.time_axis if axis != view.time_axis else 3 - axis
            if shape[other] == earlier[axis]:
                problem += f", so axes {min(axis, other)} and {max(axis, other)} look swapped"
    elif view.malformed:
        problem = view.malformed
    elif not view.utterances and not view.row_count:
        return Finding("bad-shape", "the batch has no rows.", "skipped")
    else:
        return None
    held = batch_holds([each for each in view.utterances if not each.positional])
    return Finding(
        "bad-shape",
        f"the inputs have shape {shape}, and {problem}.{held}",
        "skipped",
        details={"shape": list(shape), "batch": [each.id for each in view.utterances]},
    )
