"""Tells whether a fault lies with the noise that lhotse mixes in, and keeps such noise out."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from operator import is_
from typing import Any

import numpy as np

from ...failures import chain_of, methods_under_way
from ...tree import is_cut, is_named_instance
from .manifests import parts_of
from .names import files_of, speech_tracks, stored_in, tracks_of
from .rooms import REVERB, as_cut, draws_rooms, with_good_rooms, without_bad_rooms, without_rooms
from .sampled import cuts_in, with_cuts

# A transform of the dataset, and the attributes that it has for a while.
_Change = tuple[Any, dict[str, Any]]


def noise_behind(error: BaseException | None, sampled: Iterable[Any]) -> Any:
    """The cut that was being read when `error` was raised, unless it is the speech of `sampled`."""
    reading = room = None
    for frame, _ in (pair for e in chain_of(error) for pair in traceback.walk_tb(e.__traceback__)):
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
        if type(owner).__name__ == REVERB:
            room = getattr(owner, "rir", None)
        elif is_cut(owner) and frame.f_code.co_name.startswith("load_"):
            # lhotse reads an impulse response through a cut that it has renamed.
            reading = owner if room is None else as_cut(room)
    if reading is None or tracks_of(reading)[0] is not reading:
        return None
    files = _places_of(reading)
    return reading if files and _speech_of(sampled).isdisjoint(files) else None


def cut_behind(error: BaseException, sampled: Iterable[Any]) -> Any:
    """The whole cut that failed to load, after any transforms, if it is made from `sampled`."""
    owners = (owner for each in chain_of(error) for owner, _ in methods_under_way(each))
    cut = next(filter(is_cut, owners), None)
    return None if cut is None or _speech_of([cut]).isdisjoint(_speech_of(sampled)) else cut


def _speech_of(cuts: Iterable[Any]) -> set[str]:
    return {file for cut in cuts for track in speech_tracks(cut) for file in _places_of(track)}


def is_out_of_range(track: Any, max_abs: float) -> bool:
    """Whether the stored features or the audio of one cut hold NaN, inf or a huge value."""
    for load in (track.load_features, track.load_audio):
        # Training may use only one of the two, and then the other need not be on this machine.
        with suppress(Exception):
            values = load()
            if values is not None and not np.abs(values).max() <= max_abs:
                return True
    return False


class Noise:
    """The noise of one dataset. A cut under suspicion stays out only if it is bad when loaded."""

    def __init__(
        self,
        dataset: object,
        max_abs: float,
        ordered: Collection[str],
        suspects: Iterable[str],
    ) -> None:
        """`ordered` are the ids that the user leaves out. `suspects` are ids or files."""
        self._dataset, self._max_abs = dataset, max_abs
        self._ordered, self._suspects = ordered, set(suspects)
        self.unreadable: set[str] = set()
        self._allowed: list[_Change] | None = None

    @cached_property
    def _mixers(self) -> list[Any]:
        """The `CutMix` transforms of the dataset."""
        return [each for each in parts_of(self._dataset) if is_named_instance(each, "CutMix")]

    @cached_property
    def _reverbs(self) -> list[Any]:
        return list(filter(draws_rooms, parts_of(self._dataset)))

    @property
    def is_drawn_by_dataset(self) -> bool:
        return bool(self._mixers or self._reverbs)

    def suspect(self, track: Any, is_unreadable: bool) -> None:
        self._suspects.update(_places_of(track))
        self.unreadable.update(_places_of(track) if is_unreadable else ())
        self._allowed = None

    def forget_unreadable(self) -> None:
        """For an outage, after which the same files may load again."""
        self._suspects -= self.unreadable
        self.unreadable, self._allowed = set(), None

    @contextmanager
    def limited(self, index: Any, none: bool = False) -> Iterator[Any]:
        """Gives `index` without its bad noise, and lets the mixers draw no bad noise meanwhile."""
        if not (none or self._ordered or self._suspects):
            yield index
            return
        is_bad = (lambda _: True) if none else self._is_bad
        changes = self._no_noise() if none else self._good_noise()
        originals = [(part, {name: getattr(part, name) for name in new}) for part, new in changes]
        try:
            _apply(changes)
            cuts = (without_bad_rooms(cut, is_bad) for cut in cuts_in(index) or ())
            yield with_cuts(index, [_without_bad_noise(cut, is_bad) for cut in cuts])
        finally:
            _apply(originals)

    def _no_noise(self) -> list[_Change]:
        quiet = [(each, {"cuts": each.cuts.from_cuts([])}) for each in self._mixers]
        return quiet + [(each, without_rooms(each)) for each in self._reverbs]

    def _good_noise(self) -> list[_Change]:
        if self._allowed is None:
            self._allowed = [
                *((each, self._with_good_cuts(each.cuts)) for each in self._mixers),
                *((each, with_good_rooms(each, self._is_bad)) for each in self._reverbs),
            ]
        return self._allowed

    def _with_good_cuts(self, cuts: Any) -> dict[str, Any]:
        """Noise may have an impulse response of its own."""
        every = list(_all(cuts))
        good = [without_bad_rooms(cut, self._is_bad) for cut in every if not self._is_bad(cut)]
        is_same = len(good) == len(every) and all(map(is_, good, every))
        return {} if is_same else {"cuts": cuts.from_cuts(good)}

    def _is_bad(self, track: Any) -> bool:
        files = _places_of(track)
        if track.id in self._ordered or not self.unreadable.isdisjoint(files):
            return True
        features, audio = stored_in(track)
        if self._suspects.isdisjoint((track.id, *files, features)):
            return False
        # Training reads the features or the audio, and the file that was at fault tells which.
        if features in self._suspects:
            ways = [track.load_features]
        elif not self._suspects.isdisjoint(audio):
            ways = [track.load_audio]
        else:
            ways = [track.load_features, track.load_audio]
        return not _loads(ways) or is_out_of_range(track, self._max_abs)


def _apply(changes: list[_Change]) -> None:
    for part, attributes in changes:
        for name, value in attributes.items():
            setattr(part, name, value)


def _without_bad_noise(cut: Any, is_bad: Callable[[Any], bool]) -> Any:
    """`cuts.mix` has drawn its noise before the sampler, so that is taken out of the mix."""
    if tracks_of(cut)[0] is cut:
        return cut
    speech = set(map(id, speech_tracks(cut)))

    def is_wanted(track: Any) -> bool:
        leaves = [each for each in tracks_of(track.cut) if _places_of(each)]
        is_noise = bool(leaves) and speech.isdisjoint(map(id, leaves))
        return not (is_noise and any(map(is_bad, leaves)))

    tracks = list(filter(is_wanted, cut.tracks))
    return cut if len(tracks) == len(cut.tracks) else replace(cut, tracks=tracks)


def _places_of(track: Any) -> list[str]:
    """Its files. Data in memory, as from a Shar, goes by its recording: a mix renames cuts."""
    is_in_memory = type(track).__name__ != "PaddingCut" and getattr(track, "recording_id", None)
    return files_of(track) or ([track.recording_id] if is_in_memory else [])


def _all(cuts: Any) -> Iterable[Any]:
    """A worker that iterates an indexed manifest gets its share, and lhotse mixes from all."""
    is_indexed = getattr(cuts.data, "has_constant_time_access", False)
    return map(cuts.data.__getitem__, range(len(cuts))) if is_indexed else cuts


def _loads(ways: list[Callable[[], Any]]) -> bool:
    for load in ways:
        with suppress(Exception):
            if load() is not None:
                return True
    return False
