"""NeMo's streams of items: each gets its name, and one that fails to load ends no stream."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.utils.data import Subset

from ...batch.cuts.manifests import parts_of
from ...batch.nemo import NamedItem, entry_name


def name_streamed_items(loader: object) -> Callable[[], None]:
    """Returns what undoes it."""
    undo = ExitStack()
    for part in parts_of(loader):
        if hasattr(type(part), "_build_sample") and hasattr(_entries_of(part), "mapping"):
            # The last stage of a tarred dataset's pipeline decodes.
            pipeline = part._dataset.pipeline
            undo.callback(pipeline.__setitem__, -1, pipeline[-1])
            pipeline[-1] = partial(_from_tar, part)
        elif type(part).__name__ == "ConcatDataset" and getattr(part, "kind", None) == "map":
            for dataset in map(_without_subsets, part.datasets):
                if hasattr(dataset, "_process_sample") and hasattr(dataset, "get_manifest_sample"):
                    undo.callback(vars(dataset).pop, "_process_sample", None)
                    dataset._process_sample = partial(_from_file, dataset)
    return undo.close


def collates_one_bucket(loader: Any) -> bool:
    """With `bucketing_batch_size`, an item is a whole batch, and the loader takes one at a time."""
    owner = getattr(loader.collate_fn, "__self__", None)
    return type(owner).__name__ == "BucketingDataset" and loader.batch_size == 1


def _without_subsets(dataset: Any) -> Any:
    """NeMo wraps each dataset in one more `Subset` in each epoch."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def _entries_of(dataset: Any) -> Any:
    """The lines of its manifest. A classifier's dataset keeps them itself."""
    return getattr(getattr(dataset, "manifest_processor", dataset), "collection", None)


def _from_tar(dataset: Any, samples: Iterator[Any]) -> Iterator[Any]:
    entries = _entries_of(dataset)
    for sample in samples:
        # A file of speech may have several lines in the manifest, and a classifier's has one.
        _, file, *part = sample
        lines = entries.mapping[os.path.splitext(os.path.basename(file))[0]]
        entry = entries[lines[part[0]] if part else lines]
        # A copy of the item would copy the dataset in a `partial`, and leaves a function alone.
        yield NamedItem.of(entry_name(entry), lambda own=sample: dataset._build_sample(own))  # type: ignore[misc]


def _from_file(dataset: Any, index: int) -> Any:
    name = entry_name(dataset.get_manifest_sample(index))
    return NamedItem.of(name, lambda: type(dataset)._process_sample(dataset, index))
