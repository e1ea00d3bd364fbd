"""Lets only the last run of a step count in Lightning's logs, and a skipped step not at all.

A value is logged at once, since the step may read it back, and is taken back where it must be.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.compiling import eager
from ..compat.devices import world_size
from ..device import Flag, to_device_of

# Lightning assigns new values to these, and changes none in place.
_SHOWN, _RESET = "_forward_cache", "has_reset"
_STATE = ("value", "cumulated_batch_size", _SHOWN, _RESET)
# The arguments of `log` that follow the value.
_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist")


class LoggedLoss(dict[str, Any]):
    """It shows the guard the loss of an evaluation step that has returned nothing."""


class Entry(NamedTuple):
    name: str
    value: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def option(self, name: str) -> Any:
        return {**dict(zip(_OPTIONS, self.args)), **self.kwargs}.get(name)

    def copied(self) -> Entry:
        """The step may go on to change its tensor in place."""
        if not isinstance(value := self.value, Tensor):
            return self
        return self._replace(
            value=(value if self.option("enable_graph") else value.detach()).clone()
        )


class StepLogs:
    """There is one for each batch, over all runs of its step."""

    def __init__(self, module: Any, training: bool) -> None:
        self._module, self._results, self._log = module, module.trainer._results, module.log
        self._training, self._has_run, self._is_stand_in = training, False, False
        self._before = {
            key: {name: getattr(each, name) for name in _STATE if hasattr(each, name)}
            for key, each in self._results.items()
        }
        # What `finish` is to log.
        self._waiting: list[Entry] = []
        self._is_rescored = False

    def run(self, step: Callable[[], Any], is_stand_in: bool) -> Any:
        """A stand-in logs too, since the other ranks may wait for its collectives."""
        if self._has_run:
            self._take_back()
        self._has_run, self._is_stand_in, self._waiting = True, is_stand_in, []

        def use(entry: Entry) -> None:
            if self._is_reduced_at_once(entry):
                # A collective cannot be taken back, so it waits for the step's last run.
                self._waiting.append(entry.copied())
            else:
                self._log(entry.name, entry.value, *entry.args, **entry.kwargs)

        return self._run(step, use)

    def trial(self, step: Callable[[], Any], is_rescoring: bool) -> Any:
        """It logs nothing. If it `is_rescoring`, `finish` puts its values in the others' place."""
        if not is_rescoring:
            return self._run(step, id)
        entries: list[Entry] = []
        result = self._run(step, lambda entry: entries.append(entry.copied()))
        self._waiting, self._is_rescored = entries, True
        return result

    def finish(self, result: Any, skipped: Flag = False) -> Any:
        skipped = self._is_stand_in or skipped
        if self._is_rescored:
            self._take_back()
        for entry in self._waiting:
            value = entry.value if skipped is False else self._for_other_ranks(entry, skipped)
            self._log(entry.name, value, *entry.args, **entry.kwargs)
        if skipped is not False:
            self._leave_out(skipped)
        return None if isinstance(result, LoggedLoss) else result

    def _run(self, step: Callable[[], Any], use: Callable[[Entry], object]) -> Any:
        losses: list[Tensor] = []

        def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            use(entry := Entry(name, value, args, kwargs))
            is_loss = isinstance(value, Tensor) and "loss" in name.lower()
            if is_loss and not (self._training or losses):
                losses.append(entry.copied().value)

        attributes = vars(self._module)
        own = attributes.get("log")
        try:
            attributes["log"] = eager(log)
            result = step()
        finally:
            del attributes["log"]
            attributes.update({} if own is None else {"log": own})
        return LoggedLoss(loss=losses[0]) if result is None and losses else result

    def _is_reduced_at_once(self, entry: Entry) -> bool:
        if world_size() == 1 or not isinstance(entry.value, (Tensor, float, int)):
            return False
        on_step = entry.option("on_step")
        is_wanted = self._training if on_step is None else on_step
        return bool(is_wanted and entry.option("sync_dist"))

    def _for_other_ranks(self, entry: Entry, skipped: Flag) -> Any:
        """A skipped step adds nothing to a sum, and the last good value to anything else."""
        value = torch.as_tensor(entry.value)
        value = to_device_of(value, skipped) if isinstance(skipped, Tensor) else value
        shown = (old.get(_SHOWN) for each, old in self._pairs() if each.meta.name == entry.name)
        earlier = next((each for each in shown if each is not None), value)
        if entry.option("reduce_fx") in ("sum", torch.sum):
            earlier = torch.zeros_like(value)
        return _either(skipped, earlier, value)

    def _pairs(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Each of Lightning's results, with the state that it had before this batch."""
        for key, each in self._results.items():
            if key not in self._before:
                # Lightning reduces its count in place, which must not reach the defaults.
                fresh = {name: value.clone() for name, value in each._defaults.items()}
                self._before[key] = {**fresh, _RESET: True}
            yield each, self._before[key]

    def _take_back(self) -> None:
        for each, old in self._pairs():
            for name, value in _own_state(each, old):
                setattr(each, name, value)

    def _leave_out(self, skipped: Flag) -> None:
        for each, old in self._pairs():
            # A name must be there for a callback to read, and for the other ranks to reduce.
            is_first = each.meta.on_step and old.get(_SHOWN) is None
            is_awaited = each.meta.sync.should and world_size() > 1
            for name, value in _own_state(each, old):
                if name == _RESET:
                    is_gone = skipped is True and not (is_first or is_awaited)
                    each.has_reset = each.has_reset or (is_gone and value)
                elif name != _SHOWN or not (is_first or is_awaited):
                    setattr(each, name, _either(skipped, value, getattr(each, name)))


def _own_state(result: Any, old: dict[str, Any]) -> list[tuple[str, Any]]:
    """A metric that is an object belongs to the module, and is put back with that."""
    return [pair for pair in old.items() if result.is_tensor or pair[0] == _SHOWN]


def _either(skipped: Flag, old: Any, new: Any) -> Any:
    if old is new or not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return old if skipped is True else new
    old = old.to(new, non_blocking=True)
    return torch.where(to_device_of(skipped, new), old, new) if isinstance(skipped, Tensor) else old
