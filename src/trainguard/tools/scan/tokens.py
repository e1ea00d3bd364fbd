"""Tokenizers and subsampling formulas, for `trainguard scan`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from ...incidents.record import UsageError
from ...incidents.text import describe_error, some

# Gives the tokens of a text, and how many of them are unknown.
Tokenizer = Callable[[str], tuple[Sequence[Any], int]]

_SPACES = ("\u2581", "<space>", "|")
# A byte-level vocabulary writes each printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_SYMBOLS = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}


# For each encoder: its output frames for so many input frames of 10 ms.
ENCODERS: dict[str, Callable[[int], int]] = {
    "conformer": lambda frames: ((frames - 1) // 2 - 1) // 2,
    "zipformer": lambda frames: ((frames - 7) // 2 + 1) // 2,
    # NeMo's convolutions pad, so they round up.
    "nemo-conformer": lambda frames: -(-frames // 4),
    "fastconformer": lambda frames: -(-frames // 8),
    "wav2vec2": lambda frames: (frames - 1) // 2,
}


def subsampling(name: str) -> Callable[[int], int]:
    """From input frames to output frames."""
    name = name.strip().lower()
    if name in ENCODERS:
        return ENCODERS[name]
    if name.isdecimal() and int(name) > 0:
        return lambda frames: frames // int(name)
    raise UsageError(
        f"Unknown --subsampling {name!r}. Use {', '.join(ENCODERS)} or a whole number."
    )


def tokenizer(source: str) -> Tokenizer:
    if source == "chars":
        return lambda text: (text, 0)
    try:
        content = Path(source).read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read --tokens {source}: {error.strerror}. "
            "Give chars, a sentencepiece model, a tokens.txt, a vocab.json or a tokenizer.json."
        ) from error
    encoding = json.detect_encoding(content)
    if encoding == "utf-8" and (source.endswith(".model") or b"\0" in content):
        return _sentencepiece(content, source)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise UsageError(f"{source} is not UTF-8 ({error.reason}). Save it as UTF-8.") from error
    if source.lower().endswith(".json") or re.match(r'\s*\{\s*"', text):
        return _hugging_face(text, source)
    return _longest_match(_token_list(text, source))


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


def _hugging_face(text: str, source: str) -> Tokenizer:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--tokens {source} is not JSON ({error}).") from error
    values = list(content.values()) if isinstance(content, dict) else []
    if values and all(type(value) is int for value in values):
        return _longest_match(content)
    if values and isinstance(content.get("model"), dict):
        return _tokenizer_json(content, source)
    if values and all(isinstance(value, dict) for value in values):
        if len(values) == 1:
            return _hugging_face(json.dumps(values[0]), source)
        raise UsageError(
            f"--tokens {source} holds a vocabulary for each of {some(content)}. "
            "Save the one that you train with as a file of its own."
        )
    raise UsageError(
        f"--tokens {source} is neither a vocab.json, which gives each token a whole number, "
        "nor a tokenizer.json."
    )


def _tokenizer_json(content: dict[str, Any], source: str) -> Tokenizer:
    try:
        import tokenizers
    except ModuleNotFoundError as error:
        raise UsageError(f"--tokens {source} needs a library: pip install tokenizers.") from error
    model = content["model"]
    try:
        if "merges" in model and model.get("unk_token") is None:
            # Such a model passes over what it does not know, and would leave nothing to count.
            model["unk_token"] = "<unk>"
            model["vocab"].setdefault("<unk>", max(model["vocab"].values()) + 1)
        loaded = tokenizers.Tokenizer.from_str(json.dumps(content))
    except Exception as error:
        raise UsageError(f"Cannot load --tokens {source}: {describe_error(error)}.") from error
    loaded.no_padding()
    loaded.no_truncation()
    unknown: Any = (
        loaded.token_to_id(model["unk_token"]) if "unk_token" in model else model.get("unk_id")
    )

    def encode(text: str) -> tuple[Sequence[Any], int]:
        try:
            tokens = loaded.encode(text, add_special_tokens=False).ids
        except Exception:
            # A model with no token for the unknown raises a bare Exception when it meets one.
            return [None], 1
        return tokens, tokens.count(unknown)

    return encode


def _token_list(content: str, source: str) -> set[str]:
    known: set[str] = set()
    for number, line in enumerate(re.split(r"\r\n?|\n", content), 1):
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
    return known


def _longest_match(known: Collection[str]) -> Tokenizer:
    """A list has no merge rules, so this takes the longest token that fits, again and again."""
    pieces = any(token.startswith(_SPACES[0]) for token in known)
    space = _SPACES[0] if pieces else next((s for s in (*_SPACES, " ") if s in known), "")
    of_bytes = not pieces and all(chr(_BYTE_SYMBOLS.get(b, b)) in known for b in range(256))
    # For each first character, the lengths of its tokens, longest first.
    sizes: dict[str, list[int]] = {}
    for first, size in sorted({(token[0], len(token)) for token in known if token}, reverse=True):
        sizes.setdefault(first, []).append(size)
    letters = {first for first, lengths in sizes.items() if lengths == [1]}

    def encode(text: str) -> tuple[Sequence[Any], int]:
        words = text.split()
        if of_bytes:
            text = " ".join(words).encode(errors="replace").decode("latin-1")
            text = text.translate(_BYTE_SYMBOLS)
        else:
            text = space * (pieces and bool(words)) + space.join(words)
        if letters.issuperset(text):
            return text, 0
        tokens: list[str | None] = []
        at = 0
        while at < len(text):
            fits = (text[at : at + size] for size in sizes.get(text[at], ()))
            token = next((each for each in fits if each in known), None)
            tokens.append(token)
            at += len(token or " ")
        return tokens, tokens.count(None)

    return encode
