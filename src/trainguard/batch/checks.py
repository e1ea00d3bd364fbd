"""Finds what is wrong with a view. Nothing here changes a batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..incidents.record import Action, Finding
from ..incidents.text import some
from .pairing import check_pairing, check_spans
from .rules import Fault, Rules
from .view import View

_DID: dict[tuple[str, Action], str] = {
    ("bad-length", "repaired"): "Clamped the length.",
    ("non-finite-input", "repaired"): "Rewrote the padding.",
}


def check(view: View, rules: Rules, position: str, empty_is_fatal: bool) -> list[Finding]:
    faults: dict[int, list[Fault]] = {}
    rows, width = view.row_count, view.width
    sound = []
    for index, (row, start, length) in enumerate(zip(view.rows, view.starts, view.lengths)):
        if not 0 <= row < rows:
            found = f"points at row {row} of {rows}"
            faults[index] = [Fault("supervision-mismatch", "dropped", found)]
            continue
        span = rules.span(start, length, width)
        if view.texts:
            text = rules.text(view.texts[index])
        else:
            text = (
                rules.tokens(view.token_counts[index], view.token_width)
                if view.token_counts
                else None
            )
        if span or text:
            faults[index] = [fault for fault in (span, text) if fault]
        if length > 0 and 0 <= start < width:
            sound.append(index)
    for index, fault in _value_faults(view, rules, sound):
        faults.setdefault(index, []).append(fault)

    findings = _merge(view, faults) if faults else []
    if faults and empty_is_fatal:
        _condemn_if_all_empty(view, findings)
    if not view.one_to_one:
        findings += check_pairing(view, position)
    elif view.fields.starts is not None and len(sound) == len(view.lengths):
        findings += check_spans(view, rules)
    return findings


def has_nan(tensors: list[Tensor]) -> bool:
    # Not inf: an unknown batch may hold an additive mask.
    floats = [t for t in tensors if t.is_floating_point() and t.numel() and not t.is_sparse]
    return any(np.isnan(_number(tensor.detach().amax())) for tensor in floats)


def _value_faults(view: View, rules: Rules, sound: list[int]) -> Iterator[tuple[int, Fault]]:
    """Index -1 stands for padding that no utterance owns."""
    if not view.inputs.numel() or view.inputs.is_complex():
        return
    inputs = view.inputs.detach() if view.inputs.requires_grad else view.inputs
    # aminmax is the fastest, but copies what is not contiguous.
    low, high = torch.aminmax(inputs) if inputs.is_contiguous() else (inputs.amin(), inputs.amax())
    clean = rules.in_range(_number(low), _number(high))
    data = _on_host(view.by_row_and_time(inputs))
    spans = {i: (view.rows[i], view.starts[i], view.starts[i] + view.lengths[i]) for i in sound}
    for index in _may_be_constant(data, spans) if clean else sound:
        row, start, end = spans[index]
        fault = rules.values(data[row, start:end])
        if fault is not None:
            yield index, fault
    if clean:
        return
    for row, frames in enumerate(data):
        if rules.in_range(float(frames.min()), float(frames.max())):
            continue
        own = [index for index in sound if spans[index][0] == row]
        inside = (frames[spans[index][1] : spans[index][2]] for index in own)
        if all(rules.in_range(float(part.min()), float(part.max())) for part in inside):
            found = "has NaN, inf or a huge value in its padding"
            yield own[0] if own else -1, Fault("non-finite-input", "repaired", found)


def _number(scalar: Any) -> float:
    return float(scalar.tolist())


def _on_host(inputs: Tensor) -> NDArray[Any]:
    inputs = inputs.cpu()
    return (inputs.float() if inputs.dtype == torch.bfloat16 else inputs).numpy()


def _may_be_constant(data: NDArray[Any], spans: dict[int, tuple[int, int, int]]) -> list[int]:
    """One value from three frames of each utterance clears nearly all, without a second pass."""
    width, rest, value = data.shape[1], (0,) * (data.ndim - 2), data.item
    suspects = []
    for index, (row, start, end) in spans.items():
        last = min(end, width) - 1
        first = value(row, start, *rest)
        if first == value(row, (start + last) // 2, *rest) == value(row, last, *rest):
            suspects.append(index)
    return suspects


def _merge(view: View, faults: dict[int, list[Fault]]) -> list[Finding]:
    """One finding for each kind of fault."""
    kinds: dict[tuple[str, Action], dict[int, str]] = {}
    for index, own in sorted(faults.items()):
        for fault in own:
            kinds.setdefault((fault.code, fault.remedy), {})[index] = fault.found
    findings = []
    for (code, remedy), found in kinds.items():
        rows = tuple(index for index in found if index >= 0)
        origins = tuple(view.origins[index] for index in rows)
        phrases = [f"{view.origins[i].id if i >= 0 else 'a row'} {s}" for i, s in found.items()]
        dropped = "Dropped it." if len(rows) == 1 else f"Dropped these {len(rows)}."
        innocent = remedy == "logged" or (code, remedy) == ("non-finite-input", "repaired")
        findings.append(
            Finding(
                code,
                some(phrases, separator="; ") + ".",
                remedy,
                _DID.get((code, remedy), dropped),
                fix="Pad with a finite value." if innocent and remedy == "repaired" else None,
                origins=origins,
                culprits=() if innocent else origins,
                rows=rows,
                on_request="dropped" if remedy == "logged" else None,
            )
        )
    return findings


def _condemn_if_all_empty(view: View, findings: list[Finding]) -> None:
    dropped = {row for finding in findings if finding.remedy == "dropped" for row in finding.rows}
    for finding in findings:
        covers_the_rest = len(dropped.union(finding.rows)) == len(view.lengths)
        if (finding.code, finding.remedy) == ("empty-text", "logged") and covers_the_rest:
            finding.found += " That leaves no token in the batch, which k2's RNN-T loss rejects."
            finding.remedy, finding.on_request, finding.did = "skipped", None, ""
