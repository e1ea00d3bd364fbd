"""Lists the back ends, whose stand-ins are in place only while a guarded loss runs."""

from __future__ import annotations

import functools
import importlib
import sys

from ..incidents.log import logger
from ..patching import Patch, SharedPatches

# Each pair is a library's module that must be imported already, and the back end for it.
_BACK_ENDS = (
    ("torch", "torch_ctc"),
    ("torchaudio.transforms", "torchaudio_rnnt"),
    ("k2", "k2_ctc"),
    ("k2", "k2_rnnt"),
)


def _of_imported_libraries() -> list[Patch]:
    imported = (back_end for library, back_end in _BACK_ENDS if library in sys.modules)
    return [patch for back_end in imported for patch in _patches(back_end)]


stand_ins = SharedPatches(_of_imported_libraries)


@functools.cache
def _patches(back_end: str) -> list[Patch]:
    try:
        patches: list[Patch] = importlib.import_module(
            f"{__package__}.backends.{back_end}"
        ).patches()
        for patch in patches:
            patch.install()
            patch.remove()
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        logger.warning(
            "trainguard does not know this version of %s, and checks its loss only for NaN: %r",
            back_end.split("_")[0],
            error,
        )
        return []
    return patches
