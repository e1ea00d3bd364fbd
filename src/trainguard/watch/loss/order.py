"""Tests whether rows are in the order of a batch's utterances, by their lengths and transcripts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

Tokens = Sequence[int]


def in_step(lengths: Sequence[int], frames: Sequence[int]) -> bool:
    """Subsampling gives equal lengths equal frames, and never makes the longer row the shorter."""
    pairs = sorted(set(zip(lengths, frames)))
    ranked = list(map(itemgetter(1), pairs))
    return len(dict(pairs)) == len(pairs) and ranked == sorted(ranked)


def on_one_line(lengths: Sequence[int], frames: Sequence[int]) -> bool:
    """Whether one rate of subsampling turns these lengths into these frames."""
    (shortest, fewest), (longest, most) = min(zip(lengths, frames)), max(zip(lengths, frames))
    rate = (most - fewest) / max(longest - shortest, 1)
    fits = (abs(fewest + rate * (n - shortest) - f) < 1 for n, f in zip(lengths, frames) if f > 0)
    return in_step(lengths, frames) and all(fits)


def is_sorted(values: Sequence[int]) -> bool:
    return list(values) in (sorted(values), sorted(values, reverse=True))


def looks_sorted(lengths: Sequence[int], frames: Sequence[int]) -> bool:
    """Whether sorting the rows by length would move some, and would explain `frames` too."""
    return any(
        list(frames) == sorted(frames, reverse=down)
        and list(lengths) != sorted(lengths, reverse=down)
        for down in (True, False)
    ) and (len(set(frames)) > 1 or not is_sorted(lengths))


def spells(pairs: Iterable[tuple[Any, Tokens]]) -> bool:
    """Whether each transcript becomes its tokens symbol by symbol, under one rule for all."""
    table: dict[Any, int] = {}
    for transcript, tokens in pairs:
        if not isinstance(transcript, (str, list, tuple)) or len(transcript) != len(tokens):
            return False
        for symbol, token in zip(transcript, tokens):
            # Token ids may all be shifted by one number, and letters may map to any ids.
            key, value = (None, token - symbol) if type(symbol) is int else (str(symbol), token)
            if table.setdefault(key, value) != value:
                return False
    return True


def compare_sizes(first: Any, second: Any) -> int:
    """1 if the first transcript must have more tokens, -1 if fewer, and 0 if that is open."""
    if not all(isinstance(each, (str, list, tuple)) for each in (first, second)):
        return 0
    if all(type(symbol) is int for symbol in (*first[:1], *second[:1])):
        return _sign(len(first) - len(second))
    # A tokenizer may work on letters or on bytes, so both must be far apart.
    by_letters, by_bytes = (far_apart(size(first), size(second)) for size in (len, _bytes))
    return by_letters if by_letters == by_bytes else 0


def far_apart(first: int, second: int) -> int:
    return _sign(first - second) if max(first, second) > 1.5 * min(first, second) + 2 else 0


def could_be_tokens_of(transcript: Any, tokens: Tokens) -> bool:
    """Whether a tokenizer could give so many tokens for this transcript."""
    if not isinstance(transcript, (str, list, tuple)):
        return False
    are_ids = all(type(symbol) is int for symbol in transcript[:1]) and len(transcript) > 0
    return len(tokens) <= (len(transcript) if are_ids else 2 * _bytes(transcript)) + 2


def _bytes(transcript: Any) -> int:
    text = transcript if isinstance(transcript, str) else " ".join(map(str, transcript))
    return len(text.encode(errors="replace"))


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
