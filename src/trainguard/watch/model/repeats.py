"""Learns which shape checks only repeat an earlier layer's, so that their hooks can come off."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

_CALLS = 16


class Repeats:
    """A module repeats another if it has the same place in its layer, and the same arguments."""

    def __init__(self) -> None:
        self._calls, self.is_learning = 0, True
        self._in_call: set[object] = set()
        # For each module that has run: whether an earlier one had its arguments every time.
        self._repeats: dict[str, bool] = {}

    def note(
        self, name: str, module: object, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        values = (*args, *kwargs.values())
        shapes = [v.shape if isinstance(v, Tensor) and not v.is_nested else None for v in values]
        # Self-attention is given one tensor three times, and cross-attention is not.
        places = [[id(each) for each in values].index(id(value)) for value in values]
        call = re.sub(r"\d+", "", name), type(module), *kwargs, *shapes, *places
        self._repeats[name] = self._repeats.get(name, True) and call in self._in_call
        self._in_call.add(call)

    def end_call(self) -> set[str]:
        """The names of the modules that need no check, when that has just become known."""
        if not self._in_call:
            return set()
        self._calls, self._in_call = self._calls + 1, set()
        self.is_learning = self._calls < _CALLS
        return set() if self.is_learning else {n for n, repeats in self._repeats.items() if repeats}
