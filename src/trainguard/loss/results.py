"""Finds the loss in whatever a loss function returns, and puts another in its place."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor

from .. import tree


def find_losses(result: Any) -> list[tuple[tree.Path, Tensor]]:
    """Whatever is named `loss`, or else every scalar that needs a gradient."""
    if isinstance(result, Tensor):
        return [((), result)] if result.is_floating_point() else []
    named = _named(result)
    if named is not None:
        return [(("loss",), named)]
    candidates: list[tuple[tree.Path, Tensor]] = []
    for key, value in tree.children(result, root=True) or ():
        if isinstance(value, Tensor):
            if value.is_floating_point() and value.dim() <= 1 and value.numel():
                candidates.append(((key,), value))
        elif (named := _named(value)) is not None:
            candidates.append(((key, "loss"), named))
    training = [pair for pair in candidates if pair[1].requires_grad]
    scalars = [pair for pair in training or candidates if pair[1].numel() == 1]
    return scalars if training and scalars else (scalars or training or candidates)[:1]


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
    loss = value.get("loss") if isinstance(value, Mapping) else getattr(value, "loss", None)
    return loss if isinstance(loss, Tensor) and loss.is_floating_point() else None
