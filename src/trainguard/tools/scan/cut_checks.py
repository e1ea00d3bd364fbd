"""Applies the run-time rules to the cuts of a manifest. It may run in a worker process."""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lhotse import CutSet
from lhotse.dataset.speech_recognition import validate_for_asr
from lhotse.utils import compute_num_frames, compute_num_samples, supervision_to_frames

from ...batch.cuts.names import files_of
from ...batch.utterances import Utterances
from ...explain.batch.pairing import check_pairing, check_spans
from ...explain.batch.rules import Rules
from ...incidents.findings import Fault, Finding, Utterance
from ...incidents.text import describe_error, some
from ...layouts.lhotse import LHOTSE_AUDIO, LHOTSE_FEATURES
from ...layouts.view import BatchView, Fields
from ...losses.rows import ctc_frames_needed, unalignable
from ...settings import Limits
from ..sources import runs_or_fetches
from . import tokens
from .headers import header_faults
from .records import Checked, build, with_wrong_type


@dataclass(frozen=True)
class Options:
    tokens: str | None = None
    subsampling: str = "1"
    frame_shift: float = 0.01
    read_data: bool = False
    max_unknown: float = 0.3
    limits: Limits = field(default_factory=Limits)
    loss: str = "ctc"
    allow_commands: bool = False


def check_records(texts: Sequence[str], options: Options) -> list[Checked]:
    checker = checker_for(options)
    with warnings.catch_warnings():
        # Old manifests draw a warning for each cut.
        warnings.simplefilter("ignore")
        built = [build(text) for text in texts]
        # Training validates a batch at a time, and so this does too, until one fails.
        valid = _objection([cut for cut in built if not isinstance(cut, Checked)]) is None
        return [
            each if isinstance(each, Checked) else checker.check(each, text, valid)
            for each, text in zip(built, texts)
        ]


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

    def check(self, cut: Any, text: str, known_valid: bool) -> Checked:
        objection = None if known_valid else _objection([cut])
        findings: list[Finding] = []
        rate = features = None
        is_refused = self._options.read_data and not self._options.allow_commands
        is_refused = is_refused and runs_or_fetches(json.loads(text))
        try:
            rate, features = cut.sampling_rate, cut.num_features
            findings = self._findings(cut, rate, self._options.read_data and not is_refused)
        except Exception as error:
            objection = objection or describe_error(error)
        if objection is not None:
            mistyped = with_wrong_type(text)
            if mistyped is not None:
                return mistyped._replace(id=cut.id)
            findings.insert(
                0, _finding(cut, Fault("load-error", "dropped", f"cannot be loaded: {objection}"))
            )
        rate, features = (value if isinstance(value, int) else None for value in (rate, features))
        supervisions = None if objection else len(cut.supervisions)
        return Checked(cut.id, findings, rate, features, supervisions, is_unread=is_refused)

    def _findings(self, cut: Any, rate: int, reads_data: bool) -> list[Finding]:
        rules, supervisions = self._rules, cut.supervisions
        shift = cut.frame_shift or self._options.frame_shift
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
            faults = [rules.span(start, length, width), rules.text(supervision.text)]
            # What training drops from the batch never reaches its loss.
            if self._tokenize is not None and supervision.text and not any(faults):
                faults += self._token_faults(*self._tokenize(supervision.text), length)
            findings += [_finding(cut, fault, supervision) for fault in faults if fault]
        if reads_data:
            findings += self._data_findings(cut, spans)
        if len(spans) > 1:
            names = some(each.id for each in supervisions)
            pairing = check_pairing(_row_of(cut.id, width, spans), "")
            findings += [replace(f, found=f"{f.found} They are {names}.") for f in pairing]
        elif spans and spans[0][0] > 0:
            late = check_spans(_row_of(cut.id, width, spans), rules)
            findings += [_of_supervision(each, supervisions[0]) for each in late]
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
        if self._options.loss == "rnnt":
            # A transducer can emit any number of tokens on one frame.
            yield None if frames else unalignable(0, frames, 1, len(encoded))
        elif frames < 2 * len(encoded) and frames < (needed := ctc_frames_needed(encoded)):
            yield unalignable(0, frames, needed, len(encoded))

    def _data_findings(self, cut: Any, spans: list[tuple[int, int]]) -> list[Finding]:
        faults: list[Fault] = []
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
                faults += header_faults(cut)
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
            # A header that disagrees with the manifest explains the error better than its text.
            explained = any((f.code, f.remedy) == ("load-error", "dropped") for f in faults)
            faults += [] if explained else [Fault("load-error", "dropped", found)]
        # Silent audio has constant features too, and that is one fault.
        distinct = {(fault.code, fault.at): fault for fault in faults}.values()
        return [
            _finding(cut, f, cut.supervisions[f.at] if spans and f.code != "load-error" else None)
            for f in distinct
        ]

    @staticmethod
    def _values(rules: Rules, data: Any, spans: list[tuple[int, int]]) -> list[Fault]:
        """A cut with no supervision, such as noise, is checked whole."""
        parts = [data[max(start, 0) : start + length] for start, length in spans] or [data]
        faults = (rules.values(part) if part.size else None for part in parts)
        return [fault._replace(at=at) for at, fault in enumerate(faults) if fault]


checker_for = functools.lru_cache(maxsize=1)(_Checker)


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
