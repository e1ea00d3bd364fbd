"""`Trainer(callbacks=[GuardCallback()])` guards a run of `lightning.pytorch`, and so of NeMo."""

from lightning.pytorch import Callback

from .lightning_callback import Guarding


class GuardCallback(Guarding, Callback):
    """Guards the module, its loaders, steps and optimizers in `fit`, `validate` and `test`.

    Give it a `Guard`, or `Guard`'s keyword arguments. The guard is in `.guard`. `exclude` is as in
    `guard.loader`.
    """


launch = GuardCallback.launch
