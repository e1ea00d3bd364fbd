"""What showed an utterance to be at fault, in a form that a later run can check again."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .findings import Finding, Utterance, to_quarantine

# Less audio cannot cure these faults, so their evidence holds for a shorter utterance too.
_FOR_WANT_OF_FRAMES = ("unalignable", "too-short", "prune-range")


class Evidence(NamedTuple):
    """A fault that loading shows needs only its `code`, since loading shows it again."""

    code: str
    # The file that could not be read, or that of the noise at fault.
    file: str | None = None
    # The rest is for a fault that only the model or the loss can see. These two are digests.
    transcript: str | None = None
    values: str | None = None
    length: int = 0
    # A digest of the model, and of each loss function with its vocabulary.
    setup: Mapping[str, str] = {}

    @classmethod
    def from_json(cls, code: str, entry: Mapping[str, Any]) -> Evidence:
        kinds = {"file": str, "transcript": str, "values": str, "length": int, "setup": dict}
        own: Any = {k: v for k, v in entry.items() if isinstance(v, kinds.get(k, ()))}
        return cls(code, **own)

    def fits(self, utterance: Utterance, setup: Mapping[str, str]) -> bool:
        """Whether the model and the loss would find in this utterance what they found before."""
        if self.transcript is None or self.transcript != transcript_digest(utterance):
            return False
        if any(setup.get(part, digest) != digest for part, digest in self.setup.items()):
            return False
        is_shorter = self.code in _FOR_WANT_OF_FRAMES and utterance.length < self.length
        return is_shorter or utterance.length == self.length


def transcript_digest(utterance: Utterance) -> str | None:
    shown = utterance.texts or utterance.transcript
    shown = (shown, utterance.classes) if utterance.classes else shown
    return None if shown is None else digest_of(ascii(shown).encode())


def digest_of(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()


def evidence_for(
    finding: Finding, loaded: Sequence[Utterance], setup: Callable[[], Mapping[str, str]]
) -> list[dict[str, Any]]:
    """For the journal. `loaded` are the utterances as the loader gave them, and will again."""
    entries, as_loaded = {}, {each.key: each for each in loaded} if finding.needs_model else {}
    for each in to_quarantine(finding):
        own = as_loaded.get(each.key, each)
        entry: dict[str, Any] = {"ids": list(dict.fromkeys((*each.aliases[::-1], each.id)))}
        entry.update({"file": each.file} if each.file else {})
        if finding.needs_model and (transcript := transcript_digest(own)):
            entry.update(transcript=transcript, length=own.length, setup=dict(setup()))
            entry.update({"values": finding.values[each.key]} if each.key in finding.values else {})
        entries[each.id] = entry
    return list(entries.values())
