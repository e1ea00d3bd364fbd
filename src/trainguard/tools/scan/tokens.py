"""Tokenizers and subsampling formulas, for `trainguard scan`."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...incidents.record import UsageError

# Gives the tokens of a text, and how many of them are unknown.
Tokenizer = Callable[[str], tuple[Sequence[Any], int]]

_SPACES = ("\u2581", "<space>", "|")


def subsampling(name: str) -> Callable[[int], int]:
    """From input frames to output frames."""
    name = name.strip().lower()
    if name == "conformer":
        return lambda frames: ((frames - 1) // 2 - 1) // 2
    if name == "zipformer":
        return lambda frames: ((frames - 7) // 2 + 1) // 2
    if name.isdecimal() and int(name) > 0:
        return lambda frames: frames // int(name)
    raise UsageError(f"Unknown --subsampling {name!r}. Use conformer, zipformer or a whole number.")


def tokenizer(source: str) -> Tokenizer:
    if source == "chars":
        return lambda text: (text, 0)
    try:
        content = Path(source).read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read --tokens {source}: {error.strerror}. "
            "Give chars, a sentencepiece model or a tokens.txt."
        ) from error
    encoding = json.detect_encoding(content)
    if encoding == "utf-8" and (source.endswith(".model") or b"\0" in content):
        return _sentencepiece(content, source)
    try:
        return _token_list(content.decode(encoding), source)
    except UnicodeDecodeError as error:
        raise UsageError(f"{source} is not UTF-8 ({error.reason}). Save it as UTF-8.") from error


def _sentencepiece(content: bytes, source: str) -> Tokenizer:
    import sentencepiece

    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=content)
        unknown = model.unk_id()
        model.encode("a")
    except (RuntimeError, OSError) as error:
        raise UsageError(f"{source} is neither a sentencepiece model nor a tokens.txt.") from error

    def encode(text: str) -> tuple[Sequence[Any], int]:
        tokens = model.encode(text)
        return tokens, tokens.count(unknown)

    return encode


def _token_list(content: str, source: str) -> Tokenizer:
    """The list has no merge rules, so this takes the longest token that fits, again and again."""
    known = set()
    for number, line in enumerate(content.replace("\r", "\n").replace("\n\n", "\n").split("\n"), 1):
        fields = line.split()
        if len(fields) > 2 or (len(fields) == 2 and not fields[1].isdecimal()):
            raise UsageError(
                f"{source} line {number} is {line!r:.60}. Expected a token and its id."
            )
        # An id alone, after white space, is the id of the space.
        known.update(
            [" "] if len(fields) == 1 and line[0] == " " and fields[0].isdecimal() else fields[:1]
        )
    if not known:
        raise UsageError(f"{source} holds no tokens. Expected a token and its id on each line.")
    pieces = any(token.startswith(_SPACES[0]) for token in known)
    space = _SPACES[0] if pieces else next((s for s in (*_SPACES, " ") if s in known), "")
    longest = max(map(len, known))

    def encode(text: str) -> tuple[Sequence[Any], int]:
        words = text.split()
        text = space * (pieces and bool(words)) + space.join(words)
        tokens: list[str | None] = []
        at = 0
        while at < len(text):
            sizes = range(min(longest, len(text) - at), 0, -1)
            size = next((size for size in sizes if text[at : at + size] in known), 0)
            tokens.append(text[at : at + size] or None)
            at += size or 1
        return tokens, tokens.count(None)

    return encode
