"""Walks and rebuilds the nested containers that batches and results come in."""

from __future__ import annotations

import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy as shallow_copy
from functools import lru_cache
from typing import Any

from torch import Tensor, nn

Path = tuple[Any, ...]
# Tensors, each with the path that leads to it.
Located = list[tuple[Path, Tensor]]
_ATOMS = (Tensor, str, int, float, type(None))
# The limits of `find_tensors`.
_DEEPEST, _LONGEST = 4, 256


def is_named_instance(value: object, *names: str) -> bool:
    """As `isinstance`, for a class that is not imported, or that recipes carry a copy of."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def is_lhotse(value: object) -> bool:
    return type(value).__module__.startswith("lhotse.")


def is_cut(value: object) -> bool:
    return is_lhotse(value) and hasattr(value, "supervisions")


def are_cuts(values: Sequence[Any]) -> bool:
    """One of each type is looked at."""
    return all(map(is_cut, dict(zip(map(type, values), values)).values()))


def is_cut_set(value: object) -> bool:
    return is_lhotse(value) and hasattr(value, "from_cuts")


def is_lazy(node: object) -> bool:
    """Such a mapping, as a Hydra configuration, may run code for each entry that is read."""
    return isinstance(node, Mapping) and not isinstance(node, (dict, UserDict))


def children(node: Any, root: bool = False) -> Iterable[tuple[Any, Any]] | None:
    """Keys and values of a container. A plain object counts as one only at the root."""
    if isinstance(node, _ATOMS):
        return None
    if isinstance(node, (list, tuple)):
        return enumerate(node)
    if isinstance(node, (dict, Mapping)):
        return node.items()
    if is_lhotse(node) or isinstance(node, (type, nn.Module)):
        return None
    if dataclasses.is_dataclass(node):
        return [(spec.name, getattr(node, spec.name, None)) for spec in dataclasses.fields(node)]
    return vars(node).items() if root and hasattr(node, "__dict__") else None


def leaves(node: Any, root: bool = True) -> list[Any]:
    items = children(node, root)
    if items is None:
        return [node]
    found = []
    for _, child in items:
        if isinstance(child, _ATOMS):
            found.append(child)
        else:
            found += leaves(child, root=False)
    return found


def tensors(node: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(node) if isinstance(leaf, Tensor)]


def find_tensors(node: Any, path: Path = (), root: bool = True) -> Located:
    """The tensors near the top of `node`, with their paths, at a cost that suits every step.

    It passes over long containers and lists of plain values, such as a vocabulary.
    """
    found, todo = [], [(path, node, root, _DEEPEST)]
    while todo:
        path, node, root, depth = todo.pop()
        kind = type(node)
        if isinstance(node, Tensor):
            found.append((path, node))
        elif depth and not (isinstance(node, (dict, list, tuple)) and len(node) > _LONGEST):
            if kind is dict or kind is tuple or kind is list:
                items = node.items() if kind is dict else enumerate(node)
                if kind is not dict and not any(map(_may_hold_tensor, set(map(type, node)))):
                    continue
            else:
                items = () if not root and is_lazy(node) else children(node, root) or ()
            for key, child in reversed(list(items)):
                if _may_hold_tensor(type(child)):
                    todo.append(((*path, key), child, False, depth - 1))
    return found


def _has_no_children(kind: type) -> bool:
    """Whether values of this type have no `children` below the root, as texts and cuts do."""
    if issubclass(kind, (list, tuple, Mapping)):
        return False
    is_opaque = kind.__module__.startswith("lhotse.") or issubclass(kind, (type, nn.Module))
    return is_opaque or not dataclasses.is_dataclass(kind)


_is_leaf: Callable[[type], bool] = lru_cache(maxsize=1024)(_has_no_children)
_may_hold_tensor: Callable[[type], bool] = lru_cache(maxsize=1024)(
    lambda kind: issubclass(kind, Tensor) or not _is_leaf(kind)
)


def is_on_host(node: Any) -> bool:
    return not [tensor for _, tensor in find_tensors(node) if not tensor.is_cpu]


def get(node: Any, path: Path) -> Any:
    for key in path:
        is_item = isinstance(key, int) or isinstance(node, (dict, Mapping))
        node = node[key] if is_item else getattr(node, key)
    return node


def with_children(node: Any, changes: Mapping[Any, Any]) -> Any:
    """A container of the same type with some values replaced. `node` is left as it is."""
    if isinstance(node, (list, tuple)):
        values = [changes.get(index, value) for index, value in enumerate(node)]
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if isinstance(node, (dict, UserDict)):
        mapping = shallow_copy(node)
        for key, value in changes.items():
            mapping[key] = value
        return mapping
    if isinstance(node, Mapping):
        # Copying a custom mapping could share its inner dict with the caller's.
        kind: Any = type(node)
        try:
            return kind({**node, **changes})
        except TypeError:
            return kind(**{**node, **changes})
    result = shallow_copy(node)
    for key, value in changes.items():
        object.__setattr__(result, key, value)
    return result


def with_value(node: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    key = path[0]
    if isinstance(node, (list, tuple)):
        fields = getattr(node, "_fields", ())
        key = fields.index(key) if isinstance(key, str) else key % len(node)
    return with_children(node, {key: with_value(get(node, (key,)), path[1:], value)})


def map_tensors(node: Any, change: Callable[[Tensor], Tensor], root: bool = True) -> Any:
    """A copy of every container, with each tensor passed through `change`."""
    if isinstance(node, Tensor):
        return change(node)
    items = children(node, root)
    if items is None:
        return node
    return with_children(
        node, {k: map_tensors(v, change, False) for k, v in items if not isinstance(v, str)}
    )


def copy(node: Any, root: bool = True) -> Any:
    """New containers around the same tensors."""
    kind = type(node)
    if (kind is tuple or kind is list) and all(map(_is_leaf, set(map(type, node)))):
        return kind(node)
    changes = {}
    items = node.items() if kind is dict else children(node, root)
    for key, value in items or ():
        if type(value) is list and all(map(_is_leaf, set(map(type, value)))):
            changes[key] = value.copy()
        elif not _is_leaf(type(value)):
            changes[key] = copy(value, False)
    if kind is dict:
        return {**node, **changes}
    return node if items is None else with_children(node, changes)


def clone(node: Any) -> Any:
    return map_tensors(node, lambda tensor: pinned_like(tensor.clone(), tensor))


def pinned_like(new: Tensor, old: Tensor) -> Tensor:
    return new.pin_memory() if old.is_pinned() else new
