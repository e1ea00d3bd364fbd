"""Notices that a module or a buffer was added to a model, or replaced, without walking it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from ...compat.modules import buffers_of, children_of


class Structure:
    """The tables in which a model keeps its modules and buffers, and what they held.

    It holds every submodule, and one of them may refer to the model. So the model owns it, as its
    hook on `load_state_dict`, and the guard refers to it weakly.
    """

    def __init__(self, on_load: Callable[[], None]) -> None:
        self._on_load = on_load
        self._empty: list[dict[str, Any]] = []
        self._children: list[dict[str, Any]] = []
        self._buffers: list[dict[str, Any]] = []
        self._were: tuple[list[dict[str, Any]], list[tuple[str, ...]]] = [], []

    def __call__(self, model: nn.Module, keys: object) -> None:
        self._on_load()

    def note(self, model: nn.Module) -> None:
        # TorchScript keeps no such tables, and its modules cannot change.
        children, buffers = (
            [table for table in map(table_of, model.modules()) if isinstance(table, dict)]
            for table_of in (children_of, buffers_of)
        )
        self._empty = [table for table in (*children, *buffers) if not table]
        self._children, self._buffers = list(filter(None, children)), list(filter(None, buffers))
        self._were = list(map(dict, self._children)), list(map(tuple, self._buffers))

    def has_changed(self) -> bool:
        """A buffer that is replaced under its own name shows by its address, where that matters."""
        children, names = self._were
        return (
            any(self._empty) or self._children != children or [*map(tuple, self._buffers)] != names
        )
