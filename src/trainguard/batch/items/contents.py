"""Runs beside the dataset: notes what each item held, and which row shows its values.

A collate function may sort, so an item's place in the sampler's list proves nothing.
"""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ... import tree
from ...device import as_array
from ...incidents.findings import Utterance
from ...layouts.rows import is_whole
from ..cuts.names import name_of

# Most lie near the start, since a clip that was padded to 30 s has little else.
_FRACTIONS = np.array([0, 0.002, 0.01, 0.03, 0.1, 0.3, 0.6, 1])
_MOST_TOKENS = 2048


class Item(NamedTuple):
    # What loads it again: its index, or the cut itself.
    index: Any
    name: Utterance
    # Of its audio or features.
    shape: tuple[int, ...] = ()
    # Its strings, and its sequences of whole numbers, by their keys.
    texts: Mapping[Any, Any] = {}
    # The one axis of `shape` in which the items of its batch differ, if there is one.
    time_axis: int | None = None
    # Its single whole numbers, such as its class.
    classes: tuple[int, ...] = ()

    def as_utterance(self, row: int = 0) -> Utterance:
        """For a batch in an unknown layout, which shows no length and no transcript itself."""
        sizes = self.shape if self.time_axis is None else [self.shape[self.time_axis]]
        length, text = max(sizes, default=0), self.texts.get("text")
        shown: Any = {"transcript": text, "texts": self.texts, "classes": self.classes}
        return self.name._replace(row=row, length=length, **shown)


def of_cut(cut: Any) -> Item:
    length = cut.num_frames or cut.num_samples or 0
    text = cut.supervisions[0].text if len(cut.supervisions) == 1 else None
    return Item(cut, name_of(cut), (length,), {"text": text} if isinstance(text, str) else {})


def of_item(index: Any, name: Utterance, item: Any) -> tuple[Item, Any]:
    """Also returns its largest array of floats, which is still the user's own."""
    shape: tuple[int, ...] = ()
    largest = None
    texts: dict[Any, Any] = {}
    classes = []
    for key, value in _fields(item):
        if isinstance(value, str):
            texts[key] = value
            continue
        own, is_float = _describe(value)
        if is_float and (largest is None or prod(own) > prod(shape)):
            largest, shape = value, own
        elif is_float is False and len(own) == 1 and own[0] <= _MOST_TOKENS:
            texts[key] = tuple(value if isinstance(value, (list, tuple)) else value.tolist())
        elif isinstance(value, (int, np.integer)) or (is_whole(value, (0,)) and value.is_cpu):
            classes.append(int(value))
    return Item(index, name, shape, texts, classes=tuple(classes)), largest


def with_time_axis(items: list[Item]) -> list[Item]:
    """A short clip has fewer frames than features, so its longest axis is not always time."""
    shapes = [item.shape for item in items]
    axes = [axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1]
    if len(axes) != 1 or len(set(map(len, shapes))) > 1 or len(shapes[0]) == 1:
        return items
    return [item._replace(time_axis=axes[0]) for item in items]


def fields_of(item: Any) -> list[tuple[Any, Any]]:
    named = item._asdict() if isinstance(item, tuple) and hasattr(item, "_asdict") else item
    # Reading an entry of a subclass may load it, as in the rows of a Hugging Face table.
    if isinstance(named, (dict, UserDict)):
        return list(dict.items(named if isinstance(named, dict) else named.data))
    return [] if tree.is_lazy(named) else list(tree.children(named, root=True) or ())


def _fields(item: Any) -> list[tuple[Any, Any]]:
    if _describe(item)[0] and not isinstance(item, tuple):
        return [(None, item)]
    fields = fields_of(item)
    nested = (
        ((key, k), v) for key, each in fields if isinstance(each, dict) for k, v in each.items()
    )
    return [*fields, *nested]


def _describe(value: Any) -> tuple[tuple[int, ...], bool | None]:
    """The shape, and whether it holds floats or whole numbers. That is `None` for anything else."""
    if isinstance(value, Tensor) and _is_plain(value) and value.dim() and not value.is_complex():
        return tuple(value.shape), value.is_floating_point()
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "fiu":
        return value.shape, value.dtype.kind == "f"
    shape = []
    while isinstance(value, list) and value:
        shape.append(len(value))
        value = value[0]
    is_numeric = bool(shape) and type(value) in (int, float)
    return (tuple(shape), type(value) is float) if is_numeric else ((), None)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def rows_by_values(items: Sequence[Item], arrays: Sequence[Any], batch: Any) -> list[set[int]]:
    """For each row of the batch, the items whose values it shows. It is empty if few rows do."""
    fields = [value for _, value in fields_of(batch)]
    if as_they_were := _by_identity(arrays, fields):
        return as_they_were
    packed = [pad_packed_sequence(each, True)[0] for each in fields if type(each) is PackedSequence]
    floats = [
        t
        for _, t in tree.find_tensors(packed or batch)
        if _is_plain(t) and t.is_floating_point() and t.dim() > 1
    ]
    inputs = max(floats, key=Tensor.numel, default=None)
    filled = [at for at, item in enumerate(items) if min(item.shape, default=0) > 0]
    if inputs is None or not filled or inputs.dtype == torch.bfloat16:
        return []
    if len({len(items[at].shape) for at in filled}) > 1:
        return []
    common = np.min([items[at].shape for at in filled], 0)
    places = [(_FRACTIONS * (size - 1)).astype(int) for size in common]
    data = inputs.detach().numpy()
    owners: dict[bytes, set[int]] = {}
    for at in filled:
        owners.setdefault(_signature(_values_at(arrays[at], places), data.dtype), set()).add(at)
    # An axis of size one, such as a single channel, may have been added or removed on the way.
    spread = [place for place in places if place[-1]]
    for axis in (axis for axis in (0, 1) if data.shape[axis] == len(items)):
        rows = np.moveaxis(data, axis, 0)
        rows = rows.squeeze(tuple(a for a in range(1, rows.ndim) if rows.shape[a] == 1))
        for order in (spread, spread[::-1]) if rows.ndim == len(spread) + 1 > 1 else ():
            if all(place[-1] < size for place, size in zip(order, rows.shape[1:])):
                samples = rows[(slice(None), *order)]
                found = [owners.get(_signature(row, data.dtype), set()) for row in samples]
                if 2 * sum(map(bool, found)) >= len(found):
                    # Rows that an augmentation changed belong to the items that no row shows.
                    rest = set(range(len(items))).difference(*found)
                    return [each or rest for each in found]
    return []


def _by_identity(arrays: Sequence[Any], fields: list[Any]) -> list[set[int]]:
    """For a collate function that only lists the items' arrays, and leaves padding to the loop."""
    for field in fields:
        is_column = isinstance(field, (list, tuple)) and len(field) == len(arrays)
        if is_column and {*map(id, field)} == {*map(id, arrays)} - {id(None)}:
            return [{at for at, array in enumerate(arrays) if array is each} for each in field]
    return []


def _values_at(array: Any, places: list[NDArray[Any]]) -> Any:
    if isinstance(array, list):
        # Lists of uneven lengths, such as the times of each word, are no audio.
        with suppress(IndexError, TypeError):
            return [float(tree.get(array, tuple(at))) for at in np.transpose(places).tolist()]
        return []
    return (as_array(array) if isinstance(array, Tensor) else array)[tuple(places)]


def _signature(values: Any, dtype: Any) -> bytes:
    with np.errstate(over="ignore"):
        return np.asarray(values, dtype).tobytes()
