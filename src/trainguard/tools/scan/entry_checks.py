"""Applies the run-time rules to the utterances of the formats other than lhotse's."""

from __future__ import annotations

import os

from lhotse.utils import compute_num_frames

from ...incidents.findings import Action, Fault, Finding, Utterance
from ...incidents.text import describe_error
from . import audio
from .checked import Checked
from .entries import Entry
from .notes import Note
from .spans import SpanChecker

# Kaldi and lhotse cut a span that ends up to this long after its file, and reject a longer one.
_MOST_OVERSHOOT = 0.5
# These manifests often round durations to a tenth of a second.
_ROUNDING = 0.1
# A rate only rounds the count of frames, so one stands in for those that are not known.
_ANY_RATE = 16000
_FIXES = {"empty-text": "Add the transcript. If you train on silence on purpose, add --keep-empty."}


def check_entry(entry: Entry, checker: SpanChecker) -> Checked:
    notes: list[Note] = []
    seconds, rate = entry.seconds, None
    faults = [Fault("bad-manifest", "logged", entry.flaw)] if entry.flaw else []
    channels = 0
    if checker.options.read_data:
        seconds, rate, channels = _read(entry, checker, faults, notes) or (seconds, rate, 0)
    frames = entry.frames
    if frames is None and seconds is not None:
        shift = checker.frame_shift(notes)
        frames = compute_num_frames(seconds, shift, max(rate or _ANY_RATE, round(1 / shift)))
    span = None if frames is None else (0, frames, frames)
    if span is None and not checker.options.read_data:
        notes.append(Note.NO_LENGTH)
    if entry.text and not entry.text.isspace():
        # These formats hold raw text, which recipes normalise before they tokenize it.
        faults += (
            each._replace(remedy="logged") if each.code == "unknown-tokens" else each
            for each in checker.faults(entry.text, span, notes)
        )
    else:
        faults += filter(None, [span and checker.rules.span(*span)])
        # These formats cannot tell a transcript that is empty from one that is missing.
        if entry.text is not None and not checker.options.keep_empty:
            faults.append(Fault("empty-text", "dropped", "has no transcript"))
    part = ""
    if entry.id in entry.audio and (entry.offset or entry.samples):
        part = f" from sample {entry.samples[0]}" if entry.samples else f" from {entry.offset} s"
    findings = [
        Finding(
            f.code,
            f"{entry.id}{part} {f.found}.",
            f.remedy,
            fix=_FIXES.get(f.code),
            named=(Utterance(entry.id),),
        )
        for f in faults
    ]
    seconds = None if entry.text is None else seconds
    return Checked(entry.id, findings, notes, seconds, rate, part=part, channels=channels)


def _read(
    entry: Entry, checker: SpanChecker, faults: list[Fault], notes: list[Note]
) -> tuple[float, int, int] | None:
    """The length, the rate and the channels of what training would load, if it can be loaded."""
    if entry.unreadable is not None:
        notes.append(entry.unreadable)
        return None
    result, channels = None, 0
    found: list[Fault] = []
    # Training reads stored features and never opens the audio, which often has moved since.
    has_features = entry.features is not None and os.path.isfile(entry.features)
    for place in entry.audio:
        try:
            recording = audio.recording_of(place, entry.roots, checker.options.allow_commands)
            result = _load(entry, recording, checker, found)
            channels += recording.num_channels
        except audio.Unread as unread:
            notes.append(unread.args[0])
        except Exception as error:
            if has_features:
                notes.append(Note.ONLY_FEATURES)
            else:
                why = error if isinstance(error, audio.Missing) else describe_error(error)
                where = f"({place:.300}) " * (place != entry.id)
                found.append(Fault("load-error", "dropped", f"{where}failed to load: {why}"))
    found = [fault._replace(remedy="logged") for fault in found] if has_features else found
    faults += {fault.code: fault for fault in found}.values()
    return result and (*result, channels)


def _load(
    entry: Entry, recording: audio.Recording, checker: SpanChecker, faults: list[Fault]
) -> tuple[float, int] | None:
    rate, whole = recording.sampling_rate, recording.duration
    start, said, is_cropped = entry.offset or 0.0, entry.seconds, entry.is_cropped
    is_part = entry.offset is not None
    if entry.samples is not None:
        first, stop = entry.samples
        # SpeechBrain reads to the end of the file if the two are equal.
        start, said = first / rate, (stop - first) / rate or None
        is_cropped = is_part = True
    if is_cropped and said is not None and said <= 0:
        return said, rate
    left = whole - start
    missing = 0.0 if said is None else said - left
    lasts = f"is in a file of {whole:.3f} s, and the manifest says that it"
    if left <= 0 and is_part:
        faults.append(Fault("load-error", "dropped", f"{lasts} starts at {start:.3f} s"))
        return None
    if said is not None and (missing > _ROUNDING or (-missing > _ROUNDING and not is_part)):
        remedy: Action = "dropped" if is_cropped and missing > _MOST_OVERSHOOT else "logged"
        faults.append(Fault("load-error", remedy, f"{lasts} ends at {start + said:.3f} s"))
    seconds = said if is_cropped and said is not None and said < left else None
    if left <= 0:
        return 0.0, rate
    samples = audio.samples_of(recording, start, seconds)
    if len(samples) and (fault := checker.audio_rules.values(samples)):
        faults.append(fault)
    return len(samples) / rate, rate
