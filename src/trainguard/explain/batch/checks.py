"""Finds what is wrong with a view. Nothing here changes a batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ... import tree
from ...batch.cuts.names import name_of_track
from ...batch.cuts.noise import is_out_of_range
from ...batch.cuts.rooms import without_reverb
from ...device import as_array
from ...incidents.findings import Action, Fault, Finding, Utterance, group_faults, ids_of
from ...incidents.text import some
from ...layouts.view import BatchView, span_of
from .pairing import check_pairing, check_spans
from .rules import Rules

# A fault in padding that belongs to no utterance is given this index.
_NO_UTTERANCE = -1
UNLABELLED = "unlabelled"
_IF_UNLABELLED = (
    "No row of this batch has one, which is fine if you train without transcripts. Such a batch "
    "is mentioned only once."
)
_ADDED = "Check the noise and the impulse responses of the dataset."
_REPAIRS = {"bad-length": "Clamped the length.", "non-finite-input": "Rewrote the padding."}


def check(
    batch: Any,
    view: BatchView,
    rules: Rules,
    batch_name: str,
    needs_tokens: bool,
    extremes: tuple[float, float] | None,
) -> list[Finding]:
    """`needs_tokens` says that a loss is in use which rejects a batch with no token at all."""
    faults: list[Fault] = []
    rows, width = view.row_count, view.width
    sound = []
    for index, each in enumerate(view.utterances):
        if not 0 <= each.row < rows:
            found = f"points at row {each.row} of {rows}"
            faults.append(Fault("supervision-mismatch", "dropped", found, index))
            continue
        span = None if view.lengths_guessed else rules.span(each.start, each.length, width)
        text = None
        if view.has_texts:
            text = rules.text(each.transcript)
        elif each.token_count is not None:
            text = rules.tokens(each.token_count, view.token_width)
        if span or text:
            faults += [fault._replace(at=index) for fault in (span, text) if fault]
        if each.length > 0 and 0 <= each.start < width:
            sound.append(index)
    faults += _value_faults(view, rules, sound, extremes) if extremes else ()
    for path in view.other_inputs:
        faults += _other_faults(tree.get(batch, path), rules)

    findings = _findings(view, rules, faults, needs_tokens) if faults else []
    if not view.one_to_one:
        findings += check_pairing(view, batch_name)
    elif view.fields.starts is not None and len(sound) == len(view.utterances):
        findings += check_spans(view, rules)
    return findings


def _value_faults(
    view: BatchView, rules: Rules, sound: list[int], extremes: tuple[float, float]
) -> Iterator[Fault]:
    utterances = {index: view.utterances[index] for index in sound}
    by_row, summary = view.by_row_and_time(view.inputs), view.summary
    if not rules.in_range(*extremes):
        yield from _out_of_range(as_array(by_row), rules, utterances, view.longest)
        return
    for index, each in utterances.items():
        # Of a batch on a device, only the rows that may be constant are copied.
        if summary and not summary.looks_constant(each.row, each.start, each.start + each.length):
            continue
        fault = rules.values(as_array(span_of(by_row, each)))
        if fault is not None:
            yield fault._replace(at=index)


def _other_faults(tensor: Tensor, rules: Rules) -> Iterator[Fault]:
    # On a device this would take a second read, and the loader has seen it on the host.
    if not tensor.is_cpu or not tensor.numel():
        return
    tensor = tensor.detach()
    if not rules.in_range(float(tensor.amin()), float(tensor.amax())):
        for row, values in enumerate(as_array(tensor)):
            fault = rules.values(values)
            if fault is not None and fault.remedy == "dropped":
                yield fault._replace(at=row)


def _out_of_range(
    data: NDArray[Any], rules: Rules, utterances: dict[int, Utterance], longest: int
) -> Iterator[Fault]:
    for index, each in utterances.items():
        fault = rules.values(span_of(data, each))
        if fault is not None:
            yield fault._replace(at=index)
    for row, frames in enumerate(data):
        if rules.in_range(float(frames.min()), float(frames.max())):
            continue
        own = [index for index, each in utterances.items() if each.row == row]
        inside = (span_of(data, utterances[index]) for index in own)
        if all(rules.in_range(float(part.min()), float(part.max())) for part in inside):
            at = own[0] if own else _NO_UTTERANCE
            goes_on = own and rules.doubts_unit and _holds_audio(data[:, longest:], rules)
            fault = rules.values(frames) if goes_on else None
            found = "has NaN, inf or a huge value in its padding"
            padding = Fault("non-finite-input", "repaired", found, own=False)
            yield (fault or padding)._replace(at=at)


def _holds_audio(beyond: NDArray[Any], rules: Rules) -> bool:
    """Whether what lies past the longest length changes with time in most rows."""
    sound = np.where(np.abs(beyond) <= rules.limits.max_abs, beyond, np.nan)
    changes = np.abs(np.diff(sound, axis=1)) > 0
    return bool(2 * changes.reshape(len(beyond), -1).any(1).sum() > len(beyond))


def _findings(
    view: BatchView, rules: Rules, faults: list[Fault], needs_tokens: bool
) -> list[Finding]:
    utterances = {
        **dict(enumerate(view.utterances)),
        _NO_UTTERANCE: Utterance("a row", proven=False),
    }
    dropped = {fault.at for fault in faults if fault.remedy == "dropped"}
    findings = []
    for finding in group_faults(sorted(faults, key=lambda fault: fault.at), utterances):
        code, remedy = finding.code, finding.remedy
        rows = tuple(index for index in finding.rows if index != _NO_UTTERANCE)
        wording: dict[Action, str] = {"dropped": f"Dropped these {len(rows)}."} if rows[1:] else {}
        if remedy == "repaired":
            wording["repaired"] = _REPAIRS[code]
        finding = replace(
            finding,
            rows=rows,
            wording=wording,
            on_request="dropped" if remedy == "logged" else None,
        )
        is_the_rest = len(dropped.union(rows)) == len(view.utterances)
        if (code, remedy) == ("non-finite-input", "repaired"):
            finding = replace(finding, fix="Pad with a finite value.")
        elif code == "non-finite-input" and view.mixes:
            finding = _with_noise_blamed(finding, view, rules.limits.max_abs)
        elif (code, remedy) == ("empty-text", "logged") and needs_tokens and is_the_rest:
            why = "That leaves no token in the batch, which k2's RNN-T loss rejects."
            found = f"{finding.found} {why}"
            finding = replace(finding, found=found, remedy="skipped", on_request=None)
        elif (code, remedy) == ("empty-text", "logged") and 1 < len(rows) == len(view.utterances):
            finding = replace(finding, topic=UNLABELLED, fix=_IF_UNLABELLED)
        findings.append(finding)
    return findings


def _with_noise_blamed(finding: Finding, view: BatchView, max_abs: float) -> Finding:
    """A mixed row is blamed on those of its cuts that are non-finite when loaded alone."""
    speech, noise = [], []
    for index in finding.rows:
        mix = view.mixes.get(index)
        if mix is None or is_out_of_range(without_reverb(mix.speech), max_abs):
            speech.append(view.utterances[index])
        if mix is not None:
            noise += [name_of_track(each) for each in mix.noise if is_out_of_range(each, max_abs)]
    found = finding.found
    if noise:
        found += f" The mixed-in noise {some(ids_of(noise))} is non-finite by itself."
    elif len(speech) < len(finding.rows):
        found += " Some of that speech is finite by itself, so the cause is what was mixed in."
        finding = finding if speech else replace(finding, fix=_ADDED)
    blamed = (*speech, *noise)
    return replace(finding, found=found, named=blamed, culprits=blamed)
