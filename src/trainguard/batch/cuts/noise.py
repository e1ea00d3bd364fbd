"""Tells whether a fault lies with the speech, or with the noise that lhotse mixed into it."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np

from ...tree import is_cut
from .manifests import parts_of
from .names import files_of, speech_tracks, tracks_of


def noise_behind(error: BaseException | None, sampled: Iterable[Any]) -> Any:
    """The cut that was being read when `error` was raised, unless it is the speech of `sampled`."""
    reading = None
    # lhotse raises each error again with more text, so the deepest frames are the first error's.
    for _ in range(20):
        if error is None:
            break
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if "self" in frame.f_code.co_varnames[:1] and frame.f_code.co_name.startswith("load_"):
                owner = frame.f_locals.get("self")
                reading = owner if is_cut(owner) else reading
        error = error.__cause__ or error.__context__
    if reading is None or tracks_of(reading)[0] is not reading:
        return None
    own = {file for cut in sampled for track in speech_tracks(cut) for file in files_of(track)}
    files = files_of(reading)
    return reading if files and own.isdisjoint(files) else None


def is_out_of_range(track: Any, max_abs: float) -> bool:
    """Whether the stored features or the audio of one cut hold NaN, inf or a huge value."""
    for load in (track.load_features, track.load_audio):
        # Training may use only one of the two, and then the other need not be on this machine.
        with suppress(Exception):
            values = load()
            if values is not None and not np.abs(values).max() <= max_abs:
                return True
    return False


def mixers_of(dataset: object) -> list[Any]:
    """The `CutMix` transforms of a dataset."""
    parts = parts_of(dataset)
    return [p for p in parts if any(kind.__name__ == "CutMix" for kind in type(p).__mro__)]


def noise_limited(
    mixers: list[Any], keep: Callable[[Any], bool] | None
) -> AbstractContextManager[None]:
    """Let the mixers draw only from the noise that `keep` accepts, or with `None` from none."""
    kept = ([] if keep is None else list(filter(keep, mixer.cuts)) for mixer in mixers)
    return noise_replaced([(m, m.cuts.from_cuts(cuts)) for m, cuts in zip(mixers, kept)])


def noise_without(mixers: list[Any], ids: frozenset[str]) -> list[tuple[Any, Any]]:
    """For `noise_replaced`: the mixers that hold any of these cuts, each with its other ones."""
    affected = [mixer for mixer in mixers if any(cut.id in ids for cut in mixer.cuts)]
    return [(m, m.cuts.from_cuts([c for c in m.cuts if c.id not in ids])) for m in affected]


@contextmanager
def noise_replaced(changes: list[tuple[Any, Any]]) -> Iterator[None]:
    originals = [(mixer, mixer.cuts) for mixer, _ in changes]
    try:
        for mixer, cuts in changes:
            mixer.cuts = cuts
        yield
    finally:
        for mixer, cuts in originals:
            mixer.cuts = cuts
