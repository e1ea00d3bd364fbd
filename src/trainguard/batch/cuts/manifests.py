"""Finds the id that a cut has in the user's manifest, after lhotse has renamed it.

The manifests are those that the loader's sampler and dataset read from. They are looked for only
after a fault, and read only if the cut has come through something that renames.
"""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader

from ... import tree
from ...incidents.findings import CutTraces, Utterance
from ...tree import is_cut
from .names import (
    before_perturbation,
    by_prefix,
    is_random,
    prefixes,
    source_of,
    speech_tracks,
    without_repeats,
)

# Indexing a million cuts takes about a minute, during which the other ranks wait. So all the
# manifests of a loader share this number.
MOST_INDEXED = 1_000_000
# How many objects that are not lhotse's may lie between a loader and its cuts.
_MOST_WRAPPERS = 3
_DRAW = re.compile(r"(.*)_it\d+(_.*)?")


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


class _Origin(NamedTuple):
    """One cut of a manifest."""

    id: str
    supervisions: int
    start: float
    end: float


class _Manifest:
    def __init__(self, cuts: Iterable[Any], is_file: bool) -> None:
        self.cuts, self.is_file = cuts, is_file
        self._unread: Iterator[Any] | None = None
        self.ids: set[str] = set()
        # Two folders or corpora may use one id, so a cut is found by its file first.
        self._by_source: dict[str | None, list[_Origin]] = {}
        # `None` stands for a supervision that several cuts share.
        self._by_supervision: dict[str, _Origin | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker cannot be sent an open file, and makes an index of its own."""
        return _Manifest, (self.cuts if self.is_file else list(self.cuts), self.is_file)

    @cached_property
    def is_speech(self) -> bool:
        return any(cut.supervisions for cut in islice(self.cuts, 10))

    def find(self, names: Sequence[str], traces: CutTraces, most: int) -> str | None:
        """`names` are the cut's own ids. At most `most` further cuts are read."""
        if self.ids.isdisjoint(names):
            self._index(most)
        # A cut that was split at its supervisions is no longer the one in the manifest.
        origins = self._by_source.get(traces.source, ())
        alike = {each.id: each for each in origins if each.supervisions == traces.supervisions}
        found = next((each for name in names for each in prefixes(name) if each in alike), None)
        if found is not None:
            return found
        if traces.supervision is not None:
            origin = by_prefix(self._by_supervision, traces.supervision)
            return origin.id if origin is not None and origin.id in alike else None
        middle = traces.start + traces.duration / 2
        around = [each.id for each in alike.values() if each.start <= middle <= each.end]
        return around[0] if len(around) == 1 and traces.source is not None else None

    def _index(self, most: int) -> None:
        self._unread = self._unread or iter(self.cuts)
        for cut in islice(self._unread, most):
            self.ids.add(cut.id)
            for track in speech_tracks(cut):
                origin = _Origin(cut.id, len(track.supervisions), track.start, track.end)
                self._by_source.setdefault(source_of(track), []).append(origin)
                for each in track.supervisions:
                    is_alone = self._by_supervision.get(each.id, origin) == origin
                    self._by_supervision[each.id] = origin if is_alone else None


class _Pipeline(NamedTuple):
    """What lies between the manifests and the sampler."""

    manifests: list[_Manifest]
    repeaters: int
    # lhotse's `map`, through which all its transforms of single cuts go, also on a sampler.
    mappers: list[Any]
    # `StatelessSampler` reads its manifests by itself, and numbers each cut that it draws.
    numbers_draws: bool


class Manifests:
    def __init__(self, loader: object) -> None:
        # This object outlives a DataLoader, which may keep workers that must end when it is freed.
        self._loader: Any = weakref.ref(loader) if isinstance(loader, DataLoader) else loader

    @property
    def repeats(self) -> int:
        """How many `cuts.repeat` have added their mark to the id of each cut."""
        manifests, repeaters, *_ = self._pipeline
        # Manifests that are multiplexed have a repeater each.
        return (
            -(-repeaters // max(sum(each.is_speech for each in manifests), 1)) if repeaters else 0
        )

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
        manifests = (each for each in self._pipeline.manifests if each.is_speech)
        return [cut for each in manifests for cut in islice(each.cuts, most)][:most]

    def _ids(self, utterance: Utterance, traces: CutTraces) -> list[str]:
        manifests, repeaters, *_ = self._pipeline
        if self._pipeline.numbers_draws and (drawn := _DRAW.fullmatch(traces.id)):
            return [drawn[1]]
        is_plain = not repeaters or len(manifests) == repeaters
        if is_plain and not self._may_be_renamed(traces):
            return [without_repeats(traces.id, min(repeaters, 1))]
        own = (*utterance.aliases, traces.id)
        for manifest in sorted(manifests, key=lambda m: m.is_speech != bool(traces.supervision)):
            room = MOST_INDEXED - sum(len(each.ids) for each in manifests)
            found = manifest.find(own, traces, max(room, 0))
            if found is None:
                continue
            if manifest.is_file or found not in own:
                return [found]
            # Cuts in memory may have been renamed after they were read. An earlier id that is
            # among them too is another cut's, and that cut is judged by itself.
            guesses = self._guesses(utterance, traces)
            return [found, *(each for each in guesses if each not in manifest.ids)]
        return self._guesses(utterance, traces)

    def _may_be_renamed(self, traces: CutTraces) -> bool:
        """By anything but `repeat`. lhotse's other transforms leave their mark on the recording."""
        manifests, _, mappers, _ = self._pipeline
        if is_random(traces.id) or any(map(_renames, mappers)):
            return True
        is_as_stored = traces.is_sampled and not mappers and all(m.is_file for m in manifests)
        return traces.perturbed and not (traces.has_features or (manifests and is_as_stored))

    def _guesses(self, utterance: Utterance, traces: CutTraces) -> list[str]:
        if not is_random(traces.id):
            name = without_repeats(traces.id, self.repeats)
            return before_perturbation(traces._replace(id=name)) or [name]
        # lhotse names a cut after its supervision, or after the recording that it is the whole of.
        whole = traces.start == 0 and traces.recording is not None
        return [utterance.id, *([traces.recording] if whole and traces.recording else [])]

    @cached_property
    def _pipeline(self) -> _Pipeline:
        manifests, repeaters, mappers, numbers_draws = [], 0, [], False
        loader = self._loader() if isinstance(self._loader, weakref.ref) else self._loader
        for part in parts_of(loader):
            kind = type(part).__name__
            if kind in ("list", "tuple", "dict_values"):
                manifests.append(_Manifest(part, is_file=False))
            elif _reads_cuts(part) and Path(part.path).is_file():
                cuts = sys.modules["lhotse"].CutSet.from_jsonl_lazy(part.path)
                manifests.append(_Manifest(cuts, is_file=True))
            repeaters += kind == "LazyRepeater" and not part.preserve_id
            is_mapped = tree.is_lhotse(part) and getattr(part, "__dict__", {}).get("_transforms")
            mappers += [part] * (kind == "LazyMapper" or bool(is_mapped))
            numbers_draws |= kind == "StatelessSampler"
        return _Pipeline(manifests, repeaters, mappers, numbers_draws)


def _reads_cuts(part: Any) -> bool:
    kind = type(part).__name__
    if kind == "LazyIndexedManifestIterator":
        # NeMo reads manifests of its own with it.
        return getattr(vars(part).get("_decode"), "__name__", None) == "deserialize_item"
    return kind == "LazyManifestIterator"


def _renames(mapper: Any) -> bool:
    """`cuts.modify_ids` leaves no mark on a cut, so it is told by the function that it maps."""
    mapped = vars(mapper).get("fn", mapper)
    function = getattr(mapped, "func", mapped)
    return function is getattr(sys.modules.get("lhotse.cut.set"), "_with_id", None)
