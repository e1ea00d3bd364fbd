"""ESPnet's `(ids, {"speech", "speech_lengths", "text", "text_lengths"})`, or that mapping alone.

The pair may lack the text, as for classification, diarization and speaker embeddings.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

from .on_device import read_fields
from .rows import (
    Targets,
    could_be_lengths,
    disagreement,
    ids_in,
    is_float,
    is_whole,
    utterances_in_rows,
)
from .tuples import TUPLE, read_four
from .view import BatchView, Fields

_AUDIO = "speech", "speech_lengths"
_OTHER_INPUTS = "spembs", "speech2"


def read(batch: Any, provenance: object) -> BatchView | None:
    is_pair = isinstance(batch, (tuple, list)) and len(batch) == 2
    ids, tensors = batch if is_pair else (None, batch)
    if not isinstance(tensors, Mapping) or not all(map(tensors.__contains__, _AUDIO)):
        return None
    # The text of an OWSM model may be a translation, and its CTC then has another.
    text = "text_ctc" if "text_ctc" in tensors else "text"
    keys = *_AUDIO, text, f"{text}_lengths"
    if all(map(tensors.__contains__, keys)):
        view = read_four([tensors[key] for key in keys], _fields(is_pair, keys), ids_in(ids))
    else:
        view = _without_text(tensors, ids_in(ids)) if is_pair and text not in tensors else None
    for key in _OTHER_INPUTS:
        if view is not None and key in tensors and is_float(tensors[key]):
            view.other_inputs += ((*view.fields.inputs[:-1], key),)
    return view


@cache
def _fields(is_pair: bool, keys: tuple[str, ...]) -> Fields:
    names = "inputs", "lengths", "targets", "target_lengths"
    paths: Any = {name: (1, key) if is_pair else (key,) for name, key in zip(names, keys)}
    return Fields(**paths)


def _without_text(tensors: Mapping[str, Any], ids: list[str]) -> BatchView | None:
    """Only waveforms count, since a third axis may be that of several crops."""
    audio, given = map(tensors.__getitem__, _AUDIO)
    if not (is_float(audio) and audio.dim() == 2 and is_whole(given, (1,))):
        return None
    (samples,), summary = read_fields([given], audio)
    lengths = samples.tolist()
    return BatchView(
        TUPLE,
        _fields(True, _AUDIO),
        audio,
        utterances_in_rows(lengths, Targets(), ids),
        malformed=disagreement({"input rows": len(audio), "lengths": len(lengths)}),
        ambiguous=not could_be_lengths(lengths, audio.shape[1]),
        summary=summary,
    )
