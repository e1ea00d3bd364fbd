"""Builds a cut from one record of a manifest, or says why the record is none."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lhotse import CutSet

from ...incidents.findings import Finding, Utterance
from ...incidents.text import describe_error

# The scan keeps every id in memory.
_LONGEST_ID = 4096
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


class Checked(NamedTuple):
    """One record. `id` is `None` if it is no cut."""

    id: str | None
    findings: Sequence[Finding]
    sampling_rate: int | None = None
    features: int | None = None
    supervisions: int | None = None
    # If it is another kind of manifest's record, that kind.
    other_kind: str | None = None
    # Its data was asked for, and only a command or a download could give it.
    is_unread: bool = False


def build(text: str) -> Any:
    """The cut, or else a `Checked`."""
    try:
        if not text.isascii():
            text.encode()
        raw = json.loads(text)
    except UnicodeEncodeError:
        return _broken("it is not UTF-8")
    except json.JSONDecodeError as error:
        cut_off = "" if text.endswith("\n") else ", and the file may be truncated"
        return _broken(f"it is not JSON ({error.msg}, column {error.colno}){cut_off}")
    except (ValueError, RecursionError) as error:
        return _broken(f"it is not JSON ({describe_error(error)})")
    if not isinstance(raw, dict) or not str(raw.get("type")).endswith("Cut"):
        keys = raw if isinstance(raw, dict) and "supervisions" not in raw else ()
        kind = next((kind for key, kind in _OTHER_KINDS.items() if key in keys), None)
        return _broken("it is JSON, but has no cut type")._replace(other_kind=kind)
    name = raw.get("id")
    if len(str(name)) > _LONGEST_ID:
        return _broken(f"its id is past the limit of {_LONGEST_ID} characters")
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
    named = (Utterance(name),) if isinstance(name, str) else ()
    found = f"this is not a cut: {why}."
    return Checked(None, [Finding("bad-manifest", found, "dropped", named=named)])
