"""Guards PyTorch speech training at run time."""

from .batch.layout import Layout
from .guard import Guard
from .incidents.dumps import replay
from .incidents.quarantine import quarantined
from .incidents.record import GuardError, Incident
from .incidents.suspects import suspects
from .settings import Limits
from .tools.export.check import check_export

__version__ = "0.1.0"

__all__ = [
    "Guard",
    "GuardError",
    "Incident",
    "Layout",
    "Limits",
    "check_export",
    "quarantined",
    "replay",
    "suspects",
]
