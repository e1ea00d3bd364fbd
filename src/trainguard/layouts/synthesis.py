"""The batches of lhotse's `SpeechSynthesisDataset`, which icefall's text-to-speech recipes use."""

from __future__ import annotations

from typing import Any

from ..batch.cuts.names import Provenance
from .lhotse import LHOTSE_FEATURES
from .on_device import read_fields
from .rows import (
    Targets,
    could_be_lengths,
    disagreement,
    is_float,
    is_whole,
    utterances_of_cuts,
)
from .view import BatchView, Fields, Kind

SYNTHESIS = Kind("speech synthesis", padding=LHOTSE_FEATURES.padding)


def read(batch: Any, provenance: Provenance | None) -> BatchView | None:
    if "audio_lens" not in batch:
        return None
    features: Any = batch.get("features")
    if not (
        is_float(features) and features.dim() == 3 and is_whole(batch.get("features_lens"), (1,))
    ):
        return None
    (frames,), summary = read_fields([batch["features_lens"]], features)
    lengths, texts = frames.tolist(), batch.get("text")
    audio: Any = batch.get("audio")
    # A recipe that trains on tokens may have `None` for each text, so texts only tell rows apart.
    targets = Targets(list(texts) if isinstance(texts, (list, tuple)) else ())
    has_audio = is_float(audio) and audio.dim() > 1 and len(audio) == len(features)
    return BatchView(
        SYNTHESIS,
        Fields(("features",), ("features_lens",)),
        features,
        utterances_of_cuts(lengths, targets, batch.get("cut"), provenance),
        feature_axis=2,
        malformed=disagreement({"input rows": len(features), "lengths": len(lengths)}),
        ambiguous=not could_be_lengths(lengths, features.shape[1]),
        summary=summary,
        other_inputs=(("audio",),) if has_audio else (),
    )
