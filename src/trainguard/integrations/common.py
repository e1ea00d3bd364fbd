"""What the integrations share."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..device import Flag, to_device_of
from ..guard import Guard

_GUARDED = "_trainguard"


def guard_from(guard: Guard | None, arguments: Mapping[str, Any]) -> Guard:
    if guard is None:
        return Guard(**arguments)
    guard.configure(**arguments)
    return guard


def wrap_methods(trainer: object, hooks: object, *names: str) -> None:
    """A call of each method goes to the hook of the same name, which is given the method first."""
    for name in names:
        plain = getattr(trainer, name)
        vars(trainer)[name] = functools.wraps(plain)(functools.partial(getattr(hooks, name), plain))
    vars(trainer)[_GUARDED] = True


def is_wrapped(trainer: object) -> bool:
    return _GUARDED in vars(trainer)


class MeanLoss:
    """For a trainer that averages the losses it is given: makes that the mean of the good ones.

    A skipped batch counts as the mean of the others. That mean moves with each later loss, so
    each loss is given with the change added. With no skipped batch it is given as it is.
    """

    def __init__(self) -> None:
        self._latest: Any = 0.0
        self.restart()

    def restart(self, state: Sequence[float] = ()) -> None:
        """With an earlier `state`, it goes on with that mean."""
        sums: Any = state or (0.0, 0, 0, 0.0)
        self._total, self._good, self._skipped, self._added = sums

    def state(self) -> list[float]:
        return [float(self._total), int(self._good), int(self._skipped), float(self._added)]

    @property
    def is_empty(self) -> bool:
        """Whether every batch since the restart was skipped. With sync=False it reads a number."""
        return bool(self._skipped) and not self._good

    def corrected(self, loss: Tensor, skipped: Flag) -> Tensor:
        value = loss.detach().float()
        if skipped is False:
            self._total, self._good, self._latest = self._total + value, self._good + 1, value
            if type(self._skipped) is int and not self._skipped:
                return loss
        else:
            flag = to_device_of(torch.as_tensor(skipped), value)
            self._total, self._good = self._total + value.masked_fill(flag, 0), self._good + ~flag
            self._skipped = self._skipped + flag.long()
            self._latest = torch.where(flag, self._latest + torch.zeros_like(value), value)
            loss = loss.masked_fill(flag, 0)
        good = to_device_of(torch.as_tensor(self._good), value)
        # Until a good batch comes, the last one before the restart stands for the others.
        mean = torch.where(good > 0, self._total / good, self._latest)
        earlier, self._added = self._added, mean * self._skipped
        return loss + (self._added - earlier).to(loss.dtype)  # type: ignore[no-any-return]
