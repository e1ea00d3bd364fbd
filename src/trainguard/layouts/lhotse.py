"""The batches of lhotse's `K2SpeechRecognitionDataset`, with features or audio."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..batch.cuts.names import Provenance, mixes_of, rates_of, trace_supervisions
from ..batch.utterances import Columns, from_columns
from ..incidents.findings import Utterance
from ..tree import are_cuts
from .on_device import read_fields
from .rows import disagreement, is_float, time_may_be_last, whole_numbers
from .view import BatchView, Fields, Kind

# Two stride-2 convolutions leave nothing of fewer than 9 frames, and lhotse pads with log(1e-10).
LHOTSE_FEATURES = Kind("lhotse features", min_frames=9, padding=-23.025850929940457)
# A frame is 10 ms at 16 kHz here, since lhotse lets a supervision end 2 ms after its cut.
LHOTSE_AUDIO = Kind("lhotse audio", unit="samples", frame_size=160)


def is_lhotse_batch(batch: Any) -> bool:
    return (
        isinstance(batch, Mapping)
        and is_float(batch.get("inputs"))
        and isinstance(batch.get("supervisions"), Mapping)
        and isinstance(batch["supervisions"].get("text"), (list, tuple))
    )


def read(batch: Any, provenance: Provenance | None) -> BatchView | None:
    if not is_lhotse_batch(batch):
        return None
    inputs, supervisions = batch["inputs"], batch["supervisions"]
    audio = "num_frames" not in supervisions
    keys = {
        "lengths": "num_samples" if audio else "num_frames",
        "starts": "start_sample" if audio else "start_frame",
        "rows": "sequence_idx",
    }
    keys = {name: key for name, key in keys.items() if key in supervisions}
    time_axis = max(inputs.dim() - 1, 0) if audio else 1
    given, summary = {name: supervisions[key] for name, key in keys.items()}, None
    if inputs.dim() > 1:
        given, summary = read_fields(given, inputs, time_axis=time_axis)
    numbers = {name: whole_numbers(value) for name, value in given.items()}
    lengths, texts = numbers.get("lengths"), supervisions["text"]
    if lengths is None or None in numbers.values():
        return None
    rows = numbers.get("rows") or [*range(len(lengths))]
    sizes = {key: len(supervisions[key]) for key in ("text", *keys.values())}
    malformed = disagreement(sizes)
    # Multi-channel features are valid, but where their time axis lies is not known.
    ambiguous = inputs.dim() not in ((2, 3) if audio else (3,))
    if ambiguous:
        malformed = f"the inputs have {inputs.dim()} axes"
    elif not audio:
        ambiguous = max(lengths, default=0) > inputs.shape[1] and time_may_be_last(lengths, inputs)

    cuts = supervisions.get("cut")
    cuts = cuts if isinstance(cuts, (list, tuple)) and len(cuts) == len(lengths) else ()
    labels = [each if isinstance(each, str) else getattr(each, "id", None) for each in cuts]
    columns = Columns(lengths, list(texts), (), numbers.get("starts") or (), rows, labels)
    names: Callable[[], Sequence[Utterance]] | None = None
    if provenance is not None and len(provenance.names) == len(lengths):
        names = partial(tuple, provenance.names)
    elif cuts and len(cuts) == len(rows) and are_cuts(cuts):
        # The guard did not fetch this batch, so its own cuts are all that there is to go by.
        provenance = Provenance(mixes=mixes_of(cuts, rows), rates=rates_of(cuts))
        names = partial(_names_of_cuts, list(cuts), rows)
    else:
        # A custom dataset may hold ids in place of cuts.
        provenance, names = Provenance(), partial(_names_of_labels, labels) if labels else None
    paths = {name: ("supervisions", key) for name, key in keys.items()}
    return BatchView(
        LHOTSE_AUDIO if audio else LHOTSE_FEATURES,
        Fields(("inputs",), per_utterance="supervisions", **paths),
        inputs,
        from_columns(columns, names, cuts),
        has_texts=True,
        unsupervised=provenance.unsupervised,
        mixes=provenance.mixes,
        rates=provenance.rates,
        time_axis=time_axis,
        feature_axis=None if audio or inputs.dim() != 3 else 2,
        malformed=malformed,
        ambiguous=ambiguous,
        summary=summary,
    )


def _names_of_cuts(cuts: Sequence[Any], rows: Sequence[int]) -> Sequence[Utterance]:
    return trace_supervisions(cuts, rows, sampled=()).names


def _names_of_labels(labels: Sequence[Any]) -> list[Utterance]:
    return [Utterance(each if isinstance(each, str) else "") for each in labels]
