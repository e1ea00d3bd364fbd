"""Finds the objects that a function can get at, by the names in its code."""

from __future__ import annotations

import inspect
import threading
import traceback
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from torch import nn

from .threads import current_frames

_DEEPEST, _MOST_PARTS = 5, 200


def within_reach(function: Any, arguments: Iterable[Any] = ()) -> list[Any]:
    """Its arguments and variables, and those of their attributes that it names."""
    values = list(arguments)
    function = inspect.unwrap(getattr(function, "forward", function))
    if isinstance(function, partial):
        return within_reach(function.func, (*values, *function.args, *function.keywords.values()))
    if inspect.ismethod(function):
        values, function = [*values, function.__self__], function.__func__
    if not inspect.isfunction(function):
        return values
    for cell in function.__closure__ or ():
        # A variable may have no value yet.
        with suppress(ValueError):
            values.append(cell.cell_contents)
    names = names_in(function.__code__)
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    tables = [getattr(each, "__dict__", {}) for each in values if not inspect.ismodule(each)]
    return values + [table[name] for table in tables for name in names if name in table]


def of_other_threads() -> set[int]:
    """The `id` of each object that a function which another thread is running can get at."""
    found: dict[int, Any] = {}
    level: list[Any] = []
    # A frame that held itself would keep its callers, and their graphs, alive.
    tops = current_frames()
    del tops[threading.get_ident()]
    for top in tops.values():
        for frame, _ in traceback.walk_stack(top):
            named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
            level += [*frame.f_locals.values(), *named]
    for _ in range(_DEEPEST):
        new = {id(each): each for each in level if id(each) not in found}
        found.update(new)
        level = [part for each in new.values() for part in _parts(each)]
    return set(found)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, (type, ModuleType, nn.Module)):
        return []
    if inspect.isfunction(value) or inspect.ismethod(value):
        return within_reach(value)
    table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return list(dict.values(table))[:_MOST_PARTS] if isinstance(table, dict) else []


def names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in names_in(each))]
