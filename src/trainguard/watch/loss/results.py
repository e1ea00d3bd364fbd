"""Finds the loss in whatever a loss function returns, and puts another in its place."""

from __future__ import annotations

import math
from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor

from ... import tree


def find_losses(result: Any) -> tree.Located:
    """Whatever is named `loss`, or else every scalar that needs a gradient."""
    if isinstance(result, Tensor):
        return [((), result)] if result.is_floating_point() else []
    is_tuple = type(result) is tuple
    if not is_tuple and (named := _named(result)) is not None:
        return [(("loss",), named)]
    # The kinds of candidate, the likeliest first.
    kinds: tuple[tree.Located, ...] = [], [], [], []
    training_scalars, training, scalars, others = kinds
    for key, value in enumerate(result) if is_tuple else tree.children(result, root=True) or ():
        path: tree.Path = (key,)
        if not isinstance(value, Tensor):
            path, value = (key, "loss"), None if value is None else _named(value)
        elif not (value.is_floating_point() and value.dim() <= 1 and value.numel()):
            continue
        if value is not None and value.requires_grad:
            (training_scalars if value.numel() == 1 else training).append((path, value))
        elif value is not None:
            (scalars if value.numel() == 1 else others).append((path, value))
    return (
        training_scalars or training[:1] or _terms_within(result) or _likeliest(scalars or others)
    )


def _likeliest(scores: tree.Located) -> tree.Located:
    """No gradient shows which score of an evaluation is its loss, and a name like val_loss may."""
    return ([each for each in scores if "loss" in str(each[0][0]).lower()] or scores)[:1]


def _terms_within(result: Any) -> tree.Located:
    """As in `audio, {"mel": mel_loss, "stft": stft_loss}`."""
    groups = (pair for pair in tree.children(result, root=True) or () if _is_group(pair[1]))
    terms = (((key, k), v) for key, group in groups for k, v in tree.children(group) or ())
    return [
        (path, term)
        for path, term in terms
        if isinstance(term, Tensor) and term.requires_grad and term.shape in ((), (1,))
    ]


def _is_group(value: Any) -> bool:
    return isinstance(value, (Mapping, list, tuple))


def with_loss(result: Any, path: tree.Path, loss: Tensor) -> Any:
    """Changes a mapping in place: the function has just made it, and not all can be copied."""
    if not path:
        return loss
    key = path[0]
    value = with_loss(tree.get(result, (key,)), path[1:], loss)
    if not isinstance(result, MutableMapping):
        return tree.with_value(result, (key,), value)
    result[key] = value
    return result


def _named(value: Any) -> Tensor | None:
    loss = value.get("loss") if isinstance(value, (dict, Mapping)) else getattr(value, "loss", None)
    return loss if isinstance(loss, Tensor) and loss.is_floating_point() else None


def without_non_finite(value: Any, depth: int = 2) -> Any:
    """Zeroes the non-finite numbers beside a skipped loss, which a running average would keep."""
    if isinstance(value, float):
        return value if math.isfinite(value) else type(value)(0)
    if isinstance(value, Tensor):
        is_number = value.dim() <= 1 and value.is_floating_point() and not value.requires_grad
        return value.nan_to_num(0.0, 0.0, 0.0) if is_number else value
    if depth and isinstance(value, (dict, list, tuple)):
        for key, child in list(tree.children(value) or ()):
            if (clean := without_non_finite(child, depth - 1)) is not child:
                value = with_loss(value, (key,), clean)
    return value
