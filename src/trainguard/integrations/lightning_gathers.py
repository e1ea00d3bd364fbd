"""Lets Lightning gather and average an epoch's results when some ranks have lost rows.

An `all_gather` of uneven sizes returns uninitialised memory, ends the process, or hangs.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor

from .. import tree
from ..patching import Patch
from ..watch.tracker import BatchTracker

_NUMBERS = (Tensor, np.ndarray, int, float)
# A step's own gather has all its rows, and would wait for the device if sizes were compared there.
_HOOKS = ("epoch_end", "on_train_end", "on_validation_end", "on_test_end")


def patches_for(trainer: Any, module: Any, tracker: BatchTracker) -> list[Patch]:
    """Lightning's classes are patched, so that the user's module can still be pickled."""
    *_, base = (kind for kind in type(module).__mro__ if "all_gather" in vars(kind))
    results = sys.modules[type(trainer.test_loop._results).__module__]
    return [
        Patch(base, "all_gather", _all_gather),
        Patch(results._ResultMetric, "compute", partial(_compute, tracker)),
    ]


def _compute(tracker: BatchTracker, plain: Callable[[Any], Any], logged: Any) -> Any:
    """Lightning divides an epoch's sum by the ranks' mean count of rows, which it rounds down.

    A run that has lost nothing keeps Lightning's own numbers.
    """
    sync = logged.meta.sync
    is_mean = logged.is_tensor and logged.meta.is_mean_reduction
    is_synced = is_mean and sync.should and not sync.rank_zero_only
    if is_synced and any(_of_each_rank(tracker.lost + tracker.excluded, sync.group)):
        logged.cumulated_batch_size = logged.cumulated_batch_size.float()
    return plain(logged)


def _all_gather(
    plain: Callable[..., Any], module: Any, data: Any, *args: Any, **kwargs: Any
) -> Any:
    if not (module._current_fx_name or "").endswith(_HOOKS):
        return plain(module, data, *args, **kwargs)
    group = args[0] if args else kwargs.get("group")
    own = apply_to_collection(data, _NUMBERS, torch.as_tensor)
    if _are_equal(_of_each_rank(_shapes(own), group)):
        return plain(module, data, *args, **kwargs)
    parts = _of_each_rank(tree.map_tensors(own, lambda each: each.detach().cpu()), group)
    joined = _joined(own, parts, lambda even: plain(module, even, *args, **kwargs))
    return tree.map_tensors(joined, partial(Tensor.to, device=module.device))


def _joined(own: Any, parts: Sequence[Any], gather: Callable[[Any], Any]) -> Any:
    """What is even is gathered as usual, and the rest as if one rank had held all of it."""
    if _are_equal([_shapes(part) for part in parts]):
        return gather(own)
    if isinstance(own, (Tensor, list)):
        return _as_of_one_rank(own, parts)
    return _each_child(own, parts, partial(_joined, gather=gather))


def _as_of_one_rank(own: Any, parts: Sequence[Any]) -> Any:
    if isinstance(own, Tensor):
        return torch.cat(list(parts))[None] if own.dim() else torch.stack(list(parts))
    if isinstance(own, list) and not _are_equal([len(part) for part in parts]):
        entries = [entry for part in parts for entry in part]
        return tree.map_tensors(entries, lambda each: each[None])
    return _each_child(own, parts, _as_of_one_rank)


def _each_child(own: Any, parts: Sequence[Any], join: Callable[[Any, list[Any]], Any]) -> Any:
    """Lightning leaves what holds no number as this rank has it."""
    children = ((key, child) for key, child in tree.children(own) or () if tree.tensors([child]))
    joined = {key: join(child, [tree.get(p, (key,)) for p in parts]) for key, child in children}
    return tree.with_children(own, joined)


def _of_each_rank(value: Any, group: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _shapes(data: Any) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in tree.tensors([data])]


def _are_equal(values: Sequence[Any]) -> bool:
    return all(each == values[0] for each in values)
