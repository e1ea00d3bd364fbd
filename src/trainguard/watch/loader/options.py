"""What a loader's workers are told at the start of a pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ...batch.items.matching import RowOrder
from ...batch.items.names import ItemNames
from ...batch.layout import Layout
from .exclusion import Excluded


class FetchOptions(NamedTuple):
    max_abs: float
    # The dataset's error will be raised again, so it must keep its own traceback.
    raises: bool
    # A batch with non-finite noise is loaded again with other noise.
    redraws_noise: bool
    # The files of the noise that has been at fault in this run.
    bad_noise: frozenset[str]
    exclude: Excluded
    # The digests that evidence is compared with.
    setup: Mapping[str, str]
    # How many `cuts.repeat` have marked each cut's id.
    repeats: int
    names: ItemNames
    layout: Layout | None
    # Each worker learns on its own copy.
    row_order: RowOrder
