"""The sizes of the batches that fitted in memory."""

from __future__ import annotations

from collections.abc import Sequence
from operator import length_hint

from ...incidents.findings import Utterance
from ...incidents.text import count
from ..batch_info import CallBatch


def text_size(utterance: Utterance) -> int:
    return length_hint(utterance.transcript)


class BatchSizes:
    """Remembers the largest training batch that fitted, to compare one that does not with."""

    def __init__(self) -> None:
        # Each is a number of rows, and the length of the longest.
        self._largest = self._latest = (0, 0)
        # The size of the longest transcript that has passed, and of the latest batch's.
        self._longest_text = self._latest_text = 0
        self._failures = 0
        # In the last batch that did not fit, the text stood out more than the audio.
        self.blames_text = False

    def note_call(self, batches: Sequence[CallBatch]) -> None:
        """The call before this one has got through its backward pass by now."""
        if self._latest[0] * self._latest[1] > self._largest[0] * self._largest[1]:
            self._largest = self._latest
        lengths: list[int] = []
        self._longest_text, self._latest_text = max(self._longest_text, self._latest_text), 0
        for batch in batches:
            lengths += batch.utterances.columns.lengths
            texts = map(length_hint, batch.utterances.columns.transcripts)
            self._latest_text = max(self._latest_text, *texts, 0)
        self._latest = len(lengths), max(lengths, default=0)

    def note_failure(self, held: Sequence[Utterance]) -> str:
        """Returns the sizes, in sentences to be appended to another."""
        self._latest, self._failures = (0, 0), self._failures + 1
        self._latest_text, self.blames_text = 0, False
        if not held:
            return ""
        longest, (rows, length) = max(held, key=lambda each: each.length), self._largest
        passed = f"The largest batch that passed had {count(rows, 'row')} of up to {length}."
        wordiest = max(held, key=text_size)
        audio = len(held) * longest.length / max(rows * length, 1)
        self.blames_text = bool(self._longest_text) and text_size(
            wordiest
        ) / self._longest_text > max(audio, 1)
        if self.blames_text:
            return (
                f" Its longest transcript, that of {wordiest.id}, has a length of "
                f"{text_size(wordiest)}. The longest that passed had {self._longest_text}."
            )
        return (
            f" The longest of its {count(len(held), 'row')} is {longest.id}, with a length of "
            f"{longest.length}. {passed if rows else 'No batch has passed yet.'}"
        )

    def advice(self) -> str:
        if self._failures < 2:
            return ""
        return f"Memory has run out {self._failures} times, so lower the batch's duration."
