"""Hands each trainer that the script starts to the integration for its library."""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType
from typing import Any, NamedTuple

from .imports import after_import


class _Entry(NamedTuple):
    module: str
    kind: str
    methods: tuple[str, ...]
    # Its `launch(run, method, trainer, ...)` is called in place of each method.
    integration: str


_STAGES = "fit", "validate", "test"
_ENTRIES = (
    _Entry("transformers.trainer", "Trainer", ("train", "evaluate", "predict"), "huggingface"),
    _Entry("lightning.pytorch.trainer.trainer", "Trainer", _STAGES, "lightning"),
    _Entry("pytorch_lightning.trainer.trainer", "Trainer", _STAGES, "pytorch_lightning"),
    _Entry("speechbrain.core", "Brain", ("fit", "evaluate"), "speechbrain"),
    _Entry("espnet2.train.trainer", "Trainer", ("run",), "espnet"),
)


def watch() -> None:
    for entry in _ENTRIES:
        after_import(entry.module, functools.partial(_stand_in, entry))


def are_imported() -> bool:
    return any(entry.module in sys.modules for entry in _ENTRIES)


def _stand_in(entry: _Entry, module: ModuleType) -> None:
    from .run import this_run

    # This refuses a wrong option now, and not after the script has prepared its data.
    this_run()
    kind = getattr(module, entry.kind)
    for name in entry.methods:
        own = vars(kind)[name]
        launched = _launched(entry, getattr(own, "__func__", own))
        setattr(kind, name, classmethod(launched) if isinstance(own, classmethod) else launched)


def _launched(entry: _Entry, method: Any) -> Any:
    from .run import this_run

    @functools.wraps(method)
    def launched(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        integration = importlib.import_module(f"..{entry.integration}", __package__)
        return integration.launch(this_run(), method, trainer, *args, **kwargs)

    return launched
