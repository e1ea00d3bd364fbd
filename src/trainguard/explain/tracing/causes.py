"""Turns what the tracer saw into a cause, a module and the rows affected."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...incidents.text import describe_module, some
from ...watch.model.attention import is_padding_mask, is_torch_attention
from .reordering import Reordering
from .tracer import Sighting, Tracer, Visit
from .values import has_stray_minus_inf, is_within, largest_finite

BAD_INPUT = "bad input"
BAD_MASK = "bad-mask"
BAD_WEIGHTS = "bad weights"
_FLOAT16_ROOT = 255.0
_FIXES = {
    BAD_INPUT: "Check that data, and what happens to the batch between the loader and the model.",
    BAD_WEIGHTS: "Resume from a checkpoint with finite weights.",
    "half-precision overflow": "Run that module in float32 or bfloat16, or scale its inputs down.",
    BAD_MASK: "True must mean hidden, and every query must keep at least one key.",
    "computation": "Look there for log, sqrt, exp or a division that can leave its range.",
}


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    found: str
    module: str | None = None
    # For each number of rows that the bad tensor can have: which of them are bad, unless all are.
    rows: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    reordering: Reordering = field(default_factory=Reordering)

    @property
    def fix(self) -> str:
        return _FIXES[self.cause]


def diagnose(tracer: Tracer) -> Diagnosis | None:
    sighting = tracer.in_forward
    backward = tracer.in_backward
    if backward is not None:
        # A NaN that was masked out of the loss still meets the weights on the way back.
        masked = backward.visit is not None and backward.visit.bad_inputs
        sighting = tracer.first if masked and tracer.first else backward
    if sighting is None:
        return None
    visit, moved = sighting.visit, sighting.reordering
    if visit is None:
        found = (
            f"It began in the backward pass of the loss function itself, in {sighting.operation}."
        )
        return Diagnosis("computation", found, None, _rows(sighting), moved)
    place = f"{describe_module(visit.name)} ({type(visit.module).__name__})"
    rows = _rows(sighting)
    if sighting.arrived and not sighting.values.shape:
        # The function has made it itself, and has given its loss to a module such as a metric.
        return None
    if sighting.arrived:
        found = f"The cause is bad input: it was already there on entry to {place}."
        return Diagnosis(BAD_INPUT, found, None, rows, moved)
    if sighting.operation is not None:
        found = f"It began in the backward pass of {place}, in {sighting.operation}."
        return Diagnosis("computation", found, visit.name, rows, moved)
    *_, root = visit.lineage()
    given = (
        a for n, a in root.arguments.items() if isinstance(a, Tensor) and n not in root.masks()
    )
    if any(
        each.is_floating_point() and each.numel() and has_stray_minus_inf(each) for each in given
    ):
        found = f"The cause is bad input: the model was given -inf, which {place} made NaN."
        return Diagnosis(BAD_INPUT, found, None, rows, moved)
    cause, why = _cause(sighting, visit, list(rows.values()))
    rows = {} if cause == BAD_WEIGHTS else rows
    return Diagnosis(cause, f"It began in {place}{why}.", visit.name, rows, moved)


def _cause(sighting: Sighting, visit: Visit, rows: list[tuple[int, ...]]) -> tuple[str, str]:
    weights = [name for name, p in visit.module.named_parameters() if not is_within(p)]
    if weights:
        return BAD_WEIGHTS, f", from bad weights: {some(weights)} is already non-finite"
    mask = _blinding_mask(visit, rows)
    if mask is not None:
        return BAD_MASK, f", from a bad-mask: {mask}"
    inputs = [
        a for a in visit.arguments.values() if isinstance(a, Tensor) and a.is_floating_point()
    ]
    largest = max((largest_finite(each) for each in inputs if each.numel()), default=0.0)
    if sighting.values.dtype == torch.float16 and (
        largest > _FLOAT16_ROOT or sighting.values.has_plus_inf
    ):
        return "half-precision overflow", (
            f", from half-precision overflow: its inputs reach {largest:.3g}, "
            "and float16 ends at 65504"
        )
    return "computation", f", whose inputs were finite, at most {largest:.3g} in size"


def _blinding_mask(visit: Visit, rows: list[tuple[int, ...]]) -> str | None:
    """Describes a mask that leaves some query no key."""
    masks = {name: _hidden(mask) for name, mask in visit.masks().items()}
    padding, plane = masks.get("key_padding_mask"), masks.get("attn_mask")
    if padding is not None and plane is not None and padding.dim() == plane.dim() == 2:
        fits = padding.shape[1] == plane.shape[1]
        if fits and not padding.all(-1).any() and not plane.all(-1).any():
            masks["attn_mask with key_padding_mask"] = padding[:, None] | plane
    for name, value in visit.arguments.items():
        is_scores = isinstance(value, Tensor) and value.is_floating_point() and value.numel()
        if name not in masks and is_scores:
            best = value.detach().amax(-1, keepdim=True)
            masks[f"the mask applied to {name}"] = best == float("-inf")
    for name, hidden in masks.items():
        # In other masks True may mean "keep", so they count only if they hide the bad rows.
        sure = is_padding_mask(name) or is_torch_attention(visit.module) or " " in name
        for blind in (hidden,) if sure else (hidden, ~hidden):
            if blind.dim() < 2 or not blind.all(-1).any():
                continue
            affected = blind.all(-1).reshape(len(blind), -1).any(1).nonzero().flatten().tolist()
            if sure or tuple(affected) in rows:
                inverted = sure and blind.dim() == 2 and blind[:, 0].all() and not blind.all()
                hint = ", and looks inverted" if inverted else ""
                return f"{name} hides every key from some query{hint}"
    return None


def _hidden(mask: Tensor) -> Tensor:
    return mask == float("-inf") if mask.is_floating_point() else mask.bool()


def _rows(sighting: Sighting) -> dict[int, tuple[int, ...]]:
    """The batch axis is the first or the second. If they have one size, they must agree."""
    visit = sighting.visit
    # The gradient of a weight has no batch axis, whatever its sizes are.
    has_rows = visit is not None and sighting.values.shape in visit.shapes
    values = sighting.values if has_rows else sighting.reached
    if values is None:
        return {}
    found: dict[int, tuple[int, ...]] = {}
    for size, rows in zip(values.shape, values.indexes):
        telling = len(rows) < size or size == 1
        found[size] = rows if telling and found.get(size, rows) == rows else ()
    return found
