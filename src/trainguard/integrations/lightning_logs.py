"""Keeps the values that `training_step` logs for a skipped batch out of Lightning's averages."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.compiling import eager
from ..compat.devices import world_size
from ..device import Flag, to_device_of
from .collected import is_metric, uncollected


class Entry(NamedTuple):
    name: str
    value: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class HeldLogs:
    """Only when the step has returned is it known whether its batch trains."""

    def __init__(self, module: Any, holds_all: bool = False) -> None:
        self._module, self._holds_all = module, holds_all
        self._collected: list[Entry] = []
        self._held: list[Entry] = []
        self._last_good: dict[str, Any] = {}
        # The names that this run of the step has passed on at once, and that earlier runs have.
        self._early: list[str] = []
        self._logged_before: set[str] = set()
        self._log, self._hold = module.log, eager(self._collect)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Only what the last run of a step has logged is released, so nothing counts twice."""
        self._collected, self._log = [], self._module.log
        self._logged_before, self._early = {*self._logged_before, *self._early}, []
        with log_replaced(self._module, self._hold):
            yield
        self._held = self._collected

    def release(self, skipped: Flag) -> None:
        entries, self._held, self._early, self._logged_before = self._held, [], [], set()
        for name, value, args, kwargs in entries:
            if not _is_number(value, kwargs):
                self._log(name, value, *args, **kwargs)
                continue
            if skipped is True and not (kwargs.get("sync_dist") and world_size() > 1):
                continue
            if skipped is not False:
                # Other ranks wait, or the host cannot know, so the last good value is given.
                value = (
                    to_device_of(torch.as_tensor(value), skipped)
                    if isinstance(skipped, Tensor)
                    else torch.as_tensor(value)
                )
                earlier = torch.as_tensor(
                    self._last_good.get(name, value if self._holds_all else 0)
                ).to(value)
                # A mean weighs it by its `batch_size`, and a sum takes it as it is.
                earlier = torch.zeros_like(earlier) if _is_summed(args, kwargs) else earlier
                value = earlier if skipped is True else torch.where(skipped, earlier, value)
                kwargs = (
                    {**kwargs, "batch_size": 0} if skipped is True and len(args) < 10 else kwargs
                )
            self._pass_on(Entry(name, value, args, kwargs))

    def _collect(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if name in self._logged_before:
            self._take_back(name)
        # Ranks reduce their values in the order in which they were first logged.
        if not (self._holds_all or _is_number(value, kwargs)):
            self._log(name, value, *args, **kwargs)
            return
        # The step may go on to change the tensor in place.
        copy = value.detach().clone() if isinstance(value, Tensor) else value
        entry = Entry(name, copy, args, kwargs)
        is_new = not (self._holds_all or name in self._last_good or kwargs.get("sync_dist"))
        if is_new and _is_finite(value):
            # The step may read a new name back from `callback_metrics` at once.
            self._early.append(name)
            self._pass_on(entry)
        else:
            self._collected.append(entry)

    def _take_back(self, name: str) -> None:
        """An earlier run of this step has passed on the name's first value, so it has no other."""
        module = self._module
        self._logged_before.remove(name)
        del self._last_good[name]
        if (result := module.trainer._results.get(f"{module._current_fx_name}.{name}")) is not None:
            result.reset()

    def _pass_on(self, entry: Entry) -> None:
        self._last_good[entry.name] = entry.value
        self._log(entry.name, entry.value, *entry.args, **entry.kwargs)


@contextmanager
def log_replaced(module: Any, log: Callable[..., None]) -> Iterator[None]:
    attributes = vars(module)
    own = attributes.get("log")
    try:
        attributes["log"] = log
        yield
    finally:
        del attributes["log"]
        attributes.update({} if own is None else {"log": own})


def _is_number(value: Any, kwargs: dict[str, Any]) -> bool:
    return isinstance(value, (Tensor, float, int)) and not kwargs.get("enable_graph")


def _is_summed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    reduce_fx = args[4] if args[4:] else kwargs.get("reduce_fx")
    return reduce_fx in ("sum", torch.sum)


def _is_finite(value: Any) -> bool:
    return bool(torch.as_tensor(value).isfinite().all())


def unlogged(module: Any) -> AbstractContextManager[None]:
    """For a trial of a step, of whose values none is released."""
    return HeldLogs(module, holds_all=True).holding()


@contextmanager
def uncounted(module: Any) -> Iterator[None]:
    """What a validation step logs meanwhile weighs nothing, and what it collects is taken back."""
    logs = HeldLogs(module, holds_all=True)
    with uncollected(module.modules()), logs.holding():
        yield
    logs.release(skipped=True)


def untrained(module: Any) -> AbstractContextManager[None]:
    """For a training step that only takes a lost batch's turn.

    Ranks may stack their own lists and gather them, so there only metrics are taken back.
    """
    parts = (part for part in module.modules() if world_size() == 1 or is_metric(part))
    return uncollected(parts)
