"""The names of NeMo's utterances: the manifest's file path, and for a part of a file its offset."""

from __future__ import annotations

from bisect import bisect_right
from math import prod
from typing import Any, NoReturn

from torch.utils.data import ConcatDataset, IterableDataset


def path_name(path: object, offset: float | None) -> str:
    return f"{path}@{round(offset, 2):g}" if offset else str(path)


def entry_name(entry: Any) -> str:
    return path_name(entry.audio_file, entry.offset)


class NamedId(str):
    """It equals the id that NeMo gave a cut, which is a file's stem and repeats across folders."""

    name = ""


class NamedItem(tuple[Any, ...]):
    """An item of a stream, which has no index."""

    name = ""


class FailedItem(NamedItem):
    """It raises its load error in the collate function, which can be called again without it."""

    error: Exception

    def __iter__(self) -> NoReturn:
        raise self.error


def name_cut(track: Any) -> None:
    custom, recording = getattr(track, "custom", None) or {}, getattr(track, "recording", None)
    sources: Any = getattr(recording, "sources", ())
    # Only a cut from a tar file keeps its line of the manifest.
    if "audio_filepath" in custom:
        name = path_name(custom["audio_filepath"], custom.get("offset"))
    elif len(sources) == 1 and sources[0].type in ("file", "url"):
        transforms = getattr(recording, "transforms", None) or ()
        speed = prod(each.factor for each in transforms if type(each).__name__ == "Speed")
        name = path_name(sources[0].source, track.start * speed)
    else:
        return
    track.id = NamedId(track.id)
    track.id.name = name


class ManifestPaths:
    """The name of each item of a map-style dataset, without loading it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @classmethod
    def of(cls, dataset: Any) -> ManifestPaths | None:
        parts = dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset]
        is_indexed = all(map(_entry_getter, parts)) and not isinstance(dataset, IterableDataset)
        return cls(dataset) if is_indexed else None

    def __getitem__(self, index: int) -> str:
        dataset = self._dataset
        if isinstance(dataset, ConcatDataset):
            starts = [0, *dataset.cumulative_sizes]
            part = bisect_right(starts, index) - 1
            dataset, index = dataset.datasets[part], index - starts[part]
        return entry_name(_entry_getter(dataset)(index))


def _entry_getter(dataset: Any) -> Any:
    """What gives an item's line of the manifest. It is `None` for any other dataset."""
    if hasattr(dataset, "get_manifest_sample") and hasattr(dataset, "manifest_processor"):
        return dataset.get_manifest_sample
    # The datasets of speaker and command classifiers keep the lines themselves.
    has_labels = any(kind.__name__ == "_AudioLabelDataset" for kind in type(dataset).__mro__)
    return dataset.collection.__getitem__ if has_labels else None
