"""Looks utterances up in a manifest: their transcripts, their audio, and where they gather."""

from __future__ import annotations

import base64
import copy
import json
import math
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...batch.cuts.names import earlier_ids
from ...incidents.record import UsageError
from ...incidents.text import count, describe_error
from ..scan import manifest
from ..sources import FLAG, runs_or_fetches
from ..wav import as_wav

MOST_SHOWN = 20
REFUSED = f"Reading it would run a command or fetch a URL. If you trust the manifest, add {FLAG}."
# So many bytes of audio go into one page, and so many seconds of one cut.
MOST_AUDIO_BYTES, _MOST_SECONDS = 24 * 2**20, 30
_FEWEST_TO_GATHER = 3
# A speaker or recording is named if chance would give it so many suspects this rarely.
_CHANCE = 0.01


class Gathering(NamedTuple):
    kind: str
    name: str
    suspects: int
    cuts: int


class Listening:
    def __init__(
        self,
        suspects: Collection[str],
        shown: Collection[str],
        paths: Sequence[Path],
        allow_commands: bool = False,
    ) -> None:
        """Gatherings are counted over the `suspects`. Only the `shown` can be played."""
        suspects, shown = set(suspects), set(shown)
        # lhotse adds suffixes to a cut's id, so the manifest may know it by an earlier one.
        wanted: dict[str, list[str]] = {}
        for later in suspects | shown:
            for name in earlier_ids(later):
                wanted.setdefault(name, []).append(later)
        self._cuts: dict[str, dict[str, Any]] = {}
        # For a cut of a Shar: the tar file that holds its audio.
        self._tars: dict[str, Path | None] = {}
        self._groups: dict[str, set[tuple[str, str]]] = {}
        self._sizes: Counter[tuple[str, str]] = Counter()
        self._total = 0
        manifests = (pair for path in paths for pair in _manifests_in(path))
        for cut, tar in ((cut, tar) for path, tar in manifests for cut in _cuts_in(path)):
            groups = _groups_of(cut)
            self._total += 1
            self._sizes.update(groups)
            for name in wanted.get(cut["id"], ()):
                if name == cut["id"] or name not in self._groups:
                    self._groups[name] = groups
                    if name in shown:
                        self._cuts[name], self._tars[name] = cut, tar
        self._groups = {name: own for name, own in self._groups.items() if name in suspects}
        self.missing = len(suspects) - len(self._groups)
        self.refused = {
            name for name, cut in self._cuts.items() if not allow_commands and runs_or_fetches(cut)
        }
        self._room = MOST_AUDIO_BYTES

    def text_of(self, name: str) -> str | None:
        cut = self._cuts.get(name)
        if cut is None:
            return None
        return " ".join(str(each.get("text") or "") for each in _supervisions(cut))

    def gatherings(self) -> list[Gathering]:
        found = Counter(group for groups in self._groups.values() for group in groups)
        share, tests = len(self._groups) / max(self._total, 1), len(self._sizes)
        return [
            Gathering(*group, number, self._sizes[group])
            for group, number in found.most_common()
            if number >= _FEWEST_TO_GATHER
            and _log_chance(number, share * self._sizes[group]) < math.log(_CHANCE / tests)
        ][:10]

    def audio_of(self, name: str) -> tuple[str | None, str]:
        """A data URI if the cut can be played, and a remark."""
        if name not in self._cuts:
            return None, "It is not in the manifest."
        if name in self.refused:
            return None, REFUSED
        from lhotse.serialization import deserialize_item

        from ..scan.formats.shar import stored_for

        try:
            # lhotse takes the dict apart as it reads it.
            cut: Any = deserialize_item(copy.deepcopy(self._cuts[name]))
            if (tar := self._tars[name]) is not None:
                cut.recording = stored_for(cut.id, tar)
            if not cut.has_recording:
                return None, "Its cut has no recording."
            is_long = cut.duration > _MOST_SECONDS
            samples = (cut.truncate(duration=_MOST_SECONDS) if is_long else cut).load_audio()
        except Exception as error:
            return None, f"Its audio cannot be read: {describe_error(error, 200)}."
        mono = np.nan_to_num(samples).mean(0)
        # Each clip is brought to the same peak, so that a quiet one can be heard.
        content = as_wav(0.9 * mono / max(np.abs(mono).max(), 1e-4), cut.sampling_rate)
        if len(content) > self._room:
            return None, "The page has no room left for its audio."
        self._room -= len(content)
        remark = f"These are the first {_MOST_SECONDS} s of {cut.duration:.0f}." if is_long else ""
        return "data:audio/wav;base64," + base64.b64encode(content).decode(), remark


def _manifests_in(path: Path) -> list[tuple[Path, Path | None]]:
    """Each comes with the tar file of its audio, if it is a shard of a Shar."""
    if not path.is_dir():
        return [(path, None)]
    from ..scan.formats.shar import shards_in

    shards = [(path / name, fields.get("recording")) for name, fields in shards_in(path).items()]
    if not shards:
        raise UsageError(f"--cuts {path} is a folder, and no Shar. Give a lhotse cut manifest.")
    return shards


def _cuts_in(path: Path) -> Any:
    good = bad = 0
    for record in manifest.read(path):
        try:
            cut = json.loads(record.text)
        except (ValueError, RecursionError):
            cut = None
        if (
            isinstance(cut, dict)
            and isinstance(cut.get("id"), str)
            and {"supervisions", "tracks"} & cut.keys()
        ):
            good += 1
            yield cut
        else:
            bad += 1
    if not good:
        raise UsageError(
            f"--cuts {path} holds no cut in its {count(bad, 'line')}. Give the lhotse cut manifest "
            "that the run trained on."
        )


def _supervisions(cut: Any) -> list[dict[str, Any]]:
    own = [each for each in cut.get("supervisions") or () if isinstance(each, dict)]
    tracks = (track.get("cut") for track in cut.get("tracks") or () if isinstance(track, dict))
    return own + [
        each for track in tracks if isinstance(track, dict) for each in _supervisions(track)
    ]


def _groups_of(cut: Any) -> set[tuple[str, str]]:
    keys = {"speaker": "speaker", "recording": "recording_id"}
    pairs = ((kind, each.get(key)) for each in _supervisions(cut) for kind, key in keys.items())
    return {(kind, str(name)) for kind, name in pairs if name is not None}


def _log_chance(number: int, expected: float) -> float:
    """The Chernoff bound on the log of the chance of so many, where `expected` is the mean."""
    return number - expected - number * math.log(number / expected) if number > expected else 0.0
