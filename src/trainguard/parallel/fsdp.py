"""Tells sharded parameters from whole ones, and finds the ranks that share them."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from ..compat.modules import swaps_parameters


def is_dtensor(tensor: Tensor) -> bool:
    """FSDP2 keeps its parameters as these."""
    return type(tensor).__name__ == "DTensor"


def is_flattened(parameter: Tensor) -> bool:
    """FSDP1 marks both its flat parameters and the user's, which it makes views of them."""
    return getattr(parameter, "_fsdp_flattened", False) or hasattr(parameter, "_is_flat_param")


def is_sharded(models: Iterable[nn.Module]) -> bool:
    return any(
        swaps_parameters(module) or any(map(_is_shard, module.parameters(recurse=False)))
        for model in models
        for module in model.modules()
    )


def _is_shard(parameter: Tensor) -> bool:
    return is_dtensor(parameter) or is_flattened(parameter)


def flattened_groups(parameters: Sequence[Tensor]) -> dict[Any, Any]:
    """The process groups over which FSDP1 shards any of these, each with the device it uses."""
    own = {id(each) for each in parameters if is_flattened(each)}
    if not own:
        return {}
    # A parameter does not know its wrapper, and the guard may never have been given that.
    kind = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel
    groups = {
        wrapper.process_group: wrapper.compute_device
        for wrapper in gc.get_objects()
        if issubclass(type(wrapper), kind) and not own.isdisjoint(map(id, wrapper.parameters()))
    }
    # All ranks must use the groups in one order, and they made them in one order.
    made = list(sys.modules["torch.distributed"].distributed_c10d._pg_map)
    return dict(sorted(groups.items(), key=lambda item: made.index(item[0])))
