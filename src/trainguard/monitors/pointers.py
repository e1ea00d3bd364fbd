"""Says what the targets and the model point at, where a run is not learning."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from operator import eq

import numpy as np

from ..incidents.findings import Finding
from ..incidents.text import some
from ..watch.loss import order
from ..watch.model.models import ModelGuard
from ..watch.step.optimizers import Optimizers
from .plateau import Plateau
from .protocol import Trained

# A run's first tokens tell whether the tokenizer fits the text.
_FEWEST_TOKENS, _FEWEST_ROWS, _SMALLEST_VOCABULARY = 200, 12, 16
# Unknown letters leave only the word boundary. An unknown word of BPE is one token and a boundary.
_MOST_OF_ONE, _MOST_OF_TWO = 0.7, 0.95
_ROWS_COMPARED = 500
# Real transcripts grow with their audio, at a correlation far above this.
_UNRELATED, _RELATED, _VARIED = 0.15, 0.5, 0.15
# No run starts slowly for want of a higher rate than this.
_HUGE_RATE = 2.0


class Pointers:
    def __init__(self, models: ModelGuard, optimizers: Optimizers) -> None:
        self._models, self._optimizers = models, optimizers
        self._tokens: Counter[int] | None = Counter()
        self._rows, self._has_repeats = 0, False
        # The length of each of the latest measured rows, and that of its transcript.
        self._sizes: deque[tuple[int, int]] = deque(maxlen=_ROWS_COMPARED)
        self._blank: int | None = None

    def note_rows(self, call: Trained) -> list[Finding]:
        """For each measured call."""
        columns, rows = call.info.utterances.columns, next(iter(call.rows), call.decoder)
        texts = [len(each) for each in columns.transcripts if isinstance(each, (str, list))]
        if len(texts) == len(columns.lengths):
            self._sizes += zip(columns.lengths, texts)
        for fault in (fault for each in call.rows for fault in each.faults):
            self._blank = fault.details.get("blank", self._blank)
        if rows is None or rows.tokens is None or self._tokens is None:
            return []
        if rows is call.decoder and order.on_one_line(columns.lengths or [0], rows.frames):
            # These are labels of frames, of which silence may well be most.
            return []
        for row in rows.tokens():
            self._tokens.update(row)
            self._has_repeats |= any(map(eq, row, row[1:]))
        self._rows += len(rows.frames)
        if sum(self._tokens.values()) < _FEWEST_TOKENS or self._rows < _FEWEST_ROWS:
            return []
        tokens, self._tokens = self._tokens, None
        is_large = rows.vocabulary >= _SMALLEST_VOCABULARY
        return _mostly_one_id(tokens, self._has_repeats) if is_large else []

    def has_cause(self, rate: float | None) -> bool:
        """Whether anything rules out that a plateau is only a slow start."""
        correlation = self._correlation()
        return (rate or 0) >= _HUGE_RATE or (correlation is not None and correlation < _UNRELATED)

    def advice(
        self, plateau: Plateau, call: Trained, blank_share: float | None, rate: float | None
    ) -> Finding:
        found = f"the model is not learning. Since {plateau.since} the loss has stayed near "
        found += f"{plateau.loss:.3g} for each token, with an audio gain of {plateau.gain:.2f}"
        found += "." if blank_share is None else f", and {blank_share:.0%} of the frames are blank."
        cause, seen, fix = next(self._causes(call, rate))
        details = {"cause": cause, "level": plateau.loss, "audio_gain": plateau.gain, "rate": rate}
        return Finding("not-learning", f"{found} {seen}", "logged", fix=fix, details=details)

    def _causes(self, call: Trained, rate: float | None) -> Iterator[tuple[str, str, str | None]]:
        """The surest comes first."""
        correlation = self._correlation()
        if correlation is not None and correlation < _UNRELATED:
            seen = "Longer audio has no longer text, so the transcripts may belong to other audio."
            yield (
                "transcripts",
                seen,
                "Check that ids, paths and texts were sorted and joined alike.",
            )
        if self._blank is not None:
            seen = f"The blank id {self._blank} is also a real token of the targets."
            yield "blank", seen, "Pass the blank's own id to the loss, as blank=."
        if heads := self._idle_heads(call):
            seen = f"The head, {some(heads)}, is frozen or in no optimizer."
            yield "head", seen, "Unfreeze it, and create the optimizer after the last change."
        if correlation is not None and correlation > _RELATED:
            seen = "The transcripts are as long as their audio, so the output ignores the input."
            fix = "Check the features, and try another learning rate"
            yield "output", seen, fix + (f" than {rate:.3g}." if rate else ".")
        yield (
            "unknown",
            "The output ignores the input, or the transcripts are of other audio.",
            None,
        )

    def _correlation(self) -> float | None:
        """It is `None` unless the lengths of both audio and text vary."""
        sizes = np.array(self._sizes, float).T
        if (
            len(self._sizes) < _ROWS_COMPARED // 5
            or (sizes.std(1) <= _VARIED * sizes.mean(1)).any()
        ):
            return None
        return float(np.corrcoef(sizes)[0, 1])

    def _idle_heads(self, call: Trained) -> list[str]:
        """The matrices with a row for each token, if none of them trains."""
        sizes = {rows.vocabulary for rows in filter(None, (*call.rows, call.decoder))}
        held = set(map(id, self._optimizers.parameters()))
        heads = {
            # A pretrained decoder, such as an LLM, is often frozen on purpose.
            name: id(each) in held if each.requires_grad else not call.rows
            for model in self._models
            for name, each in model.named_parameters()
            if each.dim() > 1 and len(each) in sizes
        }
        return [] if any(heads.values()) else list(heads)


def _mostly_one_id(tokens: Counter[int], has_repeats: bool) -> list[Finding]:
    total, commonest = sum(tokens.values()), tokens.most_common(2)
    (token, number), both = commonest[0], sum(number for _, number in commonest)
    if number < _MOST_OF_ONE * total and (has_repeats or both < _MOST_OF_TWO * total):
        return []
    found = f"{number / total:.0%} of the target tokens are one id, {token}"
    found += (
        "." if number >= _MOST_OF_ONE * total else f", and nearly all others {commonest[1][0]}."
    )
    fix = "If that stands for an unknown token, the text does not fit the vocabulary, as when "
    fix += "lower-case text meets an upper-case one."
    return [Finding("unknown-tokens", found, "logged", fix=fix, details={"token": token})]
