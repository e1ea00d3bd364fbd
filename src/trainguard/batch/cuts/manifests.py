"""Finds the id that a cut has in the user's manifest, after lhotse has renamed it.

The manifests are those that the loader's sampler and dataset read from. They are looked for only
after a fault, and only if the faulty cut's id has a suffix of lhotse's or is random.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ... import tree
from ...incidents.findings import CutTraces, Utterance
from ...tree import is_cut
from .names import REPEAT, by_prefix, earlier_ids, is_random, likely_ids

# Indexing a million cuts takes about a minute, during which the other ranks wait.
MOST_INDEXED = 1_000_000
# How many objects that are not lhotse's may lie between a loader and its cuts.
_MOST_WRAPPERS = 3


def parts_of(root: object, wrappers: int = 0, seen: set[int] | None = None) -> Iterator[Any]:
    """Every object that a loader, dataset or sampler is built from. A list of cuts is one part."""
    seen = set() if seen is None else seen
    if id(root) in seen or isinstance(root, (str, Tensor, nn.Module, type)) or is_cut(root):
        return
    seen.add(id(root))
    if isinstance(root, (list, tuple, dict)):
        values = root.values() if isinstance(root, dict) else root
        if is_cut(next(iter(values), None)):
            yield values
            return
        inside = list(islice(values, 1000))
    else:
        yield root
        wrappers += not tree.is_lhotse(root)
        inside = list(getattr(root, "__dict__", {}).values()) if wrappers <= _MOST_WRAPPERS else []
    for part in inside:
        yield from parts_of(part, wrappers, seen)


class _Manifest:
    def __init__(self, cuts: Iterable[Any], is_file: bool) -> None:
        self.cuts, self.is_file = cuts, is_file
        self.ids: set[str] = set()
        # `None` stands for a supervision that several cuts share.
        self._by_supervision: dict[str, str | None] = {}
        self._by_recording: dict[str, list[tuple[float, float, str]]] = {}

    @cached_property
    def is_speech(self) -> bool:
        return any(cut.supervisions for cut in islice(self.cuts, 10))

    def find(self, names: Iterable[str], traces: CutTraces) -> str | None:
        if not self.ids:
            self._index()
        found = next((name for name in names if name in self.ids), None)
        if found is not None or not is_random(traces.id):
            return found
        if traces.supervision is not None:
            return by_prefix(self._by_supervision, traces.supervision)  # type: ignore[no-any-return]
        spans = self._by_recording.get(traces.recording or "", ())
        middle = traces.start + traces.duration / 2
        around = [name for start, end, name in spans if start <= middle <= end]
        return around[0] if len(around) == 1 else None

    def _index(self) -> None:
        for cut in islice(self.cuts, MOST_INDEXED):
            self.ids.add(cut.id)
            for each in cut.supervisions:
                alone = self._by_supervision.get(each.id, cut.id) == cut.id
                self._by_supervision[each.id] = cut.id if alone else None
            if not cut.supervisions and hasattr(cut, "recording"):
                span = cut.start, cut.end, cut.id
                self._by_recording.setdefault(cut.recording_id, []).append(span)


class Manifests:
    def __init__(self, loader: object) -> None:
        # Persistent workers keep this object, and they must end when their DataLoader is freed.
        is_persistent = getattr(loader, "persistent_workers", False) is True
        self._loader: Any = weakref.ref(loader) if is_persistent else loader

    def look_up(self, utterance: Utterance) -> Utterance:
        """Adds the manifest's id. The sampler's id stays too, for those who filter by it."""
        traces = utterance.traces
        if traces is None:
            return utterance
        found = self._ids(utterance, traces)
        if found and is_random(traces.id):
            utterance = utterance._replace(id=found[0])
        return utterance._replace(aliases=(*utterance.aliases, *found), traces=None)

    def first_cuts(self, most: int) -> list[Any]:
        manifests = (each for each in self._sources[0] if each.is_speech)
        return [cut for each in manifests for cut in islice(each.cuts, most)][:most]

    def _ids(self, utterance: Utterance, traces: CutTraces) -> list[str]:
        manifests, repeats = self._sources
        name = REPEAT.sub("", traces.id) if repeats else traces.id
        names = earlier_ids(name)
        if name != traces.id and not is_random(name) and (len(names) == 1 or traces.has_features):
            return [name]
        for manifest in sorted(manifests, key=lambda m: m.is_speech != bool(traces.supervision)):
            found = manifest.find((*utterance.aliases, traces.id, *names), traces)
            if found is None:
                continue
            if manifest.is_file or found not in (*utterance.aliases, traces.id):
                return [found]
            # Cuts in memory may have been renamed after they were read. An earlier id that is
            # among them too is another cut's, and that cut is judged by itself.
            guesses = self._guesses(utterance, traces)
            return [found, *(each for each in guesses if each not in manifest.ids)]
        return self._guesses(utterance, traces)

    def _guesses(self, utterance: Utterance, traces: CutTraces) -> list[str]:
        if not is_random(traces.id):
            return likely_ids(traces)
        # lhotse names a cut after its supervision, or after the recording that it is the whole of.
        whole = traces.start == 0 and traces.recording is not None
        return [utterance.id, *([traces.recording] if whole and traces.recording else [])]

    @cached_property
    def _sources(self) -> tuple[list[_Manifest], bool]:
        manifests, repeats = [], False
        for part in parts_of(
            self._loader() if isinstance(self._loader, weakref.ref) else self._loader
        ):
            kind = type(part).__name__
            if kind in ("list", "tuple", "dict_values"):
                manifests.append(_Manifest(part, is_file=False))
            elif kind == "LazyManifestIterator" and Path(part.path).is_file():
                cuts = sys.modules["lhotse"].CutSet.from_jsonl_lazy(part.path)
                manifests.append(_Manifest(cuts, is_file=True))
            repeats |= kind == "LazyRepeater" and not part.preserve_id
        return manifests, repeats
