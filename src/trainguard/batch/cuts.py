"""Leads from the cuts in a batch, which transforms rename, back to those the sampler gave."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..incidents.record import Origin

# What lhotse's samplers add to a cut that they hand to a second rank.
_DUPLICATE = re.compile(r"_dup\d+$")
# What its speed, tempo, volume and reverberation transforms add.
_PERTURBED = re.compile(r"(_(sp|tp|vp)[\d.]+|_rvb)+$")
_RANDOM_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass
class Provenance:
    # One for each supervision, and those of the sampled cuts that have none.
    origins: list[Origin]
    bare: list[Origin]


def tracks_of(cut: Any) -> list[Any]:
    """The plain cuts that a cut is mixed from, or the cut itself."""
    if type(cut).__name__ != "MixedCut":
        return [cut]
    return [leaf for track in cut.tracks for leaf in tracks_of(track.cut)]


def files_of(cut: Any) -> list[str]:
    files = []
    for track in tracks_of(cut):
        for stored in (getattr(track, "features", None), getattr(track, "recording", None)):
            if stored is not None and getattr(stored, "storage_path", None):
                key = stored.storage_key if isinstance(stored.storage_key, str) else ""
                files.append(f"{stored.storage_path}/{key}".rstrip("/"))
            sources = getattr(stored, "sources", ())
            files += [each.source for each in sources if isinstance(each.source, str)]
    return list(dict.fromkeys(files))


def origin_of(cut: Any, track: Any = None) -> Origin:
    """For a cut as the sampler gave it; `track` picks one of its tracks."""
    name = _DUPLICATE.sub("", cut.id)
    if track is None:
        tracks = tracks_of(cut)
        track = next((each for each in tracks if each.supervisions), tracks[0])
    recording = getattr(track, "recording_id", None)
    if track is not cut and _RANDOM_ID.match(name):
        # Padded or mixed before the sampler. Only if that was saved does a manifest hold this id.
        return Origin(track.id, recording, aliases=(name,))
    return Origin(name, recording)


def trace_supervisions(
    cuts: Sequence[Any], rows: Sequence[int], sampled: Iterable[Any]
) -> Provenance:
    """`cuts` and `rows` have one entry for each supervision of the batch."""
    sampled = list(sampled)
    by_track = _unique((t.id, origin_of(cut, t)) for cut in sampled for t in _spoken(cut))
    by_cut = {cut.id: cut for cut in sampled}
    met: Counter[int] = Counter()
    origins = []
    for cut, row in zip(cuts, rows):
        pairs = [(track, each) for track in _spoken(cut) for each in track.supervisions]
        track, supervision = pairs[met[row]] if met[row] < len(pairs) else (cut, None)
        met[row] += 1
        origin = _by_prefix(by_track, track.id)
        if origin is None and (whole := _by_prefix(by_cut, cut.id)) is not None:
            origin = origin_of(whole)
        if origin is None and supervision is not None:
            spoken = ((each.id, origin_of(c)) for c in sampled for each in c.supervisions)
            origin = _by_prefix(_unique(spoken), supervision.id)
        origins.append(origin or _without_sampler(cut, track))
    return Provenance(origins, [origin_of(cut) for cut in sampled if not cut.supervisions])


def match_texts(texts: Sequence[Any], sampled: Iterable[Any]) -> Provenance:
    """For a dataset that cannot return its cuts. A transcript that is not unique gets no id."""
    by_text = _unique((each.text, origin_of(cut)) for cut in sampled for each in cut.supervisions)
    return Provenance([by_text.get(text, Origin("")) for text in texts], [])


def _spoken(cut: Any) -> list[Any]:
    return [track for track in tracks_of(cut) if track.supervisions]


def _unique(pairs: Iterable[tuple[Any, Origin]]) -> dict[Any, Origin]:
    found: dict[Any, Origin | None] = {}
    for key, origin in pairs:
        found[key] = origin if found.get(key, origin) == origin else None
    return {key: origin for key, origin in found.items() if origin is not None}


def _by_prefix(known: dict[str, Any], name: str) -> Any:
    """Transforms append `_something`, so the longest known prefix is the source."""
    while name and name not in known:
        name = name.rpartition("_")[0]
    return known.get(name)


def _without_sampler(cut: Any, track: Any) -> Origin:
    origin = origin_of(cut, track)
    plain = _PERTURBED.sub("", origin.id)
    # Perturbing a cut discards its stored features, so with them the suffix is the manifest's own.
    if plain != origin.id and not track.has_features:
        return origin._replace(aliases=(*origin.aliases, plain))
    return origin
