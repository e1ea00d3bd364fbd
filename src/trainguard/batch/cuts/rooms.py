"""The impulse responses that lhotse convolves speech with. A bad one is kept out as noise is.

A response with several channels stays, since dry speech would give the batch another shape.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...tree import is_cut
from .names import REVERB, transforms_of, without_reverb

IsBad = Callable[[Any], bool]
# No draw is below this chance. With an empty list of responses, lhotse would simulate rooms.
NO_ROOMS = {"p": -1.0}


def draws_rooms(part: Any) -> bool:
    """Whether a part of a dataset is lhotse's transform, and reads its responses from files."""
    is_reverb = any(kind.__name__ == REVERB for kind in type(part).__mro__)
    return is_reverb and bool(getattr(part, "rir_recordings", ())) and len(part.rir_channels) == 1


def with_good_rooms(transform: Any, is_bad: IsBad) -> dict[str, Any]:
    """The attributes with which `transform` draws no bad response."""
    good = [each for each in transform.rir_recordings if not is_bad(_as_cut(each))]
    return {"rir_recordings": good} if good else NO_ROOMS


def without_bad_rooms(cut: Any, is_bad: IsBad) -> Any:
    """For a cut that has had its response drawn already. It stays dry if that one is bad."""
    kind = type(cut).__name__
    if kind == "MixedCut":
        tracks = [replace(each, cut=without_bad_rooms(each.cut, is_bad)) for each in cut.tracks]
        is_same = all(new.cut is old.cut for new, old in zip(tracks, cut.tracks))
        return cut if is_same else replace(cut, tracks=tracks)
    return without_reverb(cut) if kind == "MonoCut" and any(map(is_bad, _rooms_of(cut))) else cut


def _rooms_of(track: Any) -> list[Any]:
    # A transform that was read from a manifest is a dict.
    parse = sys.modules["lhotse.augmentation"].AudioTransform.from_dict
    stored = getattr(track.recording, "transforms", None) or ()
    reverbs = (each for each, name in zip(stored, transforms_of([track])) if name == REVERB)
    rooms = ((parse(each) if isinstance(each, dict) else each).rir for each in reverbs)
    return [_as_cut(each) for each in rooms if each is not None]


def _as_cut(room: Any) -> Any:
    return room if is_cut(room) else room.to_cut()
