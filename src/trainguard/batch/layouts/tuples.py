"""`(inputs, input_lengths, targets, target_lengths)`, with time on axis 1."""

from __future__ import annotations

from typing import Any

from ..view import BatchView, Fields, Kind
from .on_device import read_fields
from .rows import (
    could_be_lengths,
    disagreement,
    is_float,
    is_whole,
    read_targets,
    time_may_be_last,
    utterances_in_rows,
)

TUPLE = Kind("tuple")
_FIELDS = Fields((0,), (1,), targets=(2,), target_lengths=(3,))


def read(batch: Any, provenance: object) -> BatchView | None:
    if not isinstance(batch, (tuple, list)) or len(batch) != 4:
        return None
    inputs, frames, tokens, counts = batch
    if not (is_float(inputs) and is_whole(tokens, (1, 2))):
        return None
    if not (is_whole(frames, (1,)) and is_whole(counts, (1,))):
        return None
    summary = None
    if inputs.dim() in (2, 3):
        (frames, tokens, counts), summary = read_fields([frames, tokens, counts], inputs)
    lengths, targets = frames.tolist(), read_targets(tokens, counts)
    utterances = utterances_in_rows(lengths, targets)
    if inputs.dim() not in (2, 3):
        why = f"the inputs have {inputs.dim()} axes"
        return BatchView(TUPLE, _FIELDS, inputs, utterances, malformed=why, ambiguous=True)
    rows, width = inputs.shape[:2]
    text_sizes = {size for _, size in targets.sizes}
    if rows == len(lengths) and len(text_sizes) == 1 and text_sizes != {rows}:
        # The audio and the text each agree with themselves, as when audio comes in chunks.
        return None
    sizes = {"input rows": rows, "lengths": len(lengths), **dict(targets.sizes)}
    malformed = targets.malformed or disagreement(sizes)
    if malformed:
        ambiguous = rows != len(lengths) == width or tokens.dim() == 1
    else:
        ambiguous = (
            not could_be_lengths(lengths, width)
            or (targets.width is not None and not could_be_lengths(targets.counts, targets.width))
            or (inputs.dim() == 3 and time_may_be_last(lengths, inputs))
        )
    return BatchView(
        TUPLE,
        _FIELDS,
        inputs,
        utterances,
        token_width=targets.width,
        feature_axis=2 if inputs.dim() == 3 else None,
        malformed=malformed,
        ambiguous=ambiguous,
        summary=summary,
    )
