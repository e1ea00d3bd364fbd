"""What a scan says besides its findings: what it assumed, and what it could not check."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum

from ...incidents.text import count
from ..sources import FLAG
from .options import FRAME_SHIFT, PRUNE_RANGE, Options

_EXAMPLES = 3


class Note(str, Enum):
    """Something that is true of an utterance, and is no fault. Each is said once, with a count."""

    # These two only decide which assumptions are told.
    TOKENIZED = "tokenized"
    USUAL_SHIFT = "usual shift"
    NO_LENGTH = (
        "The length of {count} is not known, so it was not checked. Without one in the "
        "manifest, it takes --read-data."
    )
    NEEDS_FLAG = (
        "The data of {count} was not read, since that would run a command or fetch a URL. "
        f"If you trust them, add {FLAG}."
    )
    NO_TAR = "The data of {count} was not read: its Shar tar file is not beside the manifest."
    IN_ARCHIVE = "The data of {count} was not read, since it is inside an archive: {names}."
    NO_PROGRAM = (
        "The audio of {count} was not read, since this machine lacks the program or the "
        "library that it needs: {names}."
    )
    VARIABLE = (
        "The audio of {count} was not read, since its path holds a variable such as $data_root. "
        "Set that in the environment."
    )
    ONLY_FEATURES = (
        "The audio of {count} cannot be loaded: {names}. That is no finding, since training "
        "reads the stored features. Computing features on the fly would fail."
    )
    DENSE = (
        "There are more tokens than output frames in {count}: {names}. That is no finding, since "
        "k2 1.24 takes such a row. Its modified RNN-T does not, nor does k2 1.23 in a batch of "
        "short utterances."
    )


class Notes:
    def __init__(self) -> None:
        self.counts: Counter[Note] = Counter()
        self._names: dict[Note, list[str]] = {note: [] for note in Note}

    def add(self, notes: Iterable[Note], name: str) -> None:
        for note in set(notes):
            self.counts[note] += 1
            if self.counts[note] <= _EXAMPLES:
                self._names[note].append(name)

    def sentences(self, options: Options, noun: str) -> Iterator[str]:
        if self.counts[Note.TOKENIZED] and (assumed := list(self._assumed(options))):
            yield f"Assumed {'; '.join(assumed)}."
        if options.tokens is None:
            yield "Without --tokens, no transcript was checked against its frames."
        if not options.read_data:
            yield "Without --read-data, no audio or features were opened."
        for note in Note:
            if self.counts[note] and note not in (Note.TOKENIZED, Note.USUAL_SHIFT):
                more = self.counts[note] - _EXAMPLES
                names = ", ".join(self._names[note]) + f", and {more} more" * (more > 0)
                yield note.value.format(count=count(self.counts[note], noun), names=names)

    def _assumed(self, options: Options) -> Iterator[str]:
        if options.subsampling is None:
            yield "no subsampling (--subsampling)"
        if options.frame_shift is None and self.counts[Note.USUAL_SHIFT]:
            yield f"a frame every {FRAME_SHIFT * 1000:g} ms (--frame-shift)"
        if options.loss is None:
            yield "CTC (--loss)"
        if options.loss == "rnnt" and options.prune_range is None:
            yield f"k2's pruned loss with a range of {PRUNE_RANGE} (--prune-range)"
