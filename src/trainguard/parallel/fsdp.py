"""Tells sharded parameters from whole ones, and finds the ranks that share them."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn


def is_dtensor(tensor: Tensor) -> bool:
    """FSDP2 keeps its parameters as these."""
    return type(tensor).__name__ == "DTensor"


def is_flattened(parameter: Tensor) -> bool:
    """FSDP1 marks both its flat parameters and the user's, which it makes views of them."""
    return getattr(parameter, "_fsdp_flattened", False) or hasattr(parameter, "_is_flat_param")


def is_sharded(modules: Iterable[nn.Module]) -> bool:
    parts = [part for module in modules for part in module.modules()]
    # FSDP2 leaves the parameters of its root whole from the forward pass to the backward pass.
    if any(hasattr(type(part), "_get_fsdp_state") for part in parts):
        return True
    parameters = (parameter for part in parts for parameter in part.parameters(recurse=False))
    # DeepSpeed's ZeRO 3 gives each parameter that it shards a number.
    return any(is_dtensor(p) or is_flattened(p) or hasattr(p, "ds_id") for p in parameters)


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
