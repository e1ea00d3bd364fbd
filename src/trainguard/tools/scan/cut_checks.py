"""Applies the run-time rules to the cuts of a manifest. It may run in a worker process."""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from lhotse import CutSet
from lhotse.dataset.speech_recognition import validate_for_asr
from lhotse.utils import compute_num_frames, compute_num_samples, supervision_to_frames

from ...batch.cuts.names import files_of
from ...batch.layouts.lhotse import LHOTSE_AUDIO, LHOTSE_FEATURES
from ...batch.pairing import check_pairing, check_spans
from ...batch.rules import Rules
from ...batch.view import BatchView, Fields
from ...incidents.findings import Fault, Finding, Utterance
from ...incidents.text import describe_error, some
from ...loss.rows import ctc_frames_needed, unalignable
from ...settings import Limits
from . import tokens

_OTHER_KINDS = {
    "sources": "recordings",
    "storage_type": "features",
    "recording_id": "supervisions",
}


@dataclass(frozen=True)
class Options:
    tokens: str | None = None
    subsampling: str = "1"
    frame_shift: float = 0.01
    read_data: bool = False
    max_unknown: float = 0.3
    limits: Limits = field(default_factory=Limits)


class Checked(NamedTuple):
    """One record. `id` is `None` if it is no cut."""

    id: str | None
    findings: Sequence[Finding]
    sampling_rate: int | None = None
    features: int | None = None
    # If it is another kind of manifest's record, that kind.
    other_kind: str | None = None


def check_records(texts: Sequence[str], options: Options) -> list[Checked]:
    checker = checker_for(options)
    with warnings.catch_warnings():
        # Old manifests draw a warning for each cut.
        warnings.simplefilter("ignore")
        built = [_build(text) for text in texts]
        # Training validates a batch at a time, and so this does too, until one fails.
        valid = _objection([cut for cut in built if not isinstance(cut, Checked)]) is None
        return [each if isinstance(each, Checked) else checker.check(each, valid) for each in built]


def _build(text: str) -> Any:
    try:
        if not text.isascii():
            text.encode()
        raw = json.loads(text)
    except UnicodeEncodeError:
        return _broken("it is not UTF-8")
    except json.JSONDecodeError as error:
        cut_off = "" if text.endswith("\n") else ", and the file may be truncated"
        return _broken(f"it is not JSON ({error.msg}, column {error.colno}){cut_off}")
    except (ValueError, RecursionError) as error:
        return _broken(f"it is not JSON ({describe_error(error)})")
    if not isinstance(raw, dict) or not str(raw.get("type")).endswith("Cut"):
        keys = raw if isinstance(raw, dict) and "supervisions" not in raw else ()
        kind = next((kind for key, kind in _OTHER_KINDS.items() if key in keys), None)
        return _broken("it is JSON, but has no cut type")._replace(other_kind=kind)
    name = raw.get("id")
    try:
        cut = next(iter(CutSet.from_dicts([raw])))
    except Exception as error:
        return _broken(f"lhotse cannot build {name}: {describe_error(error)}", name)
    return cut if isinstance(cut.id, str) else _broken(f"its id {cut.id!r} is not a string")


def _broken(why: str, name: object = None) -> Checked:
    named = (Utterance(name),) if isinstance(name, str) else ()
    found = f"this is not a cut: {why}."
    return Checked(None, [Finding("bad-manifest", found, "dropped", named=named)])


def _objection(cuts: list[Any]) -> str | None:
    """What lhotse's own dataset would raise."""
    try:
        validate_for_asr(CutSet.from_cuts(cuts))
    except Exception as error:
        return describe_error(error)
    return None


class _Checker:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._rules = Rules(options.limits, LHOTSE_FEATURES)
        self._audio_rules = Rules(options.limits, LHOTSE_AUDIO)
        self._tokenize = tokens.tokenizer(options.tokens) if options.tokens else None
        self._subsample = tokens.subsampling(options.subsampling)

    def check(self, cut: Any, known_valid: bool) -> Checked:
        objection = None if known_valid else _objection([cut])
        findings: list[Finding] = []
        rate = features = None
        try:
            rate, features = cut.sampling_rate, cut.num_features
            findings = self._findings(cut, rate)
        except Exception as error:
            objection = objection or describe_error(error)
        if objection is not None:
            findings.insert(
                0, _finding(cut, Fault("load-error", "dropped", f"cannot be loaded: {objection}"))
            )
        rate, features = (value if isinstance(value, int) else None for value in (rate, features))
        return Checked(cut.id, findings, rate, features)

    def _findings(self, cut: Any, rate: int) -> list[Finding]:
        rules, supervisions = self._rules, cut.supervisions
        shift = cut.frame_shift or self._options.frame_shift
        width = cut.num_frames or compute_num_frames(cut.duration, shift, rate)
        spans = [
            (0, width)
            if each.start == 0 and each.duration == cut.duration
            else supervision_to_frames(each, shift, rate, max_frames=width)
            for each in supervisions
        ]
        faults = []
        for supervision, (start, length) in zip(supervisions, spans):
            own = [rules.span(start, length, width), rules.text(supervision.text)]
            faults += own
            # What training drops from the batch never reaches its loss.
            if self._tokenize is not None and supervision.text and not any(own):
                faults += self._token_faults(*self._tokenize(supervision.text), length)
        if self._options.read_data:
            faults += self._data_faults(cut, spans)
        findings = [_finding(cut, fault) for fault in faults if fault]
        if len(spans) != 1 or spans[0][0] > 0:
            view = BatchView(
                LHOTSE_FEATURES,
                Fields(()),
                torch.empty(1, width, 0),
                tuple(Utterance(cut.id, 0, start, length) for start, length in spans),
                unsupervised=(Utterance(cut.id),),
                feature_axis=2,
            )
            findings += check_spans(view, rules) if len(spans) == 1 else check_pairing(view, "")
        return findings

    def _token_faults(
        self, encoded: Sequence[Any], unknown: int, length: int
    ) -> Iterator[Fault | None]:
        if encoded:
            yield self._rules.tokens(len(encoded))
        if unknown > self._options.max_unknown * len(encoded):
            yield Fault(
                "unknown-tokens", "dropped", f"has {unknown} unknown tokens in {len(encoded)}"
            )
        frames = max(self._subsample(length), 0)
        if frames < 2 * len(encoded) and frames < (needed := ctc_frames_needed(encoded)):
            yield unalignable(0, frames, needed, len(encoded))

    def _data_faults(self, cut: Any, spans: list[tuple[int, int]]) -> list[Fault | None]:
        faults: list[Fault | None] = []
        try:
            if cut.has_features:
                features = cut.load_features()
                if (
                    features.shape[-1] != cut.num_features
                    or abs(features.shape[-2] - cut.num_frames) > self._rules.overshoot
                ):
                    described = (cut.num_frames, cut.num_features)
                    raise ValueError(f"the features are {features.shape}, not {described}")
                faults += self._values(self._rules, features.swapaxes(0, -2), spans)
            if cut.has_recording:
                rate = cut.sampling_rate
                samples = [
                    (
                        compute_num_samples(max(each.start, 0), rate),
                        compute_num_samples(each.duration, rate),
                    )
                    for each in cut.supervisions
                ]
                faults += self._values(self._audio_rules, cut.load_audio().T, samples)
        except Exception as error:
            found = f"({some(files_of(cut), 3)}) failed to load: {describe_error(error)}"
            faults.append(Fault("load-error", "dropped", found))
        # Silent audio has constant features too, and that is one fault.
        return list({fault.code: fault for fault in faults if fault}.values())

    @staticmethod
    def _values(rules: Rules, data: Any, spans: list[tuple[int, int]]) -> list[Fault | None]:
        parts = (data[max(start, 0) : start + length] for start, length in spans)
        return [rules.values(part) for part in parts if part.size]


checker_for = functools.lru_cache(maxsize=1)(_Checker)


def _finding(cut: Any, fault: Fault) -> Finding:
    return Finding(
        fault.code, f"cut {cut.id} {fault.found}.", fault.remedy, named=(Utterance(cut.id),)
    )
