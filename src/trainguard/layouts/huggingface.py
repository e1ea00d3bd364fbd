"""A mapping with `input_values` or `input_features`, and `labels` padded with -100."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import tree
from .on_device import read_fields
from .rows import Targets, disagreement, ids_in, is_float, is_whole, utterances_in_rows
from .view import BatchView, Fields, Kind

# Whisper's encoder takes one width only, so a repair never trims these inputs.
_LIKE_LABELS = ("labels", "decoder_input_ids", "decoder_attention_mask")
HUGGING_FACE = Kind("Hugging Face", trims=False, mends=_LIKE_LABELS)
_WHISPER_FRAMES, _FEWEST_PLACEHOLDERS = 3000, 4
_is_label = (-100).__ne__
_ID_KEYS = ("id", "ids", "utt_id", "utt_ids")


def read(batch: Any, provenance: object) -> BatchView | None:
    key = "input_values" if "input_values" in batch else "input_features"
    inputs: Any = batch.get(key)
    # A batch for prediction has no labels. One for pre-training has more that no repair could keep.
    has_labels = is_whole(batch.get("labels"), (2,))
    if not (is_float(inputs) and (has_labels or set(batch) <= {key, "attention_mask"})):
        return None
    labels = batch["labels"] if has_labels else torch.empty(len(inputs), 0, dtype=torch.long)
    fields = Fields((key,), targets=("labels",) if has_labels else None)
    if inputs.dim() != (2 if key == "input_values" else 3):
        why = f"the inputs have {inputs.dim()} axes"
        return BatchView(HUGGING_FACE, fields, inputs, malformed=why, ambiguous=True)
    if len(inputs) != len(labels):
        # Audio language models split long audio into chunks, so a row of text may have several.
        return None
    placeholders = _with_placeholders(batch) if "input_ids" in batch else []
    # Beside `input_ids`, the mask belongs to the text.
    mask = None if "input_ids" in batch else batch.get("attention_mask")
    masked = mask.shape[1] if isinstance(mask, Tensor) and mask.dim() == 2 else None
    time_axis, feature_axis = 1, None
    if inputs.dim() == 3 and masked == inputs.shape[1] != inputs.shape[2]:
        feature_axis = 2
    elif inputs.dim() == 3:
        time_axis, feature_axis = 2, 1 if inputs.shape[2] in (masked, _WHISPER_FRAMES) else None
    width = inputs.shape[time_axis]
    spans = []
    if mask is not None and masked == width > 0:
        heard = mask != 0
        # Some feature extractors pad on the left, so a row need not start at zero.
        spans = [heard.sum(1), heard.view(torch.uint8).argmax(1)]
    given = [labels, *(spans or placeholders)]
    (labels, *spans), summary = read_fields(given, inputs, time_axis=time_axis)
    if placeholders and _differ(spans.pop()):
        return None
    lengths, starts = [each.tolist() for each in spans] or ([width] * len(inputs), [])
    if starts and _marks_padding(lengths, starts, width):
        return None
    tokens = [list(filter(_is_label, row)) for row in labels.tolist()]
    targets = Targets(tokens, list(map(len, tokens))) if has_labels else Targets()
    names = _names(batch)
    sizes = {"input rows": len(inputs), "lengths": len(lengths)}
    return BatchView(
        HUGGING_FACE,
        fields,
        inputs,
        utterances_in_rows(lengths, targets, names, starts),
        token_width=labels.shape[1],
        time_axis=time_axis,
        feature_axis=feature_axis,
        axes_given=True,
        lengths_guessed=inputs.dim() == 3 and feature_axis is None,
        malformed=disagreement({**sizes, "ids": len(names)} if names else sizes),
        summary=summary,
        # Beside `input_ids`, the labels must stay as wide as those.
        after_repair=None if "input_ids" in batch or not has_labels else _with_labels_trimmed,
    )


def has_row_without_clip(batch: Any) -> bool:
    """Another row may then have two, so clip 2 need not be of row 2 although the counts agree."""
    return isinstance(batch, Mapping) and any(map(_differ, _with_placeholders(batch)))


def _differ(flags: Tensor) -> bool:
    return len(set(flags.tolist())) > 1


def _with_placeholders(batch: Any) -> list[Tensor]:
    """A vector that says which rows repeat one token, as where a clip is to go into the text."""
    ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    if not (is_whole(ids, (2,)) and ids.shape[1] >= _FEWEST_PLACEHOLDERS):
        return []
    is_text = mask != 0 if getattr(mask, "shape", None) == ids.shape else ids != ids[:, -1:]
    runs = ids.unfold(1, _FEWEST_PLACEHOLDERS, 1)
    return [((runs == runs[..., :1]).all(2) & is_text[:, : runs.shape[1]]).any(1)]


def _marks_padding(lengths: list[int], starts: list[int], width: int) -> bool:
    """torch's own masks are true for padding: nowhere in the longest row, and at others' ends."""
    if min(lengths) or max(lengths) == width or not lengths[1:]:
        return False
    return all(not length or start + length == width for length, start in zip(lengths, starts))


def _names(batch: Mapping[Any, Any]) -> list[str]:
    return next(filter(None, map(ids_in, map(batch.get, reversed(_ID_KEYS)))), [])


def _with_labels_trimmed(repaired: Any, original: Any) -> Any:
    """Whisper rejects labels that are too wide, even if all beyond its limit is padding."""
    before, shifted = original["labels"], original.get("decoder_input_ids")
    # A transducer pads its labels with the blank, and feeds its decoder that and then the labels.
    is_transducer = getattr(shifted, "shape", ())[1:] == (before.shape[1] + 1,)
    padding = int(shifted[0, 0]) if is_transducer and not (before == -100).any() else -100
    width = _used_width(repaired["labels"], padding)
    if width == _used_width(before, padding):
        return repaired
    return tree.with_children(repaired, _cut_like_labels(repaired, before.shape[1], width))


def without_spare_labels(batch: Any, most: int) -> dict[str, Tensor]:
    """The fields to replace, if only their padding makes the labels wider than a model takes."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not (isinstance(labels, Tensor) and labels.dim() == 2 and labels.shape[1] > most):
        return {}
    width = _used_width(labels, -100)
    return _cut_like_labels(batch, labels.shape[1], width) if width <= most else {}


def made_harmless(batch: Any) -> Any:
    """For a lost batch that has to run all the same: no model should raise on what it holds."""
    batch = tree.map_tensors(batch, _as_ramp)
    keys = (*_LIKE_LABELS, "attention_mask") if isinstance(batch, Mapping) else ()
    ones = {key: torch.ones_like(batch[key]) for key in keys if is_whole(batch.get(key), (1, 2))}
    if "labels" in ones and ones["labels"].dim() == 2:
        ones["labels"][:, 1:] = -100
    return tree.with_children(batch, ones) if ones else batch


def _as_ramp(tensor: Tensor) -> Tensor:
    """Zeros would look like silence, which some models make a NaN of."""
    if not tensor.is_floating_point():
        return tensor
    return torch.linspace(0, 1, tensor.numel()).view(tensor.shape).to(tensor)


def _cut_like_labels(batch: Any, old: int, new: int) -> dict[str, Tensor]:
    """A transducer's decoder has one input more than there are labels."""
    tensors = ((key, batch.get(key)) for key in _LIKE_LABELS)
    return {
        key: tree.pinned_like(tensor[:, : new + tensor.shape[1] - old].contiguous(), tensor)
        for key, tensor in tensors
        if getattr(tensor, "ndim", 0) == 2 and tensor.shape[1] - old in (0, 1)
    }


def _used_width(labels: Tensor, padding: int) -> int:
    used = (labels != padding).any(0).nonzero()
    return int(used[-1]) + 1 if len(used) else 1
