"""What a scan keeps of each record, and the findings that take all records to see."""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from ...incidents.findings import Action, Finding, Utterance
from .checked import Checked

# An outlier lasts this many times the median, and longer than the utterances of the usual corpora.
_OUTLIER_TIMES, _OUTLIER_SECONDS = 10, 40


class Ledger:
    """A manifest may have millions of records, so each costs few bytes whatever its name is."""

    def __init__(self, names: IO[bytes]) -> None:
        """`names` is an empty file for the ledger's own use."""
        self._names, self._ends = names, array("Q", [0])
        self._digests: set[bytes] = set()
        self._seconds, self._rates, self._features = array("f"), array("I"), array("I")
        self._channels = bytearray()
        self.lines, self.bad = array("Q"), bytearray()

    def add(self, checked: Checked, line: int, is_bad: bool) -> None:
        self._ends.append(self._ends[-1] + self._names.write(_encoded(checked.id or "")))
        self.lines.append(line)
        self._seconds.append(checked.seconds or 0)
        self._rates.append(_small(checked.sampling_rate))
        self._features.append(_small(checked.features))
        self._channels.append(min(checked.channels, 255))
        self.bad.append(is_bad)

    def is_new(self, key: str) -> bool:
        before = len(self._digests)
        self._digests.add(hashlib.blake2b(_encoded(key), digest_size=15).digest())
        return len(self._digests) > before

    def name(self, index: int) -> str:
        self._names.seek(self._ends[index])
        name = self._names.read(self._ends[index + 1] - self._ends[index])
        self._names.seek(self._ends[-1])
        return name.decode(errors="surrogatepass")

    def other_rates(self, cuts: Sequence[range]) -> Iterator[tuple[int, Finding]]:
        """`cuts` are the places of lhotse's cuts."""
        for index, found in self._minorities(self._rates, "a sampling rate of {} Hz"):
            is_cut = any(index in places for places in cuts)
            # lhotse's extractors take one rate. Stored features need none, and others resample.
            remedy: Action = "dropped" if is_cut and not self._features[index] else "logged"
            fix = None if is_cut else "Resample the file, unless your loader does."
            yield index, self._finding(index, "mixed-sampling-rate", found, remedy, fix)

    def other_shapes(self) -> Iterator[tuple[int, Finding]]:
        for index, found in self._minorities(self._features, "{} features"):
            yield index, self._finding(index, "bad-shape", found, "dropped")

    def other_channels(self) -> Iterator[tuple[int, Finding]]:
        fix = "Give all files the same channels, unless your loader selects one or mixes them."
        for index, found in self._minorities(self._channels, "a channel count of {}"):
            yield index, self._finding(index, "bad-shape", found, "logged", fix)

    def outliers(self) -> Iterator[tuple[int, Finding]]:
        seconds = np.frombuffer(self._seconds, np.float32)
        known = seconds[seconds > 0]
        if not known.size:
            return
        # The lower median, so that one of two utterances can be an outlier.
        median = float(np.partition(known, (known.size - 1) // 2)[(known.size - 1) // 2])
        limit = max(_OUTLIER_TIMES * median, _OUTLIER_SECONDS)
        for index in np.flatnonzero(seconds > limit).tolist():
            if not self.bad[index]:
                found = f"lasts {seconds[index]:.1f} s, and the median is {median:.1f} s"
                yield index, self._finding(index, "long-outlier", found, "logged")

    def _minorities(self, values: Sequence[int], phrase: str) -> Iterator[tuple[int, str]]:
        counts = Counter(values)
        counts.pop(0, None)
        if len(counts) < 2:
            return
        usual, number = counts.most_common(1)[0]
        others = f"{number} of {sum(counts.values())} have {phrase.format(usual)}"
        for index, value in enumerate(values):
            if value not in (0, usual):
                yield index, f"has {phrase.format(value)}, and {others}"

    def _finding(
        self, index: int, code: str, found: str, remedy: Action, fix: str | None = None
    ) -> Finding:
        name = self.name(index)
        return Finding(code, f"{name} {found}.", remedy, fix=fix, named=(Utterance(name),))


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _small(number: int | None) -> int:
    return number if number is not None and 0 < number < 2**32 else 0
