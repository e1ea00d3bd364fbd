"""Whether the inputs of a loaded item or batch hold NaN, inf or values that are far too large."""

from __future__ import annotations

from typing import Any

import torch

from ...layouts import read_view
from ...watch.loader.options import FetchOptions
from ...watch.loader.screen import has_nan, in_range, inputs_in_range


def is_spoilt_array(array: Any, options: FetchOptions) -> bool:
    return array is not None and not in_range(torch.as_tensor(array), options.max_abs)


def is_spoilt_batch(batch: Any, options: FetchOptions) -> bool:
    view = read_view(batch, options.layout)
    if view is None or view.malformed:
        return has_nan(batch, or_inf=True)
    return not inputs_in_range(batch, view, options.max_abs)
