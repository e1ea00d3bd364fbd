"""The version of torch, and what differs between versions of Python."""

from __future__ import annotations

from typing import Any

import torch

VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])
TORCH_2 = VERSION >= (2, 0)
ONNX_USES_DYNAMO = VERSION >= (2, 9)
# Before, a `TorchFunctionMode` is shown only the indexes that are lists or tuples.
MODES_SEE_ALL_INDEXES = VERSION >= (2, 0)
# torch's stubs leave out much of what is private.
private_torch: Any = torch


def never() -> bool:
    return False


class KeywordOnly:
    """Stands in for `dataclass(kw_only=True)`, which needs Python 3.10."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if args:
            raise TypeError(f"{cls.__name__} takes keyword arguments only")
        return super().__new__(cls)
