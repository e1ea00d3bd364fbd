"""Keeps a trial from writing to logs, progress bars and TensorBoard, which cannot be taken back."""

from __future__ import annotations

import io
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..patching import Patch, SharedPatches

# Each is a module that must be imported already, a class in it or none, and its functions.
_OUTLETS = (
    ("builtins", "", ["print"]),
    ("logging", "Logger", ["handle"]),
    ("tqdm.std", "tqdm", ["update", "set_postfix", "set_description"]),
    ("torch.utils.tensorboard.writer", "FileWriter", ["add_event"]),
    ("tensorboardX.writer", "FileWriter", ["add_event"]),
    ("wandb", "", ["log"]),
)


def _quiet(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_muted = threading.get_ident() in list(_patches.users.values())
    # A function may print into a string of its own.
    if is_muted and not isinstance(kwargs.get("file"), io.StringIO):
        return None
    return original(*args, **kwargs)


def _of_imported_libraries() -> Iterator[Patch]:
    for module, kind, names in _OUTLETS:
        owner = getattr(sys.modules.get(module), kind, None) if kind else sys.modules.get(module)
        yield from (Patch(owner, name, _quiet) for name in names if hasattr(owner, name))


_patches = SharedPatches(_of_imported_libraries)


@contextmanager
def muted() -> Iterator[None]:
    """Other threads go on writing."""
    user = object()
    try:
        _patches.acquire(user, threading.get_ident())
        yield
    finally:
        _patches.release(user)
