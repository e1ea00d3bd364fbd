"""Chooses how an object is saved."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..failures import unless_fatal
from .holders import table_of
from .kinds import LARGEST, is_dense
from .lists import SavedEntries
from .saved import Saved
from .tables import SavedHooks, SavedTable
from .values import SavedArray, SavedStream, SavedValues

# A larger table is a lexicon or a manifest.
_LARGEST_TABLE = 10_000


def save(holder: Any, room: int | None, flags: Collection[Any] = ()) -> Saved | None:
    """With the `room` for so many values, it waits for no device and keeps no activation, and so
    suits a clean step. `flags` are the keys that the function has been seen to change.
    """
    return unless_fatal(_save, holder, room, flags)


def _save(holder: Any, room: int | None, flags: Collection[Any]) -> Saved | None:
    kind, is_light, most = type(holder), room is not None, LARGEST if room is None else room
    if issubclass(kind, Tensor):
        is_plain = kind in (Tensor, nn.Parameter) and is_dense(holder) and not holder.requires_grad
        return SavedValues(holder, is_light) if is_plain and holder.numel() <= most else None
    if kind is np.ndarray:
        is_plain = holder.flags.writeable and holder.dtype.kind in "if" and holder.size <= most
        return SavedArray(holder) if is_plain else None
    if kind in (list, deque, set):
        return SavedEntries.of(holder, is_light)
    if issubclass(kind, random.Random):
        is_system = issubclass(kind, random.SystemRandom)
        return None if is_system else SavedStream(holder, holder.getstate, holder.setstate)
    if issubclass(kind, (torch.Generator, np.random.RandomState)):
        return SavedStream(holder, holder.get_state, holder.set_state)
    if issubclass(kind, np.random.Generator):
        place = holder.bit_generator, "state"
        return SavedStream(holder, partial(getattr, *place), partial(setattr, *place))
    table = table_of(holder)
    is_wanted = table is not None and len(table) <= _LARGEST_TABLE
    return SavedTable(holder, table, is_light, flags) if is_wanted else None


def save_weight(parameter: nn.Parameter) -> Saved:
    return SavedValues(parameter, is_light=False)


def save_hooks(table: dict[int, Any]) -> Saved:
    return SavedHooks(table, table, is_light=False, flags=())
