"""The names of NeMo's utterances: the manifest's file path, and for a part of a file its offset."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NoReturn

from torch.utils.data import ConcatDataset, IterableDataset

from ..failures import is_fatal
from ..tree import is_named_instance

# The datasets of classifiers, voice activity and diarization keep the lines themselves.
_WITH_LABELS = "_AudioLabelDataset", "AudioToMultiLabelDataset", "_AudioToSpeechE2ESpkDiarDataset"
# An item that is no tuple has its name under this attribute.
NAME = "_trainguard_name"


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
    # It reads the item once more, with other random draws.
    load: Callable[[], Any]

    @staticmethod
    def of(name: str, load: Callable[[], Any]) -> Any:
        """An item that is no plain tuple, as in self-supervised training, keeps its type."""
        try:
            loaded = load()
            if type(loaded) is not tuple:
                getattr(loaded, "__dict__", {})[NAME] = name
                return loaded
            item = NamedItem(loaded)
        except Exception as error:
            if is_fatal(error):
                raise
            item = failed = FailedItem()
            failed.error = error
        item.name, item.load = name, load
        return item


class FailedItem(NamedItem):
    """It raises its load error in the collate function, which can be called again without it."""

    error: Exception
    _mended: Any = None

    def __iter__(self, *key: object) -> NoReturn:
        raise self.error

    __getitem__ = __iter__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else self.error

    def again(self) -> Any:
        """The fault may lie with the noise that was drawn. The first draw that loads is kept."""
        item = self._mended or NamedItem.of(self.name, self.load)
        self._mended = None if isinstance(item, FailedItem) else item
        return item


def read_again(items: Sequence[NamedItem]) -> list[Any]:
    return [each.load() for each in items]


def has_fused_joint(model: Any) -> bool:
    """It cuts each batch into parts of a few rows to save memory, and scores each part alone."""
    return any(vars(each).get("_fuse_loss_wer") for each in model.modules())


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
    has_labels = is_named_instance(dataset, *_WITH_LABELS)
    return dataset.collection.__getitem__ if has_labels else None
