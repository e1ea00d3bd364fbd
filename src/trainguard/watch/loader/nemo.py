"""NeMo's streams of cuts: names each, and tells which file they have skipped or died of."""

from __future__ import annotations

import logging
import re
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ...batch.cuts.manifests import parts_of
from ...batch.cuts.names import speech_tracks
from ...batch.cuts.sampled import cuts_in
from ...batch.nemo import name_cut
from ...explain.batch.salvage import Failure
from ...explain.batch.streams import note_end_of_stream
from ...failures import methods_under_way
from ...incidents.findings import Utterance
from .exclusion import Request

_READERS = "LazyNeMoIterator", "LazyNeMoTarredIterator"
# NeMo tells of these only in its log.
_SKIPPED_FILE = re.compile(r"Skipped corrupted file '(.*)' in tar_path='(.*)'\.")
_SKIPPED_TAR = re.compile(r"Skipping tar file due to read errors .*?tar_path='(.*)'")
_UNOPENED = (
    'Restore the file, or add "_skipme": true to its line of the manifest. If each line has a '
    '"sampling_rate", NeMo opens no file this early, and a bad one costs only itself.'
)
_UNLISTED = (
    "Add it to the manifest, or set skip_missing_manifest_entries=true in the dataset's config."
)


class NemoCuts:
    """It runs beside a lhotse sampler that reads NeMo's manifests."""

    def __init__(self, readers: list[Any]) -> None:
        self._tars = {t for r in readers for t in getattr(r, "shard_id_to_tar_path", {}).values()}
        self._skipped: deque[Failure] | None = None

    @classmethod
    def of(cls, root: object) -> NemoCuts | None:
        parts = parts_of(root) if "nemo" in sys.modules else ()
        readers = [each for each in parts if type(each).__name__ in _READERS]
        return cls(readers) if readers else None

    def draw(self, batches: Iterator[Any]) -> Any:
        if self._skipped is None and self._tars:
            # The sampler may read in a thread of its own, between two batches.
            self._skipped, logger = deque(), logging.getLogger("nemo_logger")
            logger.addFilter(listener := partial(_note_skip, self._tars, self._skipped))
            weakref.finalize(self, logger.removeFilter, listener)
        try:
            cuts = next(batches)
        except StopIteration:
            raise
        except Exception as error:
            _explain(error)
            raise
        for cut in cuts_in(cuts) or ():
            for track in speech_tracks(cut):
                name_cut(track)
        return cuts

    def with_skipped(self, request: Any) -> Any:
        if not self._skipped:
            return request
        request = request if isinstance(request, Request) else Request(request)
        # A shuffle buffer that is larger than the corpus meets one file many times as it fills.
        skipped = [self._skipped.popleft() for _ in range(len(self._skipped))]
        failures = tuple(dict.fromkeys(skipped))
        return request._replace(notes=replace(request.notes, failures=failures))


def _note_skip(tars: set[str], skipped: deque[Failure], record: logging.LogRecord) -> bool:
    text = str(record.msg)
    if (match := _SKIPPED_FILE.match(text)) and match[2] in tars:
        found = f"NeMo has skipped {match[1]}, which cannot be decoded from {match[2]}"
        skipped.append(Failure(Utterance(match[1]), found))
    elif (match := _SKIPPED_TAR.match(text)) and match[1] in tars:
        skipped.append(Failure(None, f"NeMo has skipped the rest of {match[1]}, which is broken"))
    return True


def _explain(error: Exception) -> None:
    for owner, variables in reversed(methods_under_way(error)):
        if type(owner).__name__ not in _READERS:
            continue
        if "audio_path" in variables and "sampling_rate" in variables:
            return note_end_of_stream(error, variables["audio_path"], _UNOPENED)
        if "tar_info" in variables and isinstance(error.__cause__, KeyError):
            return note_end_of_stream(error, variables["tar_info"].name, _UNLISTED)
    return None
