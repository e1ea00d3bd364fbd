"""One utterance of a manifest that is not lhotse's, and the numbers that people write in one."""

from __future__ import annotations

import functools
import json
import math
import re
import unicodedata
from contextlib import suppress
from typing import Any, NamedTuple

from .notes import Note

_GROUPED = re.compile(r"-?[1-9]\d{0,2}([ .,'\u2019])\d{3}(\1\d{3})*")
_CLOCK = re.compile(r"(\d+:){1,2}\d\d([.,]\d+)?")
# No recording is this long, in seconds or in samples.
_LARGEST = 1e12


class Entry(NamedTuple):
    # The name that the manifest itself gives it.
    id: str
    # One place, or one for each channel.
    audio: tuple[str, ...]
    # `None` if the manifest has no transcripts at all.
    text: str | None
    # The folders at which a relative path may start, in the order in which training tries them.
    roots: tuple[str, ...] = ("",)
    # The length that the manifest gives.
    seconds: float | None = None
    # Training reads no more than `seconds` of the file. Otherwise it reads to the end.
    is_cropped: bool = False
    # Where it starts in seconds, if the manifest says that it is a part of its file.
    offset: float | None = None
    # The same in samples: the first, and the one after the last.
    samples: tuple[int, int] | None = None
    # The file of its stored features, and how many frames they have.
    features: str | None = None
    frames: int | None = None
    # Why the scan cannot read its audio.
    unreadable: Note | None = None
    # A flaw of the manifest that training can live with.
    flaw: str | None = None


def number(value: Any, name: str, whole: bool = False) -> float:
    """Reads a decimal comma too. In a `whole` number, a mark before three digits groups them."""
    try:
        result = _from_text(value.strip(), whole) if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if isinstance(value, bool) or not abs(result) < _LARGEST:
        raise wrong_type(name, value, "a number")
    return result


def wrong_type(name: str, value: Any, wanted: str) -> ValueError:
    shown = json.dumps(value, ensure_ascii=False)
    return ValueError(f"its {name} is {shown:.60}, and must be {wanted}")


def _from_text(text: str, whole: bool) -> float:
    text = unicodedata.normalize("NFKC", text)
    if not whole and _CLOCK.fullmatch(text):
        parts = map(float, text.replace(",", ".").split(":"))
        return functools.reduce(lambda total, part: 60 * total + part, parts)
    if not whole:
        # One mark alone is the decimal mark: an utterance of "1,234" seconds is not 20 minutes.
        with suppress(ValueError):
            return float(text.replace(",", "."))
    grouped = _GROUPED.match(text)
    if grouped and not text[grouped.end() :][:1].isdigit():
        text = grouped[0].replace(grouped[1], "") + text[grouped.end() :]
    return float(text.replace(",", "."))
