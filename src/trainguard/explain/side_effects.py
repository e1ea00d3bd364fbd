"""Undoes what a rerun does beside computing: to weights, lists, metrics and private generators."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from ..compat.modules import buffers_of, hook_tables
from ..effects import holders
from ..effects.habits import Before, Habits
from ..effects.kinds import is_dense
from ..effects.saved import Saved
from ..effects.saving import save, save_hooks, save_weight
from ..reach import of_other_threads

# A write through `.data` shows only in the values, so up to so many weights are copied to the host.
_MOST_WEIGHTS = 2**28


class SideEffects:
    def __init__(
        self,
        roots: Mapping[Any, Any],
        models: Sequence[nn.Module],
        habits: Habits,
        before: Before | None,
        weights: bool = True,
    ) -> None:
        """The buffers of `models` are the caller's, and `before` is put back for each run."""
        rewound = {path: each.holder for path, each in before.saved.items()} if before else {}
        self._rewound, shared = set(map(id, rewound.values())), of_other_threads()
        walked = (pair for pair in holders.walk(roots) if id(pair[1]) not in self._rewound)
        # To put those of another thread back would undo its work.
        found = [pair for pair in (*rewound.items(), *walked) if id(pair[1]) not in shared]
        modules = [holder for _, holder in found if issubclass(type(holder), nn.Module)]
        every = [save(holder, None, habits.paths.get(path, ())) for path, holder in found]
        own = {module for model in models for module in model.modules()}
        for buffers in (buffers_of(each) for each in modules if each not in own):
            every += (save(each, None) for each in (buffers, *buffers.values()))
        parameters = [p for module in modules for p in module.parameters(False)] if weights else []
        # A function may register a hook at one step, and each run of that step would add another.
        every += map(save_hooks, filter(None, hook_tables(modules, parameters)))
        self._saved = list(filter(None, every))
        self._flags = {each: each.requires_grad for each in parameters}
        self._weights = list(_saved_weights(self._flags))
        self._done: list[Saved] = []
        self._tables = [*self._saved, *(before.saved.values() if before else ())]
        # A run has filled or emptied a cache that another call shares, as a GAN's two turns do.
        self.shares_cache = False

    def undo(self) -> None:
        self.shares_cache |= any(each.has_handed_over() for each in self._tables)
        # A signal handler may have noted its signal in any table.
        is_ending = isinstance(sys.exc_info()[1], (KeyboardInterrupt, SystemExit))
        for each in self._weights if is_ending else (*self._saved, *self._weights):
            each.restore()
        for parameter, flag in self._flags.items():
            if parameter.requires_grad != flag:
                parameter.requires_grad = flag

    def note_first_run(self) -> None:
        """Undoes a trial of the whole call, which has done what the failed first run did."""
        others = (each for each in self._saved if id(each.holder) not in self._rewound)
        changed = [each for each in (*others, *self._weights) if each.changes()]
        # One of many lists, as for each speaker, may have changed in no call that was looked at.
        self._done = [each for each in changed if not each.forget_first_run()]
        self.undo()

    def keep_last_run(self) -> None:
        """What could not be rewound has been done by both runs, and is left done once."""
        for each in self._done:
            each.restore()


def _saved_weights(parameters: Iterable[nn.Parameter]) -> Iterable[Saved]:
    """Frozen ones come first, since a function that changes any most often moves a teacher."""
    room = _MOST_WEIGHTS
    for each in sorted(parameters, key=lambda each: each.requires_grad):
        if type(each) is nn.Parameter and is_dense(each) and each.numel() <= room:
            room -= each.numel()
            yield save_weight(each)
