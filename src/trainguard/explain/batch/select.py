"""Picks rows from whatever a batch holds, without knowing its layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import tree


def select(node: Any, picks: list[int], size: int, skip: Any = None, root: bool = True) -> Any:
    """Filter whatever has `size` entries, at any depth, and keep the rest and the key `skip`."""
    if isinstance(node, Tensor):
        fits = node.dim() > 0 and node.shape[0] == size
        return tree.pinned_like(take(node, picks), node) if fits else node
    if isinstance(node, np.ndarray):
        return node[picks] if node.ndim > 0 and len(node) == size else node
    if tree.is_cut_set(node):
        cuts = list(node)
        return node.from_cuts([cuts[pick] for pick in picks]) if len(cuts) == size else node
    if not root and type(node) in (list, tuple) and len(node) == size:
        columns = all(isinstance(i, Tensor) and i.shape[:1] == (size,) for i in node)
        # A pair such as (features, lengths) in a batch of two is not a list of rows.
        if not (columns and isinstance(node, tuple)):
            return type(node)(node[pick] for pick in picks)
    items = tree.children(node, root)
    if items is None:
        return node
    skipped = skip is not None and isinstance(node, Mapping)
    return tree.with_children(
        node,
        {k: select(v, picks, size, root=False) for k, v in items if not (skipped and k == skip)},
    )


def take(tensor: Tensor, picks: list[int], axis: int = 0) -> Tensor:
    return tensor.index_select(axis, torch.tensor(picks, dtype=torch.long, device=tensor.device))


def like(old: Any, new: Any) -> Any:
    """These values in a tensor, array or list of the kind that `old` is."""
    if isinstance(old, Tensor):
        is_column = old.shape[1:] == (1,)
        made = new if isinstance(new, Tensor) else old.new_tensor(new).view(-1, *[1] * is_column)
        return tree.pinned_like(made, old)
    return np.asarray(new, old.dtype) if isinstance(old, np.ndarray) else type(old)(new)
