"""`(inputs, input_lengths, targets, target_lengths)`, with time on axis 1.

NeMo may add a fifth member, the index of each row in its dataset, or its cuts.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..batch.utterances import from_columns
from ..incidents.findings import Utterance, item_named
from ..tree import are_cuts, is_cut_set
from .on_device import read_fields
from .rows import (
    Targets,
    could_be_lengths,
    disagreement,
    is_float,
    is_whole,
    read_targets,
    time_may_be_last,
    utterances_in_rows,
    utterances_of_cuts,
)
from .view import BatchView, Fields, Kind

TUPLE = Kind("tuple")
# Labels for each frame, as of voice activity, come at least this often.
_SAMPLES_A_TOKEN = 400
_FIELDS = Fields((0,), (1,), targets=(2,), target_lengths=(3,))


def read(batch: Any, provenance: object) -> BatchView | None:
    if len(batch) not in (4, 5):
        return None
    if len(batch) == 5 and not is_whole(batch[4], (1,)):
        cuts = list(batch[4]) if is_cut_set(batch[4]) or isinstance(batch[4], list) else []
        view = read_four(batch[:4], _FIELDS) if cuts and are_cuts(cuts) else None
        if view is None or len(cuts) != len(view.utterances):
            return None
        columns = view.utterances.columns
        targets = Targets(columns.transcripts, columns.token_counts)
        view.utterances = utterances_of_cuts(columns.lengths, targets, cuts, None)
        return view
    return read_four(batch[:4], _FIELDS, indexes=batch[4] if len(batch) == 5 else None)


def read_four(
    members: Sequence[Any], fields: Fields, ids: Sequence[str] = (), indexes: Any = None
) -> BatchView | None:
    inputs, frames, tokens, counts = members
    if not (is_float(inputs) and (is_whole(tokens, (1, 2)) or _may_be_tokens(tokens, inputs))):
        return None
    if not (is_whole(frames, (1,)) and is_whole(counts, (1,))):
        return None
    summary = None
    if inputs.dim() in (2, 3):
        given = [frames, tokens, counts, indexes]
        (frames, tokens, counts, indexes), summary = read_fields(given, inputs)
    if tokens.is_floating_point():
        if not tokens.equal(tokens.abs().round()):
            return None
        tokens = tokens.long()
    lengths, targets = frames.tolist(), read_targets(tokens, counts)
    if tokens.shape == (len(lengths),) == counts.shape and set(targets.counts) != {1}:
        # Two numbers for each row, such as a speaker and a language, are no flat targets.
        return None
    utterances = utterances_in_rows(lengths, targets, ids)
    # NeMo's indexes are int32. Other collate functions put speakers or languages there, as int64.
    if indexes is not None and indexes.dtype == torch.int32:
        utterances = from_columns(utterances.columns, partial(_item_names, indexes.tolist()))
    if inputs.dim() not in (2, 3):
        why = f"the inputs have {inputs.dim()} axes"
        return BatchView(TUPLE, fields, inputs, utterances, malformed=why, ambiguous=True)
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
        fields,
        inputs,
        utterances,
        token_width=targets.width,
        feature_axis=2 if inputs.dim() == 3 else None,
        by_position=fields is _FIELDS,
        malformed=malformed,
        ambiguous=ambiguous,
        summary=summary,
    )


def _may_be_tokens(targets: Any, audio: Any) -> bool:
    """NeMo's are floats once it has joined them to the empty transcript of some noise."""
    is_padded = is_float(targets) and targets.dim() == audio.dim() == 2
    return bool(is_padded and targets.shape[1] * _SAMPLES_A_TOKEN <= audio.shape[1])


def _item_names(indexes: list[int]) -> list[Utterance]:
    return list(map(item_named, indexes)) if len(set(indexes)) == len(indexes) else []
