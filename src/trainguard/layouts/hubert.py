"""icefall's HuBERT batches: `cuts`, `audio` and `padding_mask`, with `kmeans` or with texts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..batch.cuts.names import Provenance
from .on_device import read_fields
from .rows import disagreement, is_float, read_targets, utterances_of_cuts
from .view import BatchView, Fields, Kind

# The labels run at a lower rate than the audio and must match its width, so nothing is trimmed.
HUBERT = Kind("HuBERT", unit="samples", frame_size=160, trims=False)


def read(batch: Any, provenance: Provenance | None) -> BatchView | None:
    if "cuts" not in batch:
        return None
    audio: Any = batch.get("audio")
    mask = batch.get("padding_mask")
    if not (is_float(audio) and audio.dim() == 2 and isinstance(mask, Tensor)):
        return None
    if mask.shape != audio.shape or mask.dtype != torch.bool:
        return None
    (padding,), summary = read_fields([mask.sum(1)], audio)
    lengths = [audio.shape[1] - each for each in padding.tolist()]
    supervisions = batch.get("supervisions")
    targets = read_targets(
        supervisions.get("text") if isinstance(supervisions, Mapping) else None, None
    )
    return BatchView(
        HUBERT,
        Fields(("audio",)),
        audio,
        utterances_of_cuts(lengths, targets, batch["cuts"], provenance),
        has_texts=targets.are_texts,
        axes_given=True,
        malformed=disagreement({"input rows": len(audio), **dict(targets.sizes)}),
        summary=summary,
    )
