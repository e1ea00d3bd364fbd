"""Learns in a run's first steps whether training gathers rows from all ranks.

Such a gather fails on batches of two sizes, so from then on no rank drops a row alone.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor

from ...compat.devices import world_size
from ...parallel import collectives
from ..loader.batches import BatchGuard
from .call import Call

# FSDP gathers for each layer, so the later steps are spared the stand-in.
_WATCHED_CALLS = 2


class GatherWatch:
    def __init__(self, batches: BatchGuard) -> None:
        self._batches = batches
        self.is_over = False
        # The training calls so far, and the rows of the latest call if it trains.
        self._calls = self._rows = 0
        self.in_training_call = False

    def enter(self, call: Call) -> None:
        training = self.in_training_call = call.expected.training
        self._calls += training
        self._rows = training and (len(call.batches[0].utterances) or call.batches[0].info.size)
        if self._calls > _WATCHED_CALLS or (training and world_size() == 1):
            self.close()
        elif training:
            collectives.gathers.acquire(id(self), weakref.WeakMethod(self._note))

    def close(self) -> None:
        self.is_over = True
        collectives.gathers.release(id(self))

    def _note(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            # SyncBatchNorm and FSDP gather vectors, whose size does not follow the rows.
            is_of_rows = self._rows > 1 and tensor.shape[:1] == (self._rows,)
            if is_of_rows or (self.in_training_call and tensor.dim() > 1):
                self._batches.trains_on_gathered = True
