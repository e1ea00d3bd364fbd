"""The checks of one transcribed span, which every format of manifest ends in."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ...explain.batch.rules import Rules
from ...incidents.findings import Fault
from ...layouts.lhotse import LHOTSE_AUDIO, LHOTSE_FEATURES
from ...losses.rows import ctc_frames_needed, unalignable
from . import tokens
from .notes import Note
from .options import FRAME_SHIFT, PRUNE_RANGE, Options


class SpanChecker:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.rules = Rules(options.limits, LHOTSE_FEATURES)
        self.audio_rules = Rules(options.limits, LHOTSE_AUDIO)
        self._tokenize = tokens.tokenizer(options.tokens) if options.tokens else None
        self._subsample = tokens.subsampling(options.subsampling or "1")

    def frame_shift(self, notes: list[Note]) -> float:
        """For an utterance that has no stored features."""
        if self._tokenize is not None:
            notes.append(Note.USUAL_SHIFT)
        return self.options.frame_shift or FRAME_SHIFT

    def faults(
        self, text: Any, span: tuple[int, int, int] | None, notes: list[Note]
    ) -> list[Fault]:
        """`span` is the start, the length and the width of the row in frames, if they are known."""
        faults = [span and self.rules.span(*span), self.rules.text(text)]
        # What training drops from the batch never reaches its loss.
        if self._tokenize is not None and text and not any(faults):
            notes.append(Note.TOKENIZED)
            encoded, unknown = self._tokenize(text)
            faults += self._token_faults(encoded, unknown)
            if span is not None:
                faults.append(self._alignment(encoded, max(self._subsample(span[1]), 0), notes))
        return [fault for fault in faults if fault]

    def _token_faults(self, encoded: Sequence[Any], unknown: int) -> Iterator[Fault | None]:
        if encoded:
            yield self.rules.tokens(len(encoded))
        if unknown > self.options.max_unknown * len(encoded):
            found = f"has {unknown} unknown tokens in {len(encoded)}"
            yield Fault("unknown-tokens", "dropped", found)

    def _alignment(self, encoded: Sequence[Any], frames: int, notes: list[Note]) -> Fault | None:
        size = len(encoded)
        if self.options.loss != "rnnt":
            if frames < 2 * size and frames < (needed := ctc_frames_needed(encoded)):
                return unalignable(0, frames, needed, size)
            return None
        width = PRUNE_RANGE if self.options.prune_range is None else self.options.prune_range
        if not width:
            # A transducer that is not pruned can emit any number of tokens on one frame.
            return None if frames else unalignable(0, frames, 1, size)
        # A frame emits one token fewer than the range is wide.
        needed = max(math.ceil(size / (width - 1)), 1)
        if frames < needed:
            fault = unalignable(0, frames, needed, size)
            return fault._replace(found=f"{fault.found} at a prune range of {width}")
        if frames < size:
            notes.append(Note.DENSE)
        return None


checker_for = functools.lru_cache(maxsize=1)(SpanChecker)
