"""Leaves ids out after the sampler, so that the order of the batches stays.

What the user lists is left out as told. What the quarantine lists is left out only where its
fault shows again: in the cut, in the item, or last in the batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ...batch.cuts.manifests import Manifests
from ...batch.cuts.names import is_random, name_of, prefixes, speech_tracks, stored_in
from ...batch.cuts.sampled import cuts_in, with_cuts
from ...batch.items.contents import Item
from ...explain.batch.missing import is_missing
from ...incidents.evidence import Evidence
from ...incidents.findings import Utterance
from ...incidents.quarantine import QuarantinedId
from ...incidents.record import UsageError
from ...randomness import draws_undone
from .notes import NO_NOTES, Held, Notes

# The evidence against one utterance, each piece with the id that it is under.
Doubts = list[tuple[str, Evidence]]


class Request(NamedTuple):
    """What is left of a sampler's batch."""

    index: Any
    notes: Notes = NO_NOTES
    # By the id that the sampler gave.
    doubts: Mapping[str, Doubts] = {}


@dataclass(frozen=True)
class Excluded:
    """What the user has passed as `exclude`."""

    ordered: frozenset[str] = frozenset()
    quarantined: Mapping[str, tuple[Evidence, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, exclude: Iterable[str]) -> Excluded:
        fix = 'Give a set of ids, such as trainguard.quarantined(run_dir) or {"item 17"}.'
        if isinstance(exclude, (str, bytes)) or not isinstance(exclude, Iterable):
            raise UsageError(f"exclude={exclude!r:.80} is no collection. {fix}")
        ids = list(exclude)
        for each in ids:
            if not isinstance(each, str):
                raise UsageError(f"exclude holds {each!r:.80}, which is no string. {fix}")
        return cls(
            frozenset(each for each in ids if not isinstance(each, QuarantinedId)),
            {str(each): each.evidence for each in ids if isinstance(each, QuarantinedId)},
        )

    @cached_property
    def ids(self) -> frozenset[str]:
        return self.ordered.union(self.quarantined)

    def __bool__(self) -> bool:
        return bool(self.ids)

    def __or__(self, other: Excluded) -> Excluded:
        return Excluded(self.ordered | other.ordered, {**other.quarantined, **self.quarantined})

    def may_name(self, utterance: Utterance) -> bool:
        """It takes no manifest, and so may say yes wrongly."""
        if utterance.among:
            return any(item.name.id in self.ids for item in utterance.among.items)
        if utterance.traces is None:
            return not self.ids.isdisjoint(utterance.all_ids)
        return is_random(utterance.traces.id) or not self.ids.isdisjoint(prefixes(utterance.id))

    def doubts(self, names: Iterable[str]) -> Doubts:
        known = self.quarantined
        return [(name, each) for name in dict.fromkeys(names) for each in known.get(name, ())]


def held_by(doubts: Doubts, holds: Callable[[Evidence], bool]) -> Held:
    return [(name, evidence.code) for name, evidence in doubts if holds(evidence)]


def held_in_item(
    doubts: Doubts, item: Item, is_bad: Callable[[], bool], setup: Mapping[str, str]
) -> Held:
    """These two kinds of evidence need no layout. The others are checked in the batch."""

    def holds(evidence: Evidence) -> bool:
        if evidence.code == "non-finite-input":
            return is_bad()
        # In evaluation an inf in an unknown layout shows only in the loss.
        if evidence.code == "non-finite-loss" and is_bad():
            return True
        is_judged = evidence.values is None
        return is_judged and evidence.fits(item.as_utterance(), setup)

    if not doubts:
        return ()
    with draws_undone(()):
        return held_by(doubts, holds)


class Exclusion:
    """It runs beside the sampler."""

    def __init__(self, excluded: Excluded, manifests: Manifests) -> None:
        self.excluded, self._manifests = excluded, manifests

    def request(self, index: Any) -> Any:
        """Cuts are left out here. Other items are left out where their names are, in the worker."""
        cuts = cuts_in(index) if self.excluded else None
        if cuts is None:
            return index
        out: dict[int, Held] = {}
        doubts: dict[str, Doubts] = {}
        for place, cut in enumerate(cuts):
            tracks = speech_tracks(cut)
            names = [name for track in tracks for name in self._names_of(name_of(cut, track))]
            # Several utterances in one cut are judged one by one in the batch, and here as a whole.
            whole = name_of(cut).all_ids if tracks[1:] else names
            own = self.excluded.doubts(whole)
            held = held_by(own, lambda evidence: _shows_in_cut(evidence, tracks[0]))  # noqa: B023
            if held or not self.excluded.ordered.isdisjoint((*names, *whole)):
                out[place] = held
            elif own:
                doubts[name_of(cut).id] = own
        if not out and not doubts:
            return index
        kept = [None if place in out else cut for place, cut in enumerate(cuts)]
        return Request(with_cuts(index, kept), NO_NOTES.without(out), doubts)

    def _names_of(self, utterance: Utterance) -> tuple[str, ...]:
        if not self.excluded.may_name(utterance):
            return utterance.aliases
        # A suffix may be part of the manifest's own id, and only the manifest can tell.
        found = self._manifests.look_up(utterance)
        return (utterance.id, *found.all_ids)


def _shows_in_cut(evidence: Evidence, track: Any) -> bool:
    if evidence.code == "supervision-mismatch":
        return len(track.supervisions) != 1
    features, audio = stored_in(track)
    return evidence.file in (features, *audio) and is_missing(evidence.file)
