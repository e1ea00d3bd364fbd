"""The impulse responses that lhotse convolves speech with. A bad one is kept out as noise is.

Speech stays dry only in place of a response of one channel. Any other gives the batch its shape.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ...tree import is_cut, is_named_instance

REVERB = "ReverbWithImpulseResponse"
IsBad = Callable[[Any], bool]


def draws_rooms(part: Any) -> bool:
    """Whether a part of a dataset is lhotse's transform, and reads its responses from files."""
    return is_named_instance(part, REVERB) and bool(getattr(part, "rir_recordings", ()))


def with_good_rooms(transform: Any, is_bad: IsBad) -> dict[str, Any]:
    """The attributes with which `transform` draws no bad response."""
    good = [each for each in transform.rir_recordings if not is_bad(as_cut(each))]
    return {"rir_recordings": good} if good else without_rooms(transform)


def without_rooms(transform: Any) -> dict[str, Any]:
    """No draw is below this chance. With an empty list, lhotse would simulate rooms."""
    return {"p": -1.0} if len(transform.rir_channels) == 1 else {}


def without_bad_rooms(cut: Any, is_bad: IsBad) -> Any:
    """For a cut that has had its response drawn already. It stays dry if that one is bad."""
    kind = type(cut).__name__
    if kind == "MixedCut":
        tracks = [replace(each, cut=without_bad_rooms(each.cut, is_bad)) for each in cut.tracks]
        is_same = all(new.cut is old.cut for new, old in zip(tracks, cut.tracks))
        return cut if is_same else replace(cut, tracks=tracks)
    return without_reverb(cut) if any(map(is_bad, rooms_of(cut))) else cut


def has_reverb(tracks: Sequence[Any]) -> bool:
    return REVERB in _transforms_of(tracks)


def rooms_of(track: Any) -> list[Any]:
    """The recorded responses of a plain cut of one channel, each as a cut."""
    if type(track).__name__ != "MonoCut" or not has_reverb([track]):
        return []
    parse = sys.modules["lhotse.augmentation"].AudioTransform.from_dict
    pairs = zip(track.recording.transforms, _transforms_of([track]))
    reverbs = (each for each, name in pairs if name == REVERB)
    rooms = ((parse(each) if isinstance(each, dict) else each).rir for each in reverbs)
    return [as_cut(each) for each in rooms if each is not None]


def as_cut(room: Any) -> Any:
    return room if is_cut(room) else room.to_cut()


def without_reverb(track: Any) -> Any:
    if type(track).__name__ == "MixedCut":
        return replace(track, tracks=[replace(t, cut=without_reverb(t.cut)) for t in track.tracks])
    names = _transforms_of([track])
    if REVERB not in names:
        return track
    dry = [each for each, name in zip(track.recording.transforms, names) if name != REVERB]
    return replace(track, recording=replace(track.recording, transforms=dry))


def _transforms_of(tracks: Sequence[Any]) -> list[str]:
    """The names of those of their recordings. One that was read from a manifest is a dict."""
    return [
        each["name"] if isinstance(each, dict) else type(each).__name__
        for track in tracks
        for each in getattr(getattr(track, "recording", None), "transforms", None) or ()
    ]
