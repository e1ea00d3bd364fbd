"""Gathers evidence that rows of tokens are a batch's texts, in order, without the tokenizer."""

from __future__ import annotations

from collections.abc import Sequence

_FEWEST_PAIRS = 24
# A tokenizer is uneven, so a longer text may now and then have fewer tokens.
_CLEARLY_LONGER, _MOST_CONTRARY = 1.3, 0.15
# It is all but certain to end the same word with the same token.
_MOST_MISSPELT, _LONGEST_ENDING, _MOST_ENDINGS = 0.02, 12, 2000
_LAST_TOKENS = 4


class TextEvidence:
    def __init__(self) -> None:
        self._last = 0, 0
        self._agreeing = self._contrary = 0
        # A function that sorts by tokens agrees with the sizes of a batch that is sorted by audio.
        self._rises = self._falls = False
        # The tokens with which all rows have ended, last first, such as the end token.
        self._common: list[int] | None = None
        self._endings: dict[str, list[int]] = {}
        self._repeats = self._misspelt = 0

    @property
    def is_proof(self) -> bool:
        return (
            self._rises
            and self._falls
            and self._agreeing >= _FEWEST_PAIRS
            and self._contrary <= _MOST_CONTRARY * self._agreeing
            and self._misspelt <= _MOST_MISSPELT * self._repeats
        )

    def add(self, texts: Sequence[str], tokens: Sequence[Sequence[int]]) -> None:
        counts = list(map(len, tokens))
        self._compare_sizes([self._last, *zip(map(len, texts), counts)])
        self._rises |= len(counts) == 1 or counts != sorted(counts, reverse=True)
        self._falls |= len(counts) == 1 or counts != sorted(counts)
        for text, row in zip(texts, tokens):
            self._compare_ending(text, list(row[: -_LAST_TOKENS - 1 : -1]))

    def _compare_sizes(self, pairs: list[tuple[int, int]]) -> None:
        for (size, count), (next_size, next_count) in zip(pairs, pairs[1:]):
            if max(size, next_size) > _CLEARLY_LONGER * min(size, next_size) > 0:
                agreement = (next_size - size) * (next_count - count)
                self._agreeing += agreement > 0
                self._contrary += agreement < 0
        self._last = pairs[-1]

    def _compare_ending(self, text: str, last: list[int]) -> None:
        common = self._common = last if self._common is None else self._common
        while last[: len(common)] != common:
            common = self._common = common[:-1]
        word = text[max(text.rstrip().rfind(" "), 0) :][-_LONGEST_ENDING:]
        if word in self._endings:
            self._repeats += 1
            self._misspelt += self._endings[word][: len(common) + 1] != last[: len(common) + 1]
        elif word and len(self._endings) < _MOST_ENDINGS:
            self._endings[word] = last
