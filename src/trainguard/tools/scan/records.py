"""Builds a cut from one record of a manifest, or says why the record is none."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from lhotse import CutSet

from ...incidents.text import describe_error
from .checked import LONGEST_ID, Checked, broken, parse_json

_OTHER_KINDS = {
    "sources": "recordings",
    "storage_type": "features",
    "recording_id": "supervisions",
}
_NUMBER = (int, float), "a number"
_WHOLE = (int,), "a whole number"
# What lhotse takes for each field, wherever in a cut that stands.
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(("start", "duration", "offset", "frame_shift", "snr"), _NUMBER),
    **dict.fromkeys(("sampling_rate", "num_samples", "num_frames", "num_features"), _WHOLE),
    **dict.fromkeys(("id", "recording_id", "text", "source", "storage_path"), ((str,), "a string")),
    **dict.fromkeys(("supervisions", "sources", "tracks"), ((list,), "a list")),
    **dict.fromkeys(("recording", "features", "cut", "custom"), ((dict,), "an object")),
    **dict.fromkeys(("channel", "channels"), ((int, list), "a whole number or a list")),
}
_NEVER_NULL = ("start", "duration", "sampling_rate", "id", "supervisions", "sources", "tracks")


def is_cut(raw: Any) -> bool:
    return isinstance(raw, dict) and str(raw.get("type")).endswith("Cut")


def other_kind(raw: Any) -> str | None:
    """The kind of lhotse manifest that has such a record, if it is not that of cuts."""
    keys = raw if isinstance(raw, dict) and "supervisions" not in raw else ()
    return next((kind for key, kind in _OTHER_KINDS.items() if key in keys), None)


def build(text: str) -> Any:
    """The cut, or else a `Checked`."""
    try:
        raw = parse_json(text)
    except ValueError as error:
        return _broken(str(error))
    if not is_cut(raw):
        return _broken("it is JSON, but has no cut type")._replace(other_kind=other_kind(raw))
    name = raw.get("id")
    if len(str(name)) > LONGEST_ID:
        return _broken(f"its id is past the limit of {LONGEST_ID} characters")
    try:
        cut = next(iter(CutSet.from_dicts([raw])))
    except Exception as error:
        why = f"lhotse cannot build {name}: {describe_error(error)}"
        return with_wrong_type(text) or _broken(why, name)
    if not isinstance(cut.id, str):
        return _broken(f"its id {cut.id!r:.60} is not a string")
    return cut


def with_wrong_type(text: str) -> Checked | None:
    """For a cut that has failed. lhotse tolerates many wrong types, so no other is asked."""
    raw = json.loads(text)
    wrong = next(_wrong_types(raw, ""), None)
    return None if wrong is None else _broken(f"in {raw.get('id')}, {wrong}", raw.get("id"))


def _wrong_types(node: Any, path: str) -> Iterator[str]:
    for key, value in node.items() if isinstance(node, dict) else ():
        if key not in _TYPES or (value is None and key not in _NEVER_NULL):
            continue
        types, wanted = _TYPES[key]
        if type(value) not in types:
            whose = f" (supervision {node.get('id')!s:.200})" if "supervisions[" in path else ""
            yield f"{path}{key}{whose} is {json.dumps(value):.60}, and must be {wanted}"
        elif isinstance(value, list):
            for index, each in enumerate(value):
                yield from _wrong_types(each, f"{path}{key}[{index}].")
        elif key != "custom":
            yield from _wrong_types(value, f"{path}{key}.")


def _broken(why: str, name: object = None) -> Checked:
    return broken(f"this is not a cut: {why}.", name)
