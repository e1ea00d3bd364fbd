"""The demo's data: a generated corpus with faults in it, or spoken digits."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from lhotse import CutSet, Fbank, FbankConfig, NumpyFilesWriter, Recording, SupervisionSegment
from lhotse.utils import fastcopy

from ...incidents.record import UsageError
from ...incidents.text import describe_error
from ..wav import as_wav

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
LETTERS = sorted(set("".join(WORDS)))
FEATURES = 40
_RATE = 8000
_DIGIT_FILE = re.compile(r"(\d)_.+_(\d+)")
Advance = Callable[[float], object]


def generate(
    folder: Path, size: int = 400, advance: Advance = lambda share: None, faults: bool = True
) -> tuple[Any, Any]:
    """Training and held-out cuts in which each letter is a tone. Writes `cuts.jsonl.gz`."""
    random = np.random.default_rng(0)
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    writer = NumpyFilesWriter(folder / "features")
    total = size + size // 5
    # Spread over the training cuts: at each place, what is wrong there.
    kinds = ["clipped", "overlap", "clipped", "nan", "tiny", "missing", "clipped", "overlap"]
    planted = {size * (index + 1) // (len(kinds) + 1): kind for index, kind in enumerate(kinds)}
    # Nothing is malformed in this one, so only its loss can give it away.
    mislabelled = size // 2 + 7
    cuts = []
    for index in range(total):
        fault = planted.get(index) if faults else None
        word = "three" if fault else WORDS[index % len(WORDS)]
        samples = _speak(word, random)
        samples = samples[: {"clipped": 1200, "tiny": 480}.get(fault or "")]
        path = folder / "audio" / f"tones-{index:03}.wav"
        path.write_bytes(as_wav(samples, _RATE))
        text = WORDS[(index + 1) % len(WORDS)] if faults and index == mislabelled else word
        cuts.append(_damage(_cut(path, text, writer), fault, path))
        advance(1 / total)
    training = CutSet.from_cuts(cuts[:size])
    training.to_file(folder / "cuts.jsonl.gz")
    return training, CutSet.from_cuts(cuts[size:])


def digits(source: Path, folder: Path, advance: Advance = lambda share: None) -> tuple[Any, Any]:
    """Recordings 0 to 4 of each speaker and digit are held out, as the dataset's authors ask."""
    named = [(p, m) for p in sorted(source.glob("*.wav")) if (m := _DIGIT_FILE.fullmatch(p.stem))]
    writer = NumpyFilesWriter(folder / "features")
    training, held_out = [], []  # type: ignore[var-annotated]
    for path, match in named:
        try:
            cut = _cut(path.absolute(), WORDS[int(match[1])], writer)
        except Exception as error:
            raise UsageError(f"Cannot read {path}: {describe_error(error)}. Remove it.") from error
        (held_out if int(match[2]) < 5 else training).append(cut)
        advance(1 / len(named))
    if not training or not held_out:
        raise UsageError(
            f"{source} needs files named {{digit}}_{{speaker}}_{{index}}.wav, some with an index "
            f"under 5 to hold out and some above. It has {len(held_out)} and {len(training)}."
        )
    CutSet.from_cuts(training).to_file(folder / "cuts.jsonl.gz")
    return CutSet.from_cuts(training), CutSet.from_cuts(held_out)


def _speak(word: str, random: np.random.Generator) -> Any:
    parts: list[Any] = []
    for letter in word:
        time = np.arange(int(random.uniform(0.09, 0.14) * _RATE)) / _RATE
        pitch = (300 + 220 * LETTERS.index(letter)) * random.uniform(0.97, 1.03)
        parts += [np.zeros(320), np.sin(2 * np.pi * pitch * time) * np.hanning(len(time))]
    voice = np.concatenate([*parts, np.zeros(640)]) * random.uniform(0.2, 0.6)
    return voice + random.normal(0, 0.02, len(voice))


def _cut(path: Path, text: str, writer: Any) -> Any:
    cut = Recording.from_file(path).to_cut()
    cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=text)]
    extractor = Fbank(FbankConfig(sampling_rate=cut.sampling_rate, num_mel_bins=FEATURES))
    return cut.compute_and_store_features(extractor, writer)


def _damage(cut: Any, fault: str | None, audio: Path) -> Any:
    stored = Path(cut.features.storage_path, cut.features.storage_key)
    if fault == "overlap":
        cut.supervisions.append(
            fastcopy(cut.supervisions[0], id=f"{cut.id}-b", start=0.1, duration=0.5)
        )
    elif fault == "nan":
        features = np.load(stored)
        features[20:26] = np.nan
        np.save(stored, features)
    elif fault == "missing":
        stored.unlink()
        audio.unlink()
    return cut
