"""Sees the errors that lhotse swallows with `fault_tolerant=True`.

It then drops speech in silence, also if only the noise that a dataset has mixed in fails to load.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...batch.cuts.manifests import parts_of
from ...patching import Patch, SharedPatches

_COLLATION, _TRANSFORMS = "lhotse.dataset.collation", "lhotse.dataset.cut_transforms"


def transforms_cuts(dataset: object) -> bool:
    """Any other dataset reads the sampler's own cuts, and those can simply be read again."""
    kinds = (kind for part in parts_of(dataset) for kind in type(part).__mro__)
    return _COLLATION in sys.modules and any(k.__module__.startswith(_TRANSFORMS) for k in kinds)


@contextmanager
def noting_errors(errors: list[Exception]) -> Iterator[None]:
    """They are those of all threads, since a dataset may read its audio in a pool."""
    user = object()
    try:
        _stand_in.acquire(user, errors)
        yield
    finally:
        _stand_in.release(user)


def _suppress(original: Callable[..., Any], enabled: bool = True) -> Any:
    """lhotse asks for this at each cut, and swallows nothing unless it is `enabled`."""
    return _noting(original(enabled)) if enabled else original(enabled)


@contextmanager
def _noting(suppression: Any) -> Iterator[None]:
    raised = []
    with suppression:
        try:
            yield
        except Exception as error:
            raised.append(error)
            raise
    for errors in list(_stand_in.users.values()) if raised else ():
        errors += raised


@functools.cache
def _patches() -> list[Patch]:
    return [Patch(sys.modules[_COLLATION], "suppress_audio_loading_errors", _suppress)]


_stand_in = SharedPatches(_patches)
