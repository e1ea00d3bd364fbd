"""Applies the run-time rules to lhotse's cuts. It may run in a worker process."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from lhotse import CutSet
from lhotse.dataset.speech_recognition import validate_for_asr
from lhotse.utils import compute_num_frames, compute_num_samples, supervision_to_frames

from ...batch.cuts.names import files_of, tracks_of
from ...batch.utterances import Utterances
from ...explain.batch.pairing import check_pairing, check_spans
from ...explain.batch.rules import Rules
from ...incidents.findings import Fault, Finding, Utterance
from ...incidents.text import describe_error, some
from ...layouts.lhotse import LHOTSE_FEATURES
from ...layouts.view import BatchView, Fields
from ..sources import runs_or_fetches
from .checked import Checked
from .headers import header_faults
from .manifest import Record
from .notes import Note
from .records import build, with_wrong_type
from .spans import SpanChecker


def check_cuts(records: Sequence[Record], checker: SpanChecker) -> list[Checked]:
    built = [build(record.text) for record in records]
    # Training validates a batch at a time, and so this does too, until one fails.
    valid = _objection([cut for cut in built if not isinstance(cut, Checked)]) is None
    return [
        each if isinstance(each, Checked) else _check(each, record, valid, checker)
        for each, record in zip(built, records)
    ]


def _objection(cuts: list[Any]) -> str | None:
    """What lhotse's own dataset would raise."""
    try:
        validate_for_asr(CutSet.from_cuts(cuts))
    except Exception as error:
        return describe_error(error)
    return None


def _check(cut: Any, record: Record, known_valid: bool, checker: SpanChecker) -> Checked:
    objection = None if known_valid else _objection([cut])
    findings: list[Finding] = []
    notes: list[Note] = []
    rate = features = None
    try:
        rate, features = cut.sampling_rate, cut.num_features
        findings = _findings(cut, record, rate, checker, notes)
    except Exception as error:
        objection = objection or describe_error(error)
    if objection is not None:
        mistyped = with_wrong_type(record.text)
        if mistyped is not None:
            return mistyped._replace(id=cut.id)
        invalid = _finding(cut, Fault("load-error", "dropped", f"cannot be loaded: {objection}"))
        findings.insert(0, replace(invalid, fix="Correct that cut in the manifest."))
    rate, features = (value if isinstance(value, int) else None for value in (rate, features))
    supervisions = None if objection else len(cut.supervisions)
    seconds = cut.duration if supervisions else None
    return Checked(cut.id, findings, notes, seconds, rate, features, supervisions)


def _findings(
    cut: Any, record: Record, rate: int, checker: SpanChecker, notes: list[Note]
) -> list[Finding]:
    supervisions = cut.supervisions
    shift = cut.frame_shift or checker.frame_shift(notes)
    width = cut.num_frames or compute_num_frames(cut.duration, shift, rate)
    spans = [
        (0, width)
        if each.start == 0 and each.duration == cut.duration
        else supervision_to_frames(each, shift, rate, max_frames=width)
        for each in supervisions
    ]
    findings = []
    for supervision, (start, length) in zip(supervisions, spans):
        if isinstance(supervision.text, (int, float, dict)):
            raise TypeError("its text is no string")
        faults = checker.faults(supervision.text, (start, length, width), notes)
        findings += [_finding(cut, fault, supervision) for fault in faults]
    if checker.options.read_data:
        findings += _data_findings(cut, record, spans, checker, notes)
    if len(spans) > 1:
        names = some(each.id for each in supervisions)
        pairing = check_pairing(_row_of(cut.id, width, spans), "")
        findings += [replace(f, found=f"{f.found} They are {names}.") for f in pairing]
    elif spans and spans[0][0] > 0:
        late = check_spans(_row_of(cut.id, width, spans), checker.rules)
        findings += [_of_supervision(each, supervisions[0]) for each in late]
    return findings


def _data_findings(
    cut: Any, record: Record, spans: list[tuple[int, int]], checker: SpanChecker, notes: list[Note]
) -> list[Finding]:
    # The reader of a Shar folder has taken these from the tar files.
    attached: Mapping[str, Any] = record.parsed or {}
    for name, stored in attached.items():
        setattr(cut, name, stored)
    raw = json.loads(record.text)
    raw.update({name: getattr(stored, "transforms", None) for name, stored in attached.items()})

    def may_load(field: str, other: str) -> bool:
        if any(_is_placeholder(getattr(track, field, None)) for track in tracks_of(cut)):
            notes.append(Note.NO_TAR)
        elif not checker.options.allow_commands and runs_or_fetches(raw, unused=(other,)):
            notes.append(Note.NEEDS_FLAG)
        else:
            return True
        return False

    faults: list[Fault] = []
    # Training reads stored features and never opens the audio, which often has moved since.
    needs_audio = not cut.has_features
    try:
        if cut.has_features and may_load("features", "recording"):
            faults += _feature_faults(cut, spans, checker.rules)
    except Exception as error:
        faults.append(_load_error(cut, error))
    if cut.has_recording and may_load("recording", "features"):
        of_audio: list[Fault] = []
        try:
            of_audio += header_faults(cut)
            of_audio += _audio_faults(cut, checker.audio_rules)
        except Exception as error:
            # A header that disagrees with the manifest explains the error better than its text.
            if needs_audio and not any(each.remedy == "dropped" for each in of_audio):
                of_audio.append(_load_error(cut, error))
            elif not (of_audio or faults):
                notes.append(Note.ONLY_FEATURES)
        faults[:0] = of_audio if needs_audio else [f._replace(remedy="logged") for f in of_audio]
    # Silent audio has constant features too, and that is one fault. That of the features stays.
    distinct = {(fault.code, fault.at): fault for fault in faults}.values()
    return [
        _finding(cut, f, cut.supervisions[f.at] if spans and f.code != "load-error" else None)
        for f in distinct
    ]


def _is_placeholder(stored: Any) -> bool:
    sources = getattr(stored, "sources", ())
    return getattr(stored, "storage_type", None) == "shar" or any(s.type == "shar" for s in sources)


def _load_error(cut: Any, error: Exception) -> Fault:
    files = some(files_of(cut), 3)
    found = f"{f'({files}) ' * bool(files)}failed to load: {describe_error(error)}"
    return Fault("load-error", "dropped", found)


def _feature_faults(cut: Any, spans: list[tuple[int, int]], rules: Rules) -> list[Fault]:
    features = cut.load_features()
    if (
        features.shape[-1] != cut.num_features
        or abs(features.shape[-2] - cut.num_frames) > rules.overshoot
    ):
        described = (cut.num_frames, cut.num_features)
        raise ValueError(f"the features are {features.shape}, not {described}")
    return _values(rules, features.swapaxes(0, -2), spans)


def _audio_faults(cut: Any, rules: Rules) -> list[Fault]:
    rate = cut.sampling_rate
    samples = [
        (compute_num_samples(max(each.start, 0), rate), compute_num_samples(each.duration, rate))
        for each in cut.supervisions
    ]
    return _values(rules, cut.load_audio().T, samples)


def _values(rules: Rules, data: Any, spans: list[tuple[int, int]]) -> list[Fault]:
    """A cut with no supervision, such as noise, is checked whole."""
    parts = [data[max(start, 0) : start + length] for start, length in spans] or [data]
    faults = (rules.values(part) if part.size else None for part in parts)
    return [fault._replace(at=at) for at, fault in enumerate(faults) if fault]


def without_supervision(name: str) -> Finding:
    return check_pairing(_row_of(name, 1, []), "")[0]


def _row_of(name: str, width: int, spans: list[tuple[int, int]]) -> BatchView:
    return BatchView(
        LHOTSE_FEATURES,
        Fields(()),
        torch.empty(1, width, 0),
        Utterances.of(Utterance(name, 0, start, length) for start, length in spans),
        unsupervised=(Utterance(name),),
        feature_axis=2,
    )


def _finding(cut: Any, fault: Fault, supervision: Any = None) -> Finding:
    found = f"cut {cut.id} {fault.found}."
    finding = Finding(fault.code, found, fault.remedy, named=(Utterance(cut.id),))
    return finding if supervision is None else _of_supervision(finding, supervision)


def _of_supervision(finding: Finding, supervision: Any) -> Finding:
    name = f"{supervision.id!s:.4096}"
    found = f"{finding.found} The supervision is {name}."
    return replace(finding, found=found, details={**finding.details, "supervision": name})
