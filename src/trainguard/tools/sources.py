"""Tells the cuts whose data lhotse would get by running a command, or from another machine."""

from __future__ import annotations

import re
from typing import Any

FLAG = "--allow-commands"
# A URL, smart_open's pipe, or one of Kaldi's.
_INDIRECT = re.compile(r"^\s*([a-z][\w+.-]*://|pipe:|\|)|\|\s*$", re.IGNORECASE)
_PLACES = ("source", "storage_path", "storage_key")
_OWN_SOURCES = ("file", "memory", "shar")
# The first reads a list whose lines may be commands, and the second fetches.
_INDIRECT_STORAGE = ("kaldiio", "lilcom_url")


def runs_or_fetches(record: Any) -> bool:
    """`record` is a cut as JSON. Its tracks and the recordings of its transforms count too."""
    if isinstance(record, list):
        return any(map(runs_or_fetches, record))
    if not isinstance(record, dict):
        return False
    return (
        ("source" in record and record.get("type", "file") not in _OWN_SOURCES)
        or record.get("storage_type") in _INDIRECT_STORAGE
        or any(_INDIRECT.search(str(record.get(key))) for key in _PLACES)
        # No command loads what is in a cut's custom fields or its supervisions.
        or any(runs_or_fetches(v) for k, v in record.items() if k not in ("custom", "supervisions"))
    )
