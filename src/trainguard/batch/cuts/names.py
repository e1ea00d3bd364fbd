"""Leads from the cuts in a batch, which transforms rename, back to those the sampler gave."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from ...incidents.findings import CutTraces, Utterance
from ..nemo import NamedId
from .rooms import has_reverb, rooms_of

_REPEAT = re.compile(r"_repeat\d+")
# What `repeat` and lhotse's transforms of the audio add to an id.
_ADDED = r"_((repeat|it|sp|tp|vp|rs|ln|cl|lowpassed)-?[\d.]+|rvb|wpe)"
_SUFFIX = re.compile(rf"{_ADDED}$")
# What lhotse's samplers add to a cut that they hand to a second rank. Only lhotse's own suffixes
# can follow it, so anywhere else it is part of the manifest's id.
_DUPLICATE = re.compile(rf"_dup\d+(?=(_dup\d+|{_ADDED})*$)")
_RANDOM_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Mix(NamedTuple):
    """The cuts that were mixed into one utterance's row."""

    speech: Any
    noise: tuple[Any, ...]


class Provenance(NamedTuple):
    # One for each supervision of the batch. Only the fields that name it are set.
    names: tuple[Utterance, ...] = ()
    # The sampled cuts that have no supervision.
    unsupervised: tuple[Utterance, ...] = ()
    mixes: Mapping[int, Mix] = {}
    rates: Mapping[int, int] = {}


def is_random(name: str) -> bool:
    return _RANDOM_ID.match(name) is not None


def earlier_ids(name: str) -> list[str]:
    """`name`, and what it may have been before each suffix was added."""
    names = [name]
    while (match := _SUFFIX.search(names[-1])) is not None:
        names.append(names[-1][: match.start()])
    return names


def prefixes(name: str) -> Iterator[str]:
    """lhotse's transforms append `_something`, so a cut's first id is among these."""
    while name:
        yield name
        name = name.rpartition("_")[0]


def without_repeats(name: str, times: int) -> str:
    """`times` is how many `cuts.repeat` the cut has come through. Any earlier mark is its own."""
    for match in list(_REPEAT.finditer(name))[::-1][:times]:
        name = name[: match.start()] + name[match.end() :]
    return name


def tracks_of(cut: Any) -> list[Any]:
    """The plain cuts that a cut is mixed from, without its padding, or the cut itself."""
    if type(cut).__name__ != "MixedCut":
        return [cut]
    leaves = [leaf for track in cut.tracks for leaf in tracks_of(track.cut)]
    return [leaf for leaf in leaves if type(leaf).__name__ != "PaddingCut"] or leaves


def speech_tracks(cut: Any) -> list[Any]:
    """In a cut with no supervision at all, the first track counts as the speech."""
    tracks = tracks_of(cut)
    speech = [track for track in tracks if track.supervisions]
    if len(speech) == 1 and tracks[1:]:
        # `merge_supervisions` gives the first track the words of all, and lists their recordings.
        merged = f"{speech[0].supervisions[0].recording_id}#"
        if merged.startswith("cat#"):
            return [t for t in tracks if t is speech[0] or f"#{t.recording_id}#" in merged]
    # NeMo gives its noise a supervision that says nothing.
    if speech[1:] and _is_labelled(speech[0]):
        return list(filter(_is_labelled, speech))
    # An empty transcript is still one. The clips of a tagging task have none at all.
    if speech[1:] and speech[0].supervisions[0].text == "" and not any(map(_is_labelled, speech)):
        return speech[:1]
    return speech or tracks[:1]


def noise_tracks(cut: Any) -> list[Any]:
    speech = set(map(id, speech_tracks(cut)))
    return [track for track in tracks_of(cut) if id(track) not in speech]


def _is_labelled(track: Any) -> bool:
    return any(each.text or each.speaker for each in track.supervisions)


def files_of(cut: Any) -> list[str]:
    files = []
    for track in tracks_of(cut):
        for stored in (getattr(track, "features", None), getattr(track, "recording", None)):
            if stored is not None and getattr(stored, "storage_path", None):
                key = stored.storage_key if isinstance(stored.storage_key, str) else ""
                # A pointer into a Shar begins with the path of its tar file.
                folder = "" if stored.storage_type == "shar_ptr_array" else stored.storage_path
                files.append(f"{folder}/{key}".rstrip("/") if folder else key)
            sources = getattr(stored, "sources", ())
            files += [each.source for each in sources if isinstance(each.source, str)]
    return list(dict.fromkeys(files))


def stored_in(track: Any) -> tuple[str | None, list[str]]:
    """The local file that holds a cut's features, and those that hold its audio."""
    features, recording = (getattr(track, name, None) for name in ("features", "recording"))
    path, kind = getattr(features, "storage_path", None), getattr(features, "storage_type", "")
    if features is not None and path is not None and kind.endswith("_files"):
        path = os.path.join(path, features.storage_key)
    audio = [str(each.source) for each in getattr(recording, "sources", ()) if each.type == "file"]
    return None if path is None or kind.endswith("_url") else str(path), audio


def source_of(track: Any) -> str | None:
    """Features may be computed or dropped on the way, so the audio comes first."""
    files = files_of(track)
    return files[-1] if files else None


def name_of(cut: Any, track: Any = None) -> Utterance:
    """For a cut as the sampler gave it. `track` picks one of its tracks."""
    name = _DUPLICATE.sub("", cut.id)
    track, *others = speech_tracks(cut) if track is None else [track]
    if others and is_random(name):
        # The fault of a mixture may lie with any of its speakers.
        return Utterance("+".join(name_of(cut, t).id for t in (track, *others)), aliases=(name,))
    if isinstance(track.id, NamedId):
        return Utterance(track.id.name)
    if track is not cut and is_random(name):
        # It was padded or mixed before the sampler. A manifest saved after that holds this id.
        return name_of_track(track)._replace(aliases=(name,))
    return _named(name, track)


def name_of_track(track: Any) -> Utterance:
    if not is_random(track.id):
        return _named(track.id, track)
    # `cuts.mix` gives every track a random id, unless it is told to preserve them.
    traces = _traces(track.id, track)
    name = traces.supervision or traces.recording or track.id
    return Utterance(name, recording=traces.recording, traces=traces)


def name_without_sampler(cut: Any, track: Any = None) -> Utterance:
    """For a cut that the dataset's own transforms may have renamed as well."""
    name = name_of(cut, track)
    return name._replace(traces=name.traces and name.traces._replace(is_sampled=False))


def before_perturbation(traces: CutTraces) -> list[str]:
    """The id before its recording's transforms, for want of a manifest that has that id."""
    # Perturbing a cut discards its stored features, so with them a suffix is the manifest's own.
    perturbed = traces.perturbed and not traces.has_features
    return earlier_ids(traces.id)[1:][-1:] if perturbed else []


def trace_supervisions(
    cuts: Sequence[Any], rows: Sequence[int], sampled: Iterable[Any]
) -> Provenance:
    """`cuts` and `rows` have one entry for each supervision of the batch."""
    sampled = list(sampled)
    by_track = _unique((t.id, name_of(cut, t)) for cut in sampled for t in speech_tracks(cut))
    by_cut = {cut.id: cut for cut in sampled}
    by_supervision = cache(partial(_by_supervision, sampled))
    names = []
    for cut, track, supervision in _supervised(cuts, rows):
        name = by_prefix(by_track, track.id)
        if name is None and supervision is not None:
            name = by_prefix(by_supervision(), supervision.id)
        if name is None and (whole := by_prefix(by_cut, cut.id)) is not None:
            name = name_of(whole)
        names.append(name or name_without_sampler(cut, track))
    unsupervised = tuple(name_of(cut) for cut in sampled if not cut.supervisions)
    return Provenance(tuple(names), unsupervised, mixes_of(cuts, rows), rates_of(cuts))


def trace_cuts(cuts: Sequence[Any], sampled: Sequence[Any]) -> tuple[Utterance, ...]:
    """For a batch with one row for each cut, however many utterances that holds."""
    by_cut = {cut.id: cut for cut in sampled}
    firsts = trace_supervisions(cuts, range(len(cuts)), sampled).names
    return tuple(
        name_of(by_prefix(by_cut, cut.id) or cut) if speech_tracks(cut)[1:] else first
        for cut, first in zip(cuts, firsts)
    )


def _supervised(cuts: Sequence[Any], rows: Sequence[int]) -> Iterator[tuple[Any, Any, Any]]:
    """For each supervision of a batch: its cut, the track that carries it, and itself."""
    met: Counter[int] = Counter()
    for cut, row in zip(cuts, rows):
        pairs = [(track, each) for track in tracks_of(cut) for each in track.supervisions]
        yield cut, *(pairs[met[row]] if met[row] < len(pairs) else (cut, None))
        met[row] += 1


def mixes_of(cuts: Sequence[Any], rows: Sequence[int]) -> dict[int, Mix]:
    """A room's impulse response counts as mixed in too."""
    is_mixed = "MixedCut" in [type(cut).__name__ for cut in cuts]
    if not is_mixed and not has_reverb(cuts):
        return {}
    return {
        index: Mix(track, mixed_into(cut))
        for index, (cut, track, _) in enumerate(_supervised(cuts, rows))
        if len(tracks_of(cut)) > 1 or has_reverb([track])
    }


def mixed_into(cut: Any) -> tuple[Any, ...]:
    return *noise_tracks(cut), *(room for track in tracks_of(cut) for room in rooms_of(track))


def rates_of(cuts: Sequence[Any]) -> dict[int, int]:
    rates: dict[int, int] = {}
    for index, cut in enumerate(cuts):
        # A cut with neither a recording nor features has no rate.
        rate = getattr(cut, "sampling_rate", None)
        if rate is not None:
            rates.setdefault(rate, index)
    return rates


def match_texts(texts: Sequence[Any], sampled: Iterable[Any], adds_noise: bool) -> Provenance:
    """For a dataset that cannot return its cuts. A transcript that is not unique gets no id."""
    found = [(cut, track) for cut in sampled for track in speech_tracks(cut)]
    places = _unique(
        (each.text, place) for place, (_, track) in enumerate(found) for each in track.supervisions
    )
    names, mixes = [], {}
    for index, text in enumerate(texts):
        if not isinstance(text, str) or text not in places:
            names.append(Utterance(""))
            continue
        cut, track = found[places[text]]
        names.append(name_of(cut, track))
        if adds_noise or len(tracks_of(cut)) > 1 or has_reverb([track]):
            mixes[index] = Mix(track, mixed_into(cut))
    return Provenance(tuple(names), mixes=mixes)


def by_prefix(known: Mapping[str, Any], name: str) -> Any:
    return next((known[each] for each in prefixes(name) if each in known), None)


def _named(name: str, track: Any) -> Utterance:
    traces = _traces(name, track)
    return Utterance(name, recording=traces.recording, traces=traces)


def _traces(name: str, track: Any) -> CutTraces:
    return CutTraces(
        name,
        track.supervisions[0].id if track.supervisions else None,
        getattr(track, "recording_id", None),
        track.start,
        track.duration,
        track.has_features,
        bool(getattr(getattr(track, "recording", None), "transforms", None)),
        source_of(track),
        len(track.supervisions),
        is_sampled=True,
    )


def _by_supervision(sampled: list[Any]) -> dict[str, Utterance]:
    tracks = ((cut, track) for cut in sampled for track in speech_tracks(cut))
    return _unique((s.id, name_of(cut, track)) for cut, track in tracks for s in track.supervisions)


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """A key that has two different values maps to neither."""
    found: dict[Any, Any] = {}
    for key, value in pairs:
        found[key] = value if found.get(key, value) == value else None
    return {key: value for key, value in found.items() if value is not None}
