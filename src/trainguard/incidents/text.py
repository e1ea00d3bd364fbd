"""Wording helpers, and the escaping that keeps users' text from acting on a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterable

# Controls, line separators, direction overrides and lone surrogates. Joiners stay: Persian and
# Indic scripts need them.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def some(items: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    every = list(items)
    shown = separator.join(str(item) for item in every[:most])
    return shown if len(every) <= most else f"{shown}{separator}and {len(every) - most} more"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        # torch makes a worker's error anew from its text, and soundfile's takes that for a number.
        return " ".join(map(str, error.args))


def describe_error(error: BaseException, most: int = 400) -> str:
    # lhotse appends the repr of the whole cut.
    text = " ".join(text_of(error).partition("[extra info]")[0].split())
    if len(text) > most:
        text = text[:most] + "..."
    return f"{type(error).__name__}: {text.rstrip('.')}" if text else type(error).__name__


def describe_module(name: str) -> str:
    return f"module {name}" if name else "the model's own forward"


_FLAGS = (
    (r'overrides=\{"([\w-]+)": "(\w+)"\}', r"--override \1=\2"),
    (r"Limits\((\w+)=\.\.\.\)", r"--limit \1=N"),
    (r"Limits\.(\w+)", r"--limit \1"),
    (r"the budget in Limits", "the budget with --limit"),
)


def as_flags(advice: str) -> str:
    """With the options of `trainguard run` in place of `Guard`'s arguments."""
    for argument, flag in _FLAGS:
        advice = re.sub(argument, flag, advice)
    return advice
