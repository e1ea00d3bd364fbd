"""What the scan learns of one record, whatever the format of its manifest."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...incidents.findings import Finding, Utterance
from ...incidents.text import describe_error
from .notes import Note

LONGEST_ID = 4096


class Checked(NamedTuple):
    """One record. `id` is `None` if it is no utterance."""

    id: str | None
    findings: Sequence[Finding]
    notes: Sequence[Note] = ()
    # The length of a transcribed utterance.
    seconds: float | None = None
    sampling_rate: int | None = None
    features: int | None = None
    supervisions: int | None = None
    # If it is a record of another kind of lhotse manifest, that kind.
    other_kind: str | None = None
    # Tells apart the utterances that are named after one file.
    part: str = ""
    # Those of the audio that was read, where the manifest does not choose among them.
    channels: int = 0


def broken(found: str, name: object = None, code: str = "bad-manifest") -> Checked:
    named = (Utterance(name),) if isinstance(name, str) and 0 < len(name) <= LONGEST_ID else ()
    return Checked(None, [Finding(code, found, "dropped", named=named)])


def parse_json(text: str) -> Any:
    """Raises a `ValueError` that says what the text is not."""
    try:
        if not text.isascii():
            text.encode()
        return json.loads(text)
    except UnicodeEncodeError:
        why = "it is not UTF-8"
    except json.JSONDecodeError as error:
        cut_off = "" if text.endswith(("\n", "\r")) else ", and the file may be truncated"
        why = f"it is not JSON ({error.msg}, column {error.colno}){cut_off}"
    except (ValueError, RecursionError) as error:
        why = f"it is not JSON ({describe_error(error)})"
    raise ValueError(why)
