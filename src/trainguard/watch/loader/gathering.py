"""Learns in a run's first steps whether training gathers rows from all ranks.

Such a gather fails on batches of two sizes, so from then on no rank drops a row alone.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor

from ...callers import is_within
from ...compat.devices import world_size
from ...parallel import collectives

# FSDP gathers for each layer, so the later steps are spared the stand-in. A trainer may load
# all the batches of a step before its first call.
_WATCHED = 64
# These gather shards of weights or statistics, which may be as long as the batch by chance.
_GATHER_NO_ROWS = (
    "deepspeed.runtime.zero.partition_parameters",
    "torch.distributed.fsdp._flat_param",
    "torch.distributed.fsdp._fully_shard._fsdp_collectives",
    "torch.nn.modules._functions",
)


class GatherWatch:
    def __init__(self) -> None:
        # As a contrastive loss does, or a metric in the loop.
        self.trains_on_gathered = False
        self.is_over = self.in_training_call = False
        # The training batches and calls so far, and the rows of the latest batch if it trains.
        self._noted = self._rows = 0

    def note_batch(self, training: bool, rows: int) -> None:
        self._rows, self._noted = rows if training else 0, self._noted + training
        if self._noted > _WATCHED or (training and world_size() == 1):
            self.close()
        elif training:
            collectives.gathers.acquire(id(self), weakref.WeakMethod(self._note))

    def note_call(self, training: bool, rows: int) -> None:
        self.in_training_call = training
        self.note_batch(training, rows)

    def close(self) -> None:
        self.is_over = True
        collectives.gathers.release(id(self))

    def _note(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            is_of_rows = self._rows > 1 and tensor.shape[:1] == (self._rows,)
            if is_of_rows or (self.in_training_call and tensor.dim() > 1):
                self.trains_on_gathered |= not any(map(is_within, _GATHER_NO_ROWS))
