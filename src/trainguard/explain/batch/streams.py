"""Carries the file that has ended a stream, and the way past it, from a worker to the record."""

from __future__ import annotations

import re

from ...failures import add_note
from ...incidents.text import printable, text_of

# Only the text of an error leaves a worker.
_NOTE = re.compile(r"^trainguard: the stream ended at (.*)\n(.*)", re.MULTILINE)


def note_end_of_stream(error: BaseException, file: str, fix: str) -> None:
    add_note(error, f"trainguard: the stream ended at {printable(file)}\n{fix}")


def end_of_stream(error: BaseException) -> tuple[str, str] | None:
    """The file and the fix, if they were noted."""
    match = _NOTE.search("\n".join([text_of(error), *getattr(error, "__notes__", ())]))
    return None if match is None else (match[1], match[2])
