"""The batches of lhotse's `K2SpeechRecognitionDataset`, with features or audio."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

from ...incidents.findings import Utterance
from ...tree import is_cut
from ..cuts.names import Provenance, trace_supervisions
from ..view import BatchView, Fields, Kind
from .on_device import read_fields
from .rows import disagreement, is_float, time_may_be_last, whole_numbers, with_names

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
    rows = numbers.get("rows") or range(len(lengths))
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
    if provenance is None or len(provenance.names) != len(lengths):
        provenance = _own_provenance(cuts, labels, rows)
    spans = zip(rows, numbers.get("starts") or repeat(0), lengths, [*texts, *[""] * len(lengths)])
    names: Sequence[Utterance] = provenance.names
    if labels:
        names = [name._replace(label=label) for name, label in zip(names, labels)]
    paths = {name: ("supervisions", key) for name, key in keys.items()}
    return BatchView(
        LHOTSE_AUDIO if audio else LHOTSE_FEATURES,
        Fields(("inputs",), per_utterance="supervisions", **paths),
        inputs,
        with_names([Utterance("", *span) for span in spans], names),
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


def _own_provenance(cuts: Sequence[Any], labels: Sequence[Any], rows: Sequence[int]) -> Provenance:
    """For a batch that the guard did not fetch. A custom dataset may hold ids in place of cuts."""
    if cuts and len(cuts) == len(rows) and all(map(is_cut, cuts)):
        return trace_supervisions(cuts, rows, sampled=())
    return Provenance(tuple(Utterance(each if isinstance(each, str) else "") for each in labels))
