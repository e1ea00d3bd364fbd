"""Leaves the user's ids out after the sampler, so that the order of the batches stays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from ...batch.cuts.manifests import Manifests
from ...batch.cuts.names import name_of, possible_ids, speech_tracks
from ...incidents.findings import Utterance
from ...incidents.record import UsageError
from ...tree import is_cut_set


class Request(NamedTuple):
    """What is left of a sampler's batch."""

    index: Any
    excluded: int


def checked_ids(exclude: Iterable[str]) -> frozenset[str]:
    fix = 'Give a set of ids, such as trainguard.quarantined(run_dir) or {"item 17"}.'
    if isinstance(exclude, (str, bytes)) or not isinstance(exclude, Iterable):
        raise UsageError(f"exclude={exclude!r:.80} is no collection. {fix}")
    ids = list(exclude)
    for each in ids:
        if not isinstance(each, str):
            raise UsageError(f"exclude holds {each!r:.80}, which is no string. {fix}")
    return frozenset(ids)


def may_be_among(ids: frozenset[str], utterance: Utterance) -> bool:
    possible = possible_ids([utterance])
    return possible is None or not ids.isdisjoint(possible)


class Exclusion:
    def __init__(self, ids: frozenset[str], manifests: Manifests) -> None:
        self.ids, self._manifests = ids, manifests

    def holds(self, utterance: Utterance) -> bool:
        if not may_be_among(self.ids, utterance):
            return False
        if utterance.traces is not None and utterance.id not in self.ids:
            # A suffix may be part of the manifest's own id, and only the manifest can tell.
            utterance = self._manifests.look_up(utterance)
        return not self.ids.isdisjoint((utterance.id, *utterance.aliases))

    def request(self, index: Any) -> Any:
        """Cuts are left out here. Other items are left out where their names are, in the worker."""
        if not self.ids or not is_cut_set(index):
            return index
        cuts = list(index)
        kept = [c for c in cuts if not any(self.holds(name_of(c, t)) for t in speech_tracks(c))]
        excluded = len(cuts) - len(kept)
        return Request(index.from_cuts(kept), excluded) if excluded else index
