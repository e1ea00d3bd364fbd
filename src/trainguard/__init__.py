"""Guards PyTorch speech training at run time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batch.layout import Layout as Layout
    from .guard import Guard as Guard
    from .incidents.dumps import replay as replay
    from .incidents.quarantine import quarantined as quarantined
    from .incidents.record import GuardError as GuardError
    from .incidents.record import Incident as Incident
    from .incidents.suspects import suspects as suspects
    from .settings import Limits as Limits
    from .tools.export.check import check_export as check_export

__version__ = "0.3.0"

# Each name is imported when it is first used. So under `trainguard run` the script is the first to
# import torch, and the environment variables that it sets before that still take effect.
_MODULES = {
    "Guard": "guard",
    "GuardError": "incidents.record",
    "Incident": "incidents.record",
    "Layout": "batch.layout",
    "Limits": "settings",
    "check_export": "tools.export.check",
    "quarantined": "incidents.quarantine",
    "replay": "incidents.dumps",
    "suspects": "incidents.suspects",
}
__all__ = list(_MODULES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return globals()[name]
