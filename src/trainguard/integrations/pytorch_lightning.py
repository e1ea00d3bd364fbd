"""The callback for the `pytorch_lightning` package, which refuses one of `lightning.pytorch`."""

from pytorch_lightning import Callback

from .lightning_callback import Guarding


class GuardCallback(Guarding, Callback):
    """As `trainguard.integrations.lightning.GuardCallback`."""


launch = GuardCallback.launch
