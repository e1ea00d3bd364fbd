"""Compares the headers of a cut's audio files with what its manifest says of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lhotse import Recording

from ...batch.cuts.names import tracks_of
from ...incidents.findings import Fault

# Manifests round durations, and the decoders of lossy formats disagree by a few frames.
_LOSSLESS_SECONDS, _LOSSY_SECONDS = 0.025, 0.1


def header_faults(cut: Any) -> Iterator[Fault]:
    """lhotse pads or cuts audio that is up to half a second off, so loading it shows nothing."""
    for track in tracks_of(cut):
        recording = getattr(track, "recording", None)
        for source in recording.sources if recording is not None else ():
            if source.type == "file":
                yield from _compare(str(source.source), *_before_transforms(recording))


def _compare(path: str, rate: int, seconds: float) -> Iterator[Fault]:
    header = Recording.from_file(path)
    real_rate, real_seconds = header.sampling_rate, header.duration
    slack = _LOSSLESS_SECONDS if path.lower().endswith((".wav", ".flac")) else _LOSSY_SECONDS
    if real_rate != rate:
        found = f"({path}) is at {real_rate} Hz, and the manifest says {rate} Hz"
        yield Fault("load-error", "dropped", found)
    elif abs(real_seconds - seconds) > slack:
        found = f"({path}) lasts {real_seconds:.3f} s, and the manifest says {seconds:.3f} s"
        # A longer file still holds all that the manifest describes.
        yield Fault("load-error", "dropped" if real_seconds < seconds else "logged", found)


def _before_transforms(recording: Any) -> tuple[int, float]:
    """A recording describes its audio as it is after resampling and a change of speed."""
    rate, seconds = recording.sampling_rate, recording.duration
    for transform in reversed(recording.transforms or ()):
        described = transform if isinstance(transform, dict) else transform.to_dict()
        options = described["kwargs"]
        rate = options.get("source_sampling_rate", rate)
        seconds *= options["factor"] if described["name"] in ("Speed", "Tempo") else 1
    return rate, seconds
