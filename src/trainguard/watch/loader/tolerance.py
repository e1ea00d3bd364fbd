"""Sees the cuts that a lhotse dataset with `fault_tolerant=True` reads after its own transforms.

Such a dataset drops speech in silence if the noise that it has mixed in fails to load.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def may_drop_transformed(dataset: Any) -> bool:
    own = getattr(dataset, "__dict__", {})
    transforms = own.get("cut_transforms")
    is_tolerant = getattr(own.get("input_strategy"), "fault_tolerant", False)
    return bool(is_tolerant and type(transforms) is list and transforms)


@contextmanager
def noting_transformed(dataset: Any, noted: list[Any]) -> Iterator[None]:
    def note(cuts: Any) -> Any:
        noted[:] = cuts
        return cuts

    transforms = dataset.cut_transforms
    dataset.cut_transforms = [*transforms, note]
    try:
        yield
    finally:
        dataset.cut_transforms = transforms
