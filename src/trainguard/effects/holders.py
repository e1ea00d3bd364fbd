"""Finds the objects in which a function can keep state, each with the path that leads to it."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Generator, Tensor, nn
from torch.optim import Optimizer

from ..compat.modules import (
    buffers_of,
    hooks_of,
    is_module_table,
    is_wrapper,
    own_parameters,
    swaps_parameters,
    unwrap,
)
from ..compat.optimizers import LRScheduler
from ..failures import unless_fatal
from ..reach import names_in

Path = tuple[Any, ...]
# As in `run.state.meters["train"]["ctc"].values`. A wider table is a lexicon or a manifest.
_DEEPEST, _WIDEST, _MOST = 7, 200, 50_000
# Other threads change the objects of these libraries, or they stand for what cannot be undone.
_CLOSED = frozenset(
    [
        *("trainguard", "torch", "logging", "threading", "queue", "multiprocessing", "concurrent"),
        *("_io", "tqdm", "tensorboard", "tensorboardX", "wandb", "accelerate"),
    ]
)
# A trainer's own state is left alone, but it leads to the user's callbacks and schedulers.
_ON_THE_WAY = frozenset(["lightning", "pytorch_lightning"])
_OF_A_TRAINER = (
    "callbacks",
    "_accelerator_connector",
    "strategy",
    "lr_scheduler_configs",
    "scheduler",
)
_OPEN = Tensor, Generator, nn.Module, Optimizer, LRScheduler
_NO_STATE = int, float, str, bytes, bool, type(None)
_by_class: Callable[[Callable[[type], Any]], Callable[[type], Any]] = lru_cache(maxsize=1024)
# The guard's own code is no user's either, even if it runs from a checkout.
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    # An environment may also see the packages of the system, of the user or of another one.
    *(each for each in sys.path if os.path.basename(each) in ("site-packages", "dist-packages")),
    _OWN,
)


def walk(roots: Mapping[Any, Any]) -> Iterator[tuple[Path, Any]]:
    """Each object comes once, by its shortest path. The depth begins anew at torch's objects."""
    seen: dict[int, Any] = {}
    waiting: deque[tuple[Path, Any, int]] = deque(
        ((key,), value, 0) for key, value in roots.items()
    )
    while waiting and len(seen) < _MOST:
        path, value, depth = waiting.popleft()
        if type(value) in _NO_STATE or id(value) in seen or not _is_open(type(value)):
            continue
        seen[id(value)] = value
        yield path, value
        if issubclass(type(value), _OPEN):
            depth = 0
        if depth < _DEEPEST and not issubclass(type(value), Tensor):
            waiting += (
                ((*path, key), part, depth + 1) for key, part in _known_parts(value).items()
            )


def at(roots: Mapping[Any, Any], path: Path, known: dict[Path, Mapping[Any, Any]]) -> Any:
    """What the path leads to now, or `None`. `known` saves work where paths begin alike."""
    value = roots.get(path[0])
    for length, key in enumerate(path[1:], 1):
        if path[:length] not in known:
            known[path[:length]] = _known_parts(value)
        value = known[path[:length]].get(key)
    return value


def table_of(value: Any) -> MutableMapping[Any, Any] | None:
    """Its entries, attributes or variables. A library's own code and classes have none."""
    kind = type(value)
    if issubclass(kind, dict):
        return value  # type: ignore[no-any-return]
    if kind is FunctionType:
        return _Variables(value) if _is_users(value.__code__.co_filename) else None
    if issubclass(kind, type):
        names = (name for name in vars(value) if not name.startswith("__"))
        return _Attributes(value, list(names)) if _is_users_class(value) else None
    if issubclass(kind, ModuleType):
        return vars(value) if _is_users(vars(value).get("__file__")) else None
    if issubclass(kind, (Tensor, Optimizer, MethodType, partial)) or is_wrapper(kind):
        return None
    if _library_of(kind) in _ON_THE_WAY:
        return None
    if slots := _slots_of(kind):
        return _Attributes(value, [*slots, *getattr(value, "__dict__", ())])
    # `getattr` would ask a class's own `__getattr__`, which may do anything.
    with suppress(AttributeError, TypeError):
        own = object.__getattribute__(value, "__dict__")
        return own if type(own) is dict else None
    return None


def is_metric(value: Any) -> bool:
    """torchmetrics lists the states of a metric in this attribute, and adds to them in place."""
    return isinstance(value, nn.Module) and "_defaults" in vars(value)


def is_record(value: Any) -> bool:
    """An object of one of the user's own plain classes, such as a meter."""
    kind = type(value)
    return _is_users_class(kind) and not issubclass(kind, (dict, *_OPEN))


def _known_parts(value: Any) -> dict[Any, Any]:
    """An object that raises when it is looked into is left alone."""
    return unless_fatal(_parts, value) or {}


def _parts(value: Any) -> dict[Any, Any]:
    kind, table = type(value), table_of(value)
    if issubclass(kind, nn.Module):
        return _parts_of_module(value, table or {})
    if kind in (list, tuple):
        return first_entries(value)
    if kind is MethodType:
        return {"__self__": value.__self__, "__func__": value.__func__}
    if issubclass(kind, partial):
        return {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    if issubclass(kind, Optimizer):
        # A scheduler that the function steps writes the learning rates.
        return {"param_groups": value.param_groups}
    parts = first_entries(table) if table is not None else {}
    if kind is FunctionType:
        if is_own := value.__code__.co_filename.startswith(_OWN):
            # An integration's wrapper leads to the user's own methods.
            parts = entries_of(_Variables(value, with_globals=False))
        parts["__wrapped__"] = vars(value).get("__wrapped__")
        # The name of a decorated function is that of its wrapper, which so gets its attributes.
        parts["__dict__"] = vars(value) if is_own or table is not None else None
    elif _library_of(kind) in _ON_THE_WAY:
        own = getattr(value, "__dict__", {})
        parts = {name: own[name] for name in _OF_A_TRAINER if name in own}
    elif issubclass(kind, type):
        parts["__bases__"] = value.__bases__ if table is not None else ()
    elif _is_users_class(kind):
        parts["__class__"] = kind
    return parts


def _parts_of_module(module: nn.Module, table: Mapping[str, Any]) -> dict[Any, Any]:
    if (inner := unwrap(module)) is not module:
        # DDP's own attributes follow its collectives, which cannot be undone.
        return {"module": inner}
    parts = {name: each for name, each in table.items() if not is_module_table(name)}
    parts.update(module.named_children())
    parts.update(enumerate(hooks_of(module)))  # type: ignore[arg-type]
    if "running_var" not in buffers_of(module):
        parts.update(module.named_buffers(recurse=False))
    # A codebook may be a parameter that no optimizer trains.
    parts.update(
        pair for pair in module.named_parameters(recurse=False) if not pair[1].requires_grad
    )
    # It may also be made anew in each pass. Under FSDP the parameters are swapped by design.
    if own_parameters(module) and not swaps_parameters(module):
        parts["_parameters"] = own_parameters(module)
    return {**parts, "__class__": type(module)} if _is_users_class(type(module)) else parts


def first_entries(table: Any) -> dict[Any, Any]:
    """Those of a list, a tuple or a table that are looked at."""
    pairs = enumerate(table) if type(table) in (list, tuple) else entries_of(table).items()
    return dict(islice(pairs, _WIDEST))


def entries_of(table: Mapping[Any, Any]) -> dict[Any, Any]:
    """A subclass of `dict` may compute its values, and so is read as a plain one."""
    return dict(dict.items(table)) if isinstance(table, dict) else dict(table)


@_by_class
def _is_open(kind: type) -> bool:
    return issubclass(kind, _OPEN) or _library_of(kind) not in _CLOSED


def _library_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_users(file: object) -> bool:
    return isinstance(file, str) and not file.startswith((*_INSTALLED, "<frozen"))


@_by_class
def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    is_script = module is None or module.__name__ == "__main__"
    return _is_open(kind) and (is_script or _is_users(getattr(module, "__file__", None)))


@_by_class
def _slots_of(kind: type) -> list[str]:
    bases = filter(_is_users_class, kind.__mro__)
    pairs = (pair for base in bases for pair in vars(base).items())
    return [name for name, each in pairs if type(each) is MemberDescriptorType]


class _Attributes(MutableMapping[str, Any]):
    """Those of a class, or of an object with slots."""

    def __init__(self, owner: Any, names: list[str]) -> None:
        self._owner, self._names = owner, names

    def __getitem__(self, name: str) -> Any:
        owner = self._owner
        return (
            vars(owner)[name] if isinstance(owner, type) else object.__getattribute__(owner, name)
        )

    def __setitem__(self, name: str, value: Any) -> None:
        (type if isinstance(self._owner, type) else object).__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        for name in self._names:
            # A slot may have no value yet.
            with suppress(AttributeError, KeyError):
                self[name]
                yield name

    def __len__(self) -> int:
        return len(list(iter(self)))


class _Variables(MutableMapping[str, Any]):
    """A function's `nonlocal` variables, and the globals that it names."""

    def __init__(self, function: FunctionType, with_globals: bool = True) -> None:
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        self._globals = function.__globals__
        self._names = names_in(function.__code__) if with_globals else []

    def __getitem__(self, name: str) -> Any:
        return self._cells[name].cell_contents if name in self._cells else self._globals[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._cells:
            del self._cells[name].cell_contents
        else:
            del self._globals[name]

    def __iter__(self) -> Iterator[str]:
        for name in dict.fromkeys([*self._cells, *self._names]):
            # A variable may have no value yet.
            with suppress(ValueError, KeyError):
                self[name]
                yield name

    def __len__(self) -> int:
        return len(list(iter(self)))
