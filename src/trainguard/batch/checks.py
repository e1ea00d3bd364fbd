"""Finds what is wrong with a view. Nothing here changes a batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..incidents.record import Action, Finding, Origin
from ..incidents.text import count, some
from .rules import Fault, Rules
from .view import View

_DID: dict[tuple[str, Action], str] = {
    ("bad-length", "repaired"): "Clamped the length.",
    ("non-finite-input", "repaired"): "Rewrote the padding.",
}
_PACKED = (
    "If you pack rows on purpose, as CutConcatenate does and plain k2 CTC accepts, pass "
    'overrides={"supervision-mismatch": "ignore"}.'
)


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
        findings += _pairing(view, position)
    elif view.fields.starts is not None:
        findings += _spans(view, rules, sound)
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
    """Three frames of each utterance clear nearly all of them without a second pass."""
    if not spans:
        return []
    width = data.shape[1]
    rows = [[row] for row, _, _ in spans.values()]
    picks = [(a, (a + min(b, width)) // 2, min(b, width) - 1) for _, a, b in spans.values()]
    frames = data[rows, picks].reshape(len(rows), 3, -1)
    same = (frames == frames[:, :1]).all(axis=(1, 2)).tolist()
    return [index for index, suspect in zip(spans, same) if suspect]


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


def _pairing(view: View, position: str) -> list[Finding]:
    held: dict[int, list[int]] = {}
    for index, row in enumerate(view.rows):
        if 0 <= row < view.row_count:
            held.setdefault(row, []).append(index)
    crowded = [indexes for indexes in held.values() if len(indexes) > 1]
    bare = view.bare_rows()
    shuffled = list(held) != sorted(held)
    if not (crowded or bare or shuffled):
        return []
    phrases, culprits, packed = [], [], False
    for indexes in crowded:
        origins = [view.origins[index] for index in indexes]
        # Several cuts in one row were put there by a transform, which is no fault of theirs.
        repeated = list(dict.fromkeys(each for each in origins if origins.count(each) > 1))
        culprits += repeated
        phrases += [f"cut {each.id} carries {origins.count(each)}" for each in repeated]
        if len(set(origins)) > 1:
            packed = True
            phrases.append(f"row {view.rows[indexes[0]]} holds {some(each.id for each in origins)}")
    unnamed = [Origin(f"{position} row {row}", positional=True) for row in bare]
    lost = list(view.bare_origins) if len(view.bare_origins) == len(bare) else unnamed
    phrases += [f"{origin.id} has no supervision" for origin in lost]
    rows = [index for indexes in crowded for index in indexes]
    if shuffled and not crowded:
        rows = [index for index, row in enumerate(view.rows) if row != index]
        phrases.append(f"sequence_idx is [{some(view.rows, 10)}]")
    did = ["Split it into one row each."] if rows else []
    did += [f"Dropped {count(len(bare), 'row')} with no supervision."] if bare else []
    joint = "and" if view.row_count == len(view.rows) else "but"
    kind = "audio row" if view.feature_axis is None else "feature row"
    fix = "Fix the data with cuts.trim_to_supervisions(keep_overlapping=False)."
    return [
        Finding(
            "supervision-mismatch",
            f"{count(view.row_count, kind)} {joint} {count(len(view.rows), 'supervision')}: "
            f"{some(phrases, separator='; ')}.",
            "dropped" if bare else "repaired",
            " ".join(did),
            fix=f"{fix} {_PACKED}" if packed else fix,
            origins=(*(view.origins[index] for index in rows), *lost),
            culprits=(*culprits, *lost),
            rows=tuple(rows),
            lost=len(bare),
            details={"rows_without_supervision": bare},
        )
    ]


def _spans(view: View, rules: Rules, sound: list[int]) -> list[Finding]:
    if len(sound) < len(view.lengths) or not sound:
        return []
    longest = max(view.lengths)
    late = tuple(index for index in sound if view.starts[index])
    if not late and longest >= view.width:
        return []
    phrases = [f"{view.origins[index].id} starts at {view.starts[index]}" for index in late]
    phrases.insert(0, f"the inputs are {view.width} {rules.unit} wide, the longest span {longest}")
    return [
        Finding(
            "span-mismatch",
            some(phrases, separator="; ") + ".",
            "logged",
            f"Cropped the rows to their spans, width {min(longest, view.width)}.",
            origins=tuple(view.origins[index] for index in late),
            rows=late,
            on_request="repaired",
        )
    ]
