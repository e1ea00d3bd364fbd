"""Watches a rerun for operations that move rows, after which a row's number names nobody."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import tree
from ...compat.versions import MODES_SEE_ALL_INDEXES
from ...watch.loss.running import BackwardInRerun

_MOVES_ALONG_AN_AXIS = {"flip", "flipud", "roll", "sort", "gather", "take_along_dim", "scatter"}
_INDEXES_AN_AXIS = {"index_select", "index_copy", "index_copy_", "index_add", "index_add_"}
_SPLITS = {"split", "chunk", "tensor_split", "narrow", "__getitem__"}
_JOINS = {"stack", "cat", "concat", "concatenate", "vstack", "pad_sequence"}


class Reordering(NamedTuple):
    """All hold the sizes of the axes concerned, since which axis has the rows is not known."""

    permuted: frozenset[int] = frozenset()
    # These were put together from pieces, in an order that cannot be seen.
    joined: frozenset[int] = frozenset()
    # These were taken apart row by row, and have not been joined again.
    apart: frozenset[int] = frozenset()


class RowWatch(TorchFunctionMode):
    def __init__(self, given: Iterable[Tensor]) -> None:
        """`given` are the tensors among the arguments of the call."""
        super().__init__()
        self.so_far = Reordering()
        self._known = WeakValueDictionary({id(each): each for each in given})

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "backward":
            raise BackwardInRerun
        result = function(*args, **kwargs)
        permuted, joined, apart = self.so_far
        if not MODES_SEE_ALL_INDEXES:
            permuted |= self._unseen_sizes((args, kwargs), result)
            self.so_far = Reordering(permuted, joined, apart)
        if name in _JOINS and args and _holds_features(result):
            sizes = _joined_sizes(args[0], result)
            self.so_far = Reordering(permuted, joined | sizes, apart - sizes)
        elif args and _holds_features(args[0]):
            moved = _permuted_sizes(name, args, kwargs) | _split_sizes(name, args[0], result)
            apart |= {len(args[0])} if _takes_a_row(name, args, kwargs) else set()
            self.so_far = Reordering(permuted | moved, joined, apart)
        return result

    def _unseen_sizes(self, arguments: Any, result: Any) -> set[int]:
        """A tensor that no watched operation has made may come from `x[order]`."""
        new = [each for each in tree.tensors(arguments) if id(each) not in self._known]
        self._known.update({id(each): each for each in (*new, *tree.tensors(result))})
        own = (each for each in new if each._base is None and not isinstance(each, nn.Parameter))
        return {len(each) for each in own if _holds_features(each)}


def _holds_features(value: Any) -> bool:
    plain = isinstance(value, Tensor) and not value.is_nested
    return plain and value.dim() > 1 and value.is_floating_point()


def _joined_sizes(pieces: Sequence[Tensor], result: Tensor) -> set[int]:
    first = pieces[0].shape if pieces[0].dim() == result.dim() else (None, None)
    return {size for size, before in zip(result.shape[:2], first) if size != before}


def _split_sizes(name: str, whole: Tensor, result: Any) -> set[int]:
    """A part of a batch has as many rows as the whole again once each is cut into windows."""
    parts = (result if isinstance(result, tuple) else (result,)) if name in _SPLITS else ()
    is_split = any(part.dim() == whole.dim() and len(part) < len(whole) for part in parts)
    return {len(whole)} if is_split else set()


def _takes_a_row(name: str, args: Any, kwargs: Any) -> bool:
    """As a loop over the rows does."""
    first = args[1] if args[1:] else kwargs.get("dim", 0)
    if name == "__getitem__":
        return type(first[0] if isinstance(first, tuple) and first else first) is int
    return name in ("unbind", "select") and first == 0


def _permuted_sizes(name: str, args: Any, kwargs: Any) -> set[int]:
    shape, rest = args[0].shape, [*args[1:], *kwargs.values()]
    if name in ("__getitem__", "__setitem__"):
        indexes = args[1] if isinstance(args[1], tuple) else (args[1],)
        return {len(i) for i, size in zip(indexes[:2], shape) if _is_out_of_order(i, size)}
    if name in _INDEXES_AN_AXIS:
        index = next(each for each in rest if isinstance(each, Tensor))
        axis = next((each for each in rest if isinstance(each, int)), 0)
        return {len(index)} if _is_out_of_order(index, shape[axis]) else set()
    if name in _MOVES_ALONG_AN_AXIS:
        numbers = [
            n for each in rest for n in (each if isinstance(each, (list, tuple)) else [each])
        ]
        axes = [n for n in numbers if type(n) is int and -len(shape) <= n < len(shape)]
        return {shape[axis] for axis in axes or [0]}
    return set()


def _is_out_of_order(index: Any, size: int) -> bool:
    """Whether an index is a list of rows other than all of them in order, once or repeated."""
    if getattr(index, "ndim", None) == 1 and index.dtype not in (torch.bool, bool):
        index = index.tolist()
    return isinstance(index, list) and index != [row % max(size, 1) for row in range(len(index))]
