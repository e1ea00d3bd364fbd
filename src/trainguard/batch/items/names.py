"""The name of a dataset's item: its id or path if it has one, and otherwise its index."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

from torch.utils.data import BatchSampler, Subset

from ...compat.devices import process_rank, world_size
from ...incidents.findings import Utterance, item_named
from ..nemo import NAME, ManifestPaths, NamedItem
from .contents import fields_of

_IDS = ("id", "ID", "utt_id", "utterance_id", "uid", "audio_id", "segment_id")
_PATHS = (
    "path",
    "file",
    "audio_filepath",
    "audio_path",
    "wav_path",
    "file_name",
    "filename",
    "wav",
)
# With a key such as `start_sample`, an item is only a part of its file, and so are other items.
_PARTS = frozenset(("offset", "start", "begin", "onset", "end", "stop", "segment", "chunk"))


class ItemNames:
    """It is made in the training process, and used in the workers."""

    def __init__(self, dataset: Any, suffix: str) -> None:
        self.suffix = suffix
        self._subsets: list[Sequence[int]] = []
        while isinstance(dataset, Subset):
            self._subsets.append(dataset.indices)
            dataset = dataset.dataset
        # ESPnet's samplers ask for an utterance by its id in `wav.scp`.
        espnet = getattr(sys.modules.get("espnet2.train.dataset"), "AbsDataset", ())
        self._takes_ids = isinstance(dataset, espnet)
        tables = sys.modules.get("datasets")
        self._is_table = isinstance(dataset, getattr(tables, "Dataset", ()))
        # SpeechBrain's datasets list their ids too.
        self._column = _id_column(dataset) if self._is_table else getattr(dataset, "data_ids", None)
        self._column = ManifestPaths.of(dataset) if self._column is None else self._column

    def by_index(self, index: Any) -> Utterance:
        is_id = self._takes_ids and isinstance(index, str)
        return Utterance(index) if is_id else item_named(index, self.suffix)

    def _by_id(self, name: str) -> Utterance:
        """Each split of a corpus may number its rows from zero, so a number is like an index."""
        return Utterance(name + self.suffix if name.isdecimal() else name)

    def before_loading(self, index: Any) -> Utterance:
        if self._column is not None:
            with suppress(LookupError, TypeError):
                place = index
                for indices in self._subsets:
                    place = indices[place]
                return self._by_id(str(self._column[int(place)]))
        return self.by_index(index)

    def after_loading(self, indexes: Sequence[Any], items: Sequence[Any]) -> list[Utterance]:
        if self._is_table or self._column is not None:
            return list(map(self.before_loading, indexes))
        own = list(map(_own_id, items))
        users = Counter(name for name, _ in set(zip(own, map(str, indexes))))
        return [
            self._by_id(name) if name and users[name] == 1 else self.by_index(index)
            for name, index in zip(own, indexes)
        ]


def _own_id(item: Any) -> str | None:
    if isinstance(item, NamedItem):
        return item.name
    if is_dataclass(item) and hasattr(item, NAME):
        return str(getattr(item, NAME))
    fields = dict(fields_of(item))
    values = [fields.get(key) for key in _IDS]
    if _PARTS.isdisjoint("_".join(map(str, fields)).lower().split("_")):
        audio = fields.get("audio")
        values += [value for key in _PATHS if not isinstance(value := fields.get(key), int)]
        values += [audio.get("path")] if isinstance(audio, dict) else []
    return next(
        (str(v) for v in values if type(v) is int or isinstance(v, (str, os.PathLike))), None
    )


def _id_column(dataset: Any) -> Any:
    """The first column of a Hugging Face dataset that tells all rows apart. It decodes no audio."""
    tables = sys.modules["datasets"]
    columns = [(dataset, name) for name in (*_IDS, *_PATHS) if name in dataset.column_names]
    if isinstance(dataset.features.get("audio"), tables.Audio):
        audio = dataset.with_format(None).select_columns("audio")
        columns.append(
            (audio.cast_column("audio", tables.Audio(decode=False)).flatten(), "audio.path")
        )
    for table, name in columns:
        if str(getattr(table.features.get(name), "dtype", "")).endswith(
            ("string", "int32", "int64")
        ):
            column = table.with_format(None).select_columns(name).with_format("arrow")[:][name]
            if not column.null_count and len(column.unique()) == len(column):
                return column
    return None


def rank_suffix(loader: Any) -> str:
    """A rank that goes through its whole dataset has a shard of its own, or else a copy."""
    batches = getattr(loader, "batch_sampler", None)
    if world_size() == 1 or not (batches is None or type(batches) is BatchSampler):
        return ""
    drawn = length_of(getattr(loader if batches is None else batches, "sampler", None))
    is_whole = drawn is not None and drawn == length_of(getattr(loader, "dataset", None))
    return f" on rank {process_rank(0)}" if is_whole else ""


def length_of(value: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(value)
    return None
