"""SpeechBrain's `PaddedBatch`, in which each padded field has lengths relative to its width."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import tree
from .on_device import read_fields
from .rows import disagreement, ids_in, is_whole, read_targets, utterances_in_rows
from .view import BatchView, Fields, Kind

# `_mended` trims every field, since trimming one changes all its relative lengths.
SPEECHBRAIN = Kind("SpeechBrain", unit="samples", trims=False, mends=None)
_SPEECHBRAIN_FEATURES = SPEECHBRAIN._replace(unit="frames")
_PRIVATE = "_PaddedBatch__"


def read(batch: Any, provenance: object) -> BatchView | None:
    if f"{_PRIVATE}keys" not in getattr(batch, "__dict__", ()):
        return None
    padded = _padded_fields(batch)
    floats = [key for key, (data, _) in padded.items() if data.is_floating_point()]
    if not floats:
        return None
    key = "sig" if "sig" in floats else max(floats, key=lambda each: padded[each][0].numel())
    inputs = padded[key][0]
    wholes = [name for name, (data, _) in padded.items() if is_whole(data, (2,))]
    # Recipes also keep copies of the tokens that begin or end with a special one.
    text = next((name for name in wholes if not name.endswith(("bos", "eos"))), None)
    given = [
        _absolute(*padded[key]),
        *((padded[text][0], _absolute(*padded[text])) if text else ()),
    ]
    (lengths, *tokens), summary = read_fields(given, inputs)
    targets = read_targets(*(tokens or (None, None)))
    names = ids_in(getattr(batch, "id", None))
    # Targets such as a pitch track may hold NaN on purpose, so only other audio is checked.
    audio = (n for n in floats if n.endswith("sig") or padded[n][0].shape == inputs.shape)
    return BatchView(
        SPEECHBRAIN if inputs.dim() == 2 else _SPEECHBRAIN_FEATURES,
        Fields(inputs=(key, 0)),
        inputs,
        utterances_in_rows(lengths.tolist(), targets, names),
        token_width=targets.width,
        feature_axis=2 if inputs.dim() == 3 else None,
        axes_given=True,
        malformed=disagreement({"input rows": len(inputs), **dict(targets.sizes)}),
        summary=summary,
        other_inputs=tuple((name, 0) for name in audio if name != key),
        after_repair=_mended,
    )


def _padded_fields(batch: Any) -> dict[str, tuple[Tensor, Tensor]]:
    pairs = {
        k: v for k, v in vars(batch).items() if getattr(v, "_fields", ()) == ("data", "lengths")
    }
    return {
        key: (data, lengths)
        for key, (data, lengths) in pairs.items()
        if isinstance(data, Tensor)
        and isinstance(lengths, Tensor)
        and data.dim() > 1
        and lengths.is_floating_point()
        and lengths.shape == data.shape[:1]
    }


def _absolute(data: Tensor, relative: Tensor) -> Tensor:
    return (relative * data.shape[1]).round().nan_to_num(0, 0, 0).long()


def _mended(repaired: Any, original: Any) -> Any:
    """Masks are built from the longest relative length, so that must be 1 again."""
    changes = {key: value for key, value in vars(original).items() if key.startswith(_PRIVATE)}
    for key, (data, relative) in _padded_fields(repaired).items():
        lengths = _absolute(data, relative).clamp(0, data.shape[1])
        was_tight = bool(getattr(original, key).lengths.max() >= 1)
        width = max(int(lengths.max()) if was_tight else data.shape[1], 1)
        trimmed, shares = data[:, :width].contiguous(), (lengths.double() / width).to(relative)
        pair = tree.pinned_like(trimmed, data), tree.pinned_like(shares, relative)
        changes.update({key: type(getattr(original, key))(*pair), f"{_PRIVATE}length": len(data)})
    return tree.with_children(repaired, changes)
