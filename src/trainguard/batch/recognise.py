"""The batch layouts that are known without a `Layout`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..incidents.record import Origin, UsageError
from .cuts import Provenance, trace_supervisions
from .layout import Layout, disagreement, fill, read_declared, whole_numbers
from .view import Fields, View

LHOTSE_FEATURES = "lhotse features"
LHOTSE_AUDIO = "lhotse audio"
HUGGING_FACE = "Hugging Face"

_WHISPER_FRAMES = 3000
_ID_KEYS = ("id", "ids", "utt_id", "utt_ids")


def read_view(batch: Any, layout: Layout | None, provenance: Provenance | None) -> View | None:
    if layout is None:
        return _read_known(batch, provenance)
    try:
        return read_declared(batch, layout)
    except UsageError:
        # One guard may see a custom loader and a standard one.
        view = _read_known(batch, provenance)
        if view is None:
            raise
        return view


def is_lhotse_batch(batch: Any) -> bool:
    return (
        isinstance(batch, Mapping)
        and _is_float(batch.get("inputs"))
        and isinstance(batch.get("supervisions"), Mapping)
        and isinstance(batch["supervisions"].get("text"), (list, tuple))
    )


def _read_known(batch: Any, provenance: Provenance | None) -> View | None:
    if is_lhotse_batch(batch):
        return _read_lhotse(batch, provenance)
    if isinstance(batch, Mapping):
        return _read_hugging_face(batch)
    if isinstance(batch, (tuple, list)) and len(batch) == 4:
        return _read_tuple(*batch)
    return None


def _read_lhotse(batch: Any, provenance: Provenance | None) -> View | None:
    inputs, supervisions = batch["inputs"], batch["supervisions"]
    audio = "num_frames" not in supervisions
    keys = {
        "lengths": "num_samples" if audio else "num_frames",
        "starts": "start_sample" if audio else "start_frame",
        "rows": "sequence_idx",
    }
    keys = {name: key for name, key in keys.items() if key in supervisions}
    numbers = {name: whole_numbers(supervisions[key]) for name, key in keys.items()}
    lengths = numbers.get("lengths")
    if lengths is None or None in numbers.values():
        return None
    paths = {name: ("supervisions", key) for name, key in keys.items()}
    view = View(
        LHOTSE_AUDIO if audio else LHOTSE_FEATURES,
        Fields(("inputs",), per_utterance="supervisions", **paths),
        inputs,
        rows=numbers.get("rows") or range(len(lengths)),
        starts=numbers.get("starts") or [0] * len(lengths),
        lengths=lengths,
        texts=supervisions["text"],
    )
    sizes = {key: len(supervisions[key]) for key in ("text", *keys.values())}
    view.malformed = disagreement(sizes)
    if audio and inputs.dim() in (2, 3):
        view.time_axis = inputs.dim() - 1
    elif inputs.dim() == 3:
        view.feature_axis = 2
    else:
        # Multi-channel features are valid, but where their time axis lies is not known.
        view.doubtful, view.malformed = True, f"the inputs have {inputs.dim()} axes"
    if provenance is None and len(supervisions.get("cut", ())) == len(view.rows):
        provenance = trace_supervisions(supervisions["cut"], view.rows, sampled=())
    if provenance is not None and len(provenance.origins) == len(lengths):
        view.origins, view.bare_origins = provenance.origins, provenance.bare
    return view


def _read_tuple(inputs: Any, lengths: Any, targets: Any, target_lengths: Any) -> View | None:
    if not (_is_float(inputs) and _is_whole(targets, (1, 2))):
        return None
    if not (_is_whole(lengths, (1,)) and _is_whole(target_lengths, (1,))):
        return None
    view = View("tuple", Fields((0,), (1,), targets=(2,), target_lengths=(3,)), inputs)
    if inputs.dim() not in (2, 3):
        view.lengths = lengths.tolist()
        view.doubtful, view.malformed = True, f"the inputs have {inputs.dim()} axes"
        return view
    fill(view, lengths, targets, target_lengths)
    if view.malformed:
        time_first = view.row_count != len(view.lengths) == view.width
        view.doubtful = time_first or targets.dim() == 1
    elif inputs.dim() == 3:
        view.feature_axis = 2
        longest, last = max(view.lengths, default=0), inputs.shape[2]
        all_overshoot = min(view.lengths, default=0) > view.width and last - 16 < longest <= last
        view.doubtful = view.width != longest == last or all_overshoot
    return view


def _read_hugging_face(batch: Mapping[Any, Any]) -> View | None:
    key = "input_values" if "input_values" in batch else "input_features"
    inputs: Any = batch.get(key)
    if not (_is_float(inputs) and _is_whole(batch.get("labels"), (2,))):
        return None
    labels, mask = batch["labels"], batch.get("attention_mask")
    view = View(HUGGING_FACE, Fields((key,), targets=("labels",)), inputs)
    if inputs.dim() != (2 if key == "input_values" else 3):
        view.doubtful, view.malformed = True, f"the inputs have {inputs.dim()} axes"
        return view
    masked = mask.shape[1] if isinstance(mask, Tensor) and mask.dim() == 2 else None
    if inputs.dim() == 3:
        if masked == inputs.shape[1] != inputs.shape[2]:
            view.feature_axis = 2
        else:
            view.time_axis = 2
            view.feature_axis = 1 if view.width in (masked, _WHISPER_FRAMES) else None
    for name in _ID_KEYS:
        ids = batch.get(name)
        if isinstance(ids, (list, tuple)) and all(isinstance(i, str) for i in ids):
            view.origins = [Origin(i) for i in ids]
    heard = mask != 0 if mask is not None and masked == view.width else None
    fill(view, None if heard is None else heard.sum(1), labels, (labels != -100).sum(1))
    if heard is not None and view.width:
        # Not always zero: some feature extractors pad on the left.
        view.starts = heard.to(torch.uint8).argmax(1).tolist()
    return view


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _is_whole(value: Any, ranks: tuple[int, ...]) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dim() in ranks
        and value.dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
    )
