"""Tells what kind of value an object keeps: plain data, an activation, a cache, or a NaN."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import tree
from .holders import is_metric, is_record, table_of

# A larger tensor is taken for a frozen weight or an activation, which a copy may not fit beside.
LARGEST = 2**22
DATA = int, float, str, list, tuple, dict, set, deque, Tensor, np.generic, np.ndarray


def is_meter(value: Any) -> bool:
    """It holds only data, so one that a run has made can be thrown away and made again."""
    table = table_of(value) if is_record(value) else None
    is_data = table and all(each is None or isinstance(each, DATA) for each in table.values())
    return bool(is_data) or is_metric(value)


def is_cache(value: Any) -> bool:
    """Several outputs with their graph. A single tensor is more often left only to be looked at."""
    is_group = type(value) in (tuple, list, dict)
    return is_group and any(each.grad_fn is not None for _, each in tree.find_tensors(value))


def has_rows(value: Any, rows: Collection[int]) -> bool:
    is_plain = type(value) is np.ndarray or (type(value) is Tensor and not value.is_nested)
    return is_plain and any(size in rows for size in value.shape[:2])


def shapes_in(value: Any) -> list[tuple[int, ...]]:
    """The length of a list, or the shapes of an array or of the tensors in a container."""
    if type(value) in (list, np.ndarray):
        return [(len(value),) if type(value) is list else value.shape]
    found = tree.find_tensors(value) if type(value) in (Tensor, dict, tuple) else []
    return [tuple(each.shape) for _, each in found if not each.is_nested]


def is_array(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0))


def may_be_repeated(first: Any, second: Any) -> bool:
    """A second run gives the same entry, or after a NaN in the first another NaN."""
    if badness([first]) and badness([second]):
        return True
    if are_comparable(first, second):
        return torch.allclose(first.detach(), second.detach())
    is_plain = type(first) is type(second) and isinstance(first, (int, float, str))
    return is_plain and first == second


def are_comparable(first: Any, second: Any) -> bool:
    are_plain = all(type(each) is Tensor and is_dense(each) for each in (first, second))
    forms = ((each.shape, each.dtype, each.device) for each in (first, second))
    return are_plain and len(set(forms)) == 1


def is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_inference()
    return tensor.layout == torch.strided and not is_special


def is_heavy(value: Any) -> bool:
    """Whether holding on to it through a call could keep a graph, or much memory, alive."""
    values = value if type(value) in (list, tuple, deque) else (value,)
    tensors = [each for each in values if issubclass(type(each), Tensor)]
    has_graph = any(each.grad_fn is not None for each in tensors)
    return has_graph or sum(each.numel() for each in tensors) > LARGEST // 4


def badness(values: Iterable[Any]) -> int:
    """A NaN counts twice, since a table of minima begins at infinity."""
    total = 0
    for value in values:
        if isinstance(value, Tensor) and is_dense(value) and value.is_floating_point():
            total += int((~value.isfinite()).sum() + value.isnan().sum())
        elif (
            isinstance(value, (float, np.floating, np.ndarray))
            and np.result_type(value).kind == "f"
        ):
            total += int((~np.isfinite(value)).sum() + np.isnan(value).sum())
    return total
