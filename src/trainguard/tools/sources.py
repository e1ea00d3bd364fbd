"""Tells the data that comes from running a command, or from another machine."""

from __future__ import annotations

import re
from typing import Any

FLAG = "--allow-commands"
# A URL, smart_open's pipe, or one of Kaldi's.
_INDIRECT = re.compile(r"^\s*([a-z][\w+.-]*://|pipe:|\|)|\|\s*$", re.IGNORECASE)
# lhotse puts the names of these files into a shell command, without quotes.
_THROUGH_A_SHELL = re.compile(r"\.(sph|opus)$", re.IGNORECASE)
_SHELL_SYNTAX = re.compile(r"[;&|`$<>\n]")
_PLACES = ("source", "storage_path", "storage_key")
_OWN_SOURCES = ("file", "memory", "shar", "shar_ptr")
# The first reads a list whose lines may be commands, and the second fetches.
_INDIRECT_STORAGE = ("kaldiio", "lilcom_url")


def is_remote(place: str) -> bool:
    """`place` is a command or a URL, and not the name of a file."""
    return bool(_INDIRECT.search(place))


def is_indirect(place: str) -> bool:
    return is_remote(place) or bool(_THROUGH_A_SHELL.search(place) and _SHELL_SYNTAX.search(place))


def runs_or_fetches(record: Any, unused: tuple[str, ...] = ()) -> bool:
    """`record` is a cut as JSON. Its tracks and the recordings of its transforms count too.

    The fields in `unused`, such as "recording", are not going to be loaded.
    """
    if isinstance(record, list):
        return any(runs_or_fetches(each, unused) for each in record)
    if not isinstance(record, dict):
        return False
    return (
        ("source" in record and record.get("type", "file") not in _OWN_SOURCES)
        or record.get("storage_type") in _INDIRECT_STORAGE
        or any(is_indirect(str(record.get(key))) for key in _PLACES)
        # No command loads what is in a cut's custom fields or its supervisions.
        or any(
            runs_or_fetches(value, unused)
            for key, value in record.items()
            if key not in ("custom", "supervisions", *unused)
        )
    )
