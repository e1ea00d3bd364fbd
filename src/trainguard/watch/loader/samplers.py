"""What a loader's sampler says of its batches before the first is loaded."""

from __future__ import annotations

from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from ...tree import is_named_instance


def batch_sampler_of(loader: Any) -> Any:
    """What gives the indexes of each batch's items. It is `None` if an index is a whole batch."""
    # NeMo passes this one as a plain sampler, and its dataset then loads the items one by one.
    is_nemos = is_named_instance(loader.sampler, "SemiSortBatchSampler")
    return loader.sampler if is_nemos and loader.batch_sampler is None else loader.batch_sampler


def sizes_vary(loader: Any) -> bool:
    """As with a sampler that fills its batches up to a duration."""
    if not isinstance(loader, DataLoader):
        return False
    if loader.batch_sampler is not None:
        inner = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
        return type(inner) is not BatchSampler and getattr(inner, "batch_size", None) is None
    sampler = getattr(loader.dataset, "sampler", loader.sampler)
    # Some of lhotse's samplers keep the limit in a constraint of their own.
    holders = (sampler, getattr(sampler, "time_constraint", None))
    return any(getattr(each, "max_duration", None) is not None for each in holders)


def shuffles(loader: Any) -> bool | None:
    """It is `None` for any other sampler. `SubsetRandomSampler` often draws a validation split."""
    if not isinstance(loader, DataLoader):
        return None
    batches = loader.batch_sampler
    # Accelerate wraps a batch sampler to shard it, and again to resume it.
    for _ in range(2):
        batches = getattr(batches, "batch_sampler", batches)
    sampler = getattr(batches, "sampler", None)
    if isinstance(sampler, DistributedSampler):
        return bool(getattr(sampler, "shuffle", True))
    if isinstance(sampler, (RandomSampler, WeightedRandomSampler, SequentialSampler)):
        return not isinstance(sampler, SequentialSampler)
    return None
