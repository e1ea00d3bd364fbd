"""`Layout` describes a custom batch. Pickles name this module, so it stays where it is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Union

from ..compat.versions import KeywordOnly
from ..incidents.record import UsageError

Key = Union[str, int, tuple[Union[str, int], ...]]


@dataclass(frozen=True)
class Layout(KeywordOnly):
    """Where a custom batch keeps its fields: a key, index or attribute, or a tuple for a path.

    The batch axis is the first, or the second if `time_axis` is 0. Without `lengths`, rows are
    full width.
    """

    inputs: Key
    lengths: Key | None = None
    targets: Key | None = None
    target_lengths: Key | None = None
    ids: Key | None = None
    time_axis: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.time_axis, int):
            raise UsageError(f"Layout(time_axis={self.time_axis!r}): give the number of an axis.")
