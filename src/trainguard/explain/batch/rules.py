"""The rules for one utterance, on plain numbers. Training and `trainguard scan` share them."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from ...incidents.findings import Fault
from ...layouts.view import Kind
from ...settings import Limits


class Rules:
    def __init__(
        self, limits: Limits, kind: Kind, cuts_short: bool = False, doubts_unit: bool = False
    ) -> None:
        """`cuts_short` says that the collate function keeps the whole length of a row it cuts.

        With `doubts_unit`, the lengths may count the model's frames, and the audio go on past them.
        """
        self.limits, self._cuts_short, self.doubts_unit = limits, cuts_short, doubts_unit
        self.min_frames = kind.fewest_frames(limits)
        self.overshoot = limits.max_overshoot * kind.frame_size
        self.unit = kind.unit

    def span(self, start: int, length: int, width: int) -> Fault | None:
        unit, most = self.unit, self.limits.max_frames
        past = start + length - width
        if length <= 0:
            return Fault("bad-length", "dropped", f"has a length of {length}")
        if not 0 <= start < width:
            return Fault("bad-length", "dropped", f"starts at {start}, outside its {width} {unit}")
        if past > self.overshoot and not self._cuts_short:
            return Fault("bad-length", "dropped", _overshoot(start + length, width, unit))
        kept = length - max(past, 0)
        if kept < self.min_frames:
            return Fault("too-short", "dropped", f"has {kept} {unit}, under {self.min_frames}")
        if most is not None and kept > most:
            return Fault("too-long", "dropped", f"has {kept} {unit}, over {most}")
        if past > 0 and not self._cuts_short:
            # Rounding gives such a length to sound cuts too, as when lhotse concatenates them.
            found = _overshoot(start + length, width, unit)
            return Fault("bad-length", "repaired", found, own=False)
        return None

    def tokens(self, count: int, width: int | None = None, unit: str = "tokens") -> Fault | None:
        most = self.limits.max_tokens
        if count < 0 or (width is not None and count > width):
            return Fault("bad-length", "dropped", f"has a target length of {count}, in {width}")
        if count == 0:
            return Fault("empty-text", "logged", "has an empty transcript", own=False)
        if most is not None and count > most:
            return Fault("too-long", "dropped", f"has {count} {unit}, over {most} tokens")
        return None

    def text(self, text: Any) -> Fault | None:
        if text is None:
            return Fault("empty-text", "dropped", "has None for a transcript")
        if not isinstance(text, str):
            return None
        # The guard has no tokenizer, so it counts words, of which there are at most as many.
        words = len(text.split()) if self.limits.max_tokens is not None else len(text.strip())
        return self.tokens(words, unit="words")

    def values(self, frames: NDArray[Any]) -> Fault | None:
        """`frames` is one utterance, time first."""
        low, high = float(frames.min()), float(frames.max())
        if not self.in_range(low, high):
            worst = high if not high <= self.limits.max_abs else low
            return Fault("non-finite-input", "dropped", f"holds {worst:.3g}")
        # The first and the last frame nearly always differ, which saves a pass over the rest.
        if len(frames) > 1 and (frames[0] == frames[-1]).all() and (frames == frames[0]).all():
            found = f"is constant for {len(frames)} {self.unit}"
            return Fault("constant-input", "logged", found, own=False)
        return None

    def in_range(self, low: float, high: float) -> bool:
        most = self.limits.max_abs
        return -most <= low and high <= most and high - low < float("inf")


def _overshoot(end: int, width: int, unit: str) -> str:
    return f"ends at {end}, past the width of {width} {unit}"
