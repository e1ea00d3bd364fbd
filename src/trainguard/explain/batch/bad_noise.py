"""Finds the mixed-in noise that has harmed a batch of cuts, although that batch has loaded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...batch.cuts.names import files_of, mixed_into, name_of_track
from ...batch.cuts.noise import Noise, is_out_of_range
from ...batch.cuts.sampled import cuts_in
from ...failures import unless_fatal
from ...tree import is_cut
from ...watch.loader.notes import Loading, Notes
from ...watch.loader.options import FetchOptions
from .salvage import Failure, load_errors_of, noise_failure
from .spoilt import is_spoilt_batch

_CODE = "non-finite-input"
_UNSEEN = "a batch is non-finite only with the noise that its dataset mixes in"


class BadNoise:
    def __init__(self, noise: Noise, options: FetchOptions) -> None:
        self._noise, self._options = noise, options

    def find(
        self, sampled: Any, loading: Loading, without_noise: Callable[[Any], Loading]
    ) -> list[Failure]:
        """The noise that it names is not drawn again."""
        batch, notes = loading
        if notes.failures and (unreadable := self._unreadable(sampled, notes)):
            return unreadable
        if not self._options.redraws_noise:
            return []
        if not notes.items:
            # lhotse's own batch notes its mixes only if its inputs are out of range.
            mixes = notes.provenance.mixes if notes.provenance else {}
            return (
                self._non_finite([t for mix in mixes.values() for t in mix.noise]) if mixes else []
            )
        # Where the dataset returns its cuts, the items are those, with the noise that it has added.
        cuts = [item.index for item in notes.items if is_cut(item.index)] or cuts_in(sampled)
        drawn = [track for cut in cuts or () for track in mixed_into(cut)]
        if not ((drawn or self._noise.is_drawn_by_dataset) and self._is_spoilt(batch)):
            return []
        if (failures := self._non_finite(drawn)) or not self._noise.is_drawn_by_dataset:
            return failures
        quiet = unless_fatal(without_noise, sampled)
        is_by_noise = quiet is not None and not self._is_spoilt(quiet.batch)
        return [Failure(None, _UNSEEN, _CODE, 0, is_noise=True)] if is_by_noise else []

    def _unreadable(self, sampled: Any, notes: Notes) -> list[Failure]:
        """A dataset with `fault_tolerant=True` has left out the speech with its missing noise."""
        if self._options.raises or not any(each.is_noise for each in notes.failures):
            return []
        failures = {}
        for cause in load_errors_of(cuts_in(sampled) or []).values():
            if cause.noise is not None:
                self._noise.suspect(cause.noise, is_unreadable=True)
                failures[name_of_track(cause.noise).id] = noise_failure(cause)
        return list(failures.values())

    def _non_finite(self, tracks: list[Any]) -> list[Failure]:
        failures = {}
        for track in tracks:
            if is_out_of_range(track, self._options.max_abs):
                self._noise.suspect(track, is_unreadable=False)
                name = name_of_track(track)._replace(file=next(iter(files_of(track)), None))
                found = f"the mixed-in noise {name.id} is non-finite by itself"
                failures[name.id] = Failure(name, found, _CODE, 0, is_noise=True)
        return list(failures.values())

    def _is_spoilt(self, batch: Any) -> bool:
        return unless_fatal(is_spoilt_batch, batch, self._options) is True
