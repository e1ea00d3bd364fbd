"""Finds proof that the rows of a cross entropy are the batch's transcripts, in its order."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import compress, repeat
from operator import ne
from typing import Any, NamedTuple

from torch import Tensor

from ...device import Values
from ...losses.screened import DECODER_SLACK, LossRows
from .texts import TextEvidence

# A function that sorts its rows still matches the batches that were in that order already.
_MOST_UNMATCHED = 0.15
# A prompt and an end token come on top of at most one token for each byte.
_MOST_SPECIAL = 8


class Decoded(NamedTuple):
    """One cross entropy of a call."""

    # The targets and their losses, both (rows, tokens), and in a measured call the gain's columns.
    numbers: Sequence[Tensor]
    vocabulary: int
    ignored: int
    # The caller got a loss for each token, and so may mask its padding by itself.
    is_unreduced: bool


class DecoderRows:
    """There is one for each guarded function, since one that sorts its rows shows that in time."""

    def __init__(self) -> None:
        self._for = self._against = 0
        self._texts = TextEvidence()
        self.is_proven = False
        # The targets of its first calls, in which slips are looked for.
        self.first_labels: list[Any] = []
        # It has no other loss with rows, so its utterances are scored by cross entropy.
        self.is_scored = False

    def match(
        self, losses: Sequence[Decoded], values: Sequence[Values], transcripts: Sequence[Any]
    ) -> tuple[LossRows, Values] | None:
        """The rows of the loss that is on these transcripts, with tokens for frames."""
        if not transcripts or None in transcripts:
            return None
        are_texts = isinstance(transcripts[0], str)
        for loss, own in zip(losses, values):
            rows = (
                _of_texts(loss, own, transcripts) if are_texts else _of_ids(loss, own, transcripts)
            )
            if rows is not None:
                break
        self._for, self._against = self._for + (rows is not None), self._against + (rows is None)
        self.is_proven = self._against <= _MOST_UNMATCHED * self._for
        if rows is not None and rows.tokens is not None and are_texts:
            self._texts.add(transcripts, rows.tokens())
        self.is_proven &= self._texts.is_proof or not are_texts
        return (rows, own[2:]) if rows is not None and self.is_proven else None


def _of_texts(loss: Decoded, values: Values, texts: Sequence[str]) -> LossRows | None:
    tokens, losses, is_padded = _counted(loss, values)
    if loss.is_unreduced and not is_padded:
        return None
    for row, text in zip(tokens, texts):
        if len(row) > len(text.encode(errors="replace")) + _MOST_SPECIAL:
            return None
    return _rows(loss, tokens, losses)


def _of_ids(loss: Decoded, values: Values, transcripts: Sequence[Any]) -> LossRows | None:
    tokens, losses, is_padded = _counted(loss, values)
    for row, (own, transcript) in enumerate(zip(tokens, transcripts)):
        # A causal model is not asked for its very first token.
        if own != transcript[1:]:
            start = array("d", own).tobytes().find(array("d", transcript).tobytes())
            if start < 0:
                return None
            if not is_padded:
                # What follows may be padding that a mask or a weight takes out, or an end token.
                end = start // 8 + len(transcript) + (not loss.is_unreduced)
                tokens[row], losses[row] = own[:end], losses[row][:end]
    return _rows(loss, tokens, losses)


def _counted(loss: Decoded, values: Values) -> tuple[list[Any], list[Any], bool]:
    """Each row's tokens and their losses without the ignored ones, and whether there were any."""
    tokens, losses, is_padded = [], [], False
    for targets, each in zip(*values[:2]):
        counts = list(map(ne, targets, repeat(loss.ignored)))
        tokens.append(list(map(int, compress(targets, counts))))
        losses.append(list(compress(each, counts)))
        is_padded = is_padded or not all(counts)
    return tokens, losses, is_padded


def _rows(loss: Decoded, tokens: list[list[int]], losses: list[list[float]]) -> LossRows:
    counts = list(map(len, tokens))
    rows = LossRows(counts, tokens.copy, losses=list(map(sum, losses)), counts=counts)
    return rows._replace(vocabulary=loss.vocabulary, slack=DECODER_SLACK)
