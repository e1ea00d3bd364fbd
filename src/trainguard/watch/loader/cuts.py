"""Runs where a lhotse dataset runs: loads a batch of cuts, and notes which cut each row is."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from ... import tree
from ...batch.cuts.names import (
    Provenance,
    match_texts,
    name_of,
    name_of_track,
    speech_tracks,
    trace_cuts,
    trace_supervisions,
    without_repeats,
)
from ...batch.cuts.noise import Noise, cut_behind
from ...batch.cuts.sampled import Pairs, cuts_in, is_paired, is_zipped
from ...batch.items import contents
from ...compat.loaders import portable_error
from ...explain.batch.bad_noise import BadNoise
from ...explain.batch.salvage import (
    Failure,
    cut_failure,
    load_error,
    noise_failure,
    unreadable,
)
from ...incidents.findings import Utterance
from ...incidents.text import describe_error
from ...layouts.lhotse import is_lhotse_batch
from ...layouts.rows import whole_numbers
from ...tree import is_cut, is_cut_set
from .notes import Loading, Notes
from .options import FetchOptions
from .tolerance import noting_errors, transforms_cuts

_RETURN_CUTS = ("K2SpeechRecognitionDataset", "SpeechSynthesisDataset")
_SUPERVISIONS = {
    "text",
    "cut",
    "sequence_idx",
    "start_frame",
    "num_frames",
    "start_sample",
    "num_samples",
}
# If more noise cuts than this fail in one batch, the storage of the noise is taken to be down.
_MOST_BAD_NOISE = 4
# A dataset that has shrunk so many batches of sound cuts does that on purpose, as by packing them.
_MOST_SEARCHES_IN_VAIN = 8


class CutLoader:
    def __init__(self, dataset: Any, collate: Callable[[Any], Any], options: FetchOptions) -> None:
        self._dataset, self._collate, self._options = dataset, collate, options
        self._asks_for_cuts = tree.is_named_instance(dataset, *_RETURN_CUTS)
        quarantined = options.exclude.quarantined
        files = (each.file for own in quarantined.values() for each in own if each.file)
        suspects = (*options.bad_noise, *quarantined, *files)
        self._noise = Noise(dataset, options.max_abs, options.exclude.ordered, suspects)
        self._bad_noise = BadNoise(self._noise, options)
        self._searches_in_vain = 0

    @cached_property
    def _transforms_cuts(self) -> bool:
        return transforms_cuts(self._dataset)

    def load(self, sampled: Any) -> Loading:
        """Bad noise costs no speech: the batch is loaded again with other noise."""
        failures: list[Failure] = []
        first_error = None
        for _ in range(_MOST_BAD_NOISE + 1):
            try:
                with self._noise.limited(sampled) as cleaned:
                    batch, notes = self._load(cleaned)
            except Exception as error:
                cause = load_error(error, cuts_in(sampled) or ())
                if cause.noise is None:
                    raise
                first_error = first_error or portable_error(error, self._options.raises)
                self._noise.suspect(cause.noise, is_unreadable=True)
                failures.append(noise_failure(cause))
                continue
            bad = self._bad_noise.find(cleaned, Loading(batch, notes), self.load_without_noise)
            if not bad:
                break
            failures += [each for each in bad if each not in failures]
        else:
            batch, notes = self.load_without_noise(sampled)
            if first_error is not None:
                self._noise.forget_unreadable()
                failures = [
                    Failure(None, f"a batch loads only without noise: {cause.text}", lost=0)
                ]
        if failures:
            notes = replace(notes, failures=(*notes.failures, *failures), error=first_error)
        return Loading(batch, notes)

    def load_without_noise(self, sampled: Any) -> Loading:
        with self._noise.limited(sampled, none=True) as cleaned:
            return self._load(cleaned)

    def _load(self, sampled: Any) -> Loading:
        if is_zipped(sampled):
            cuts = cuts_in(sampled) or ()
            pairs = zip(cuts, map(Pairs, zip(*sampled))) if is_paired(sampled) else ()
            items = tuple(contents.of_cut(cut)._replace(index=pair) for cut, pair in pairs)
            notes = Notes(items=items, loaded=tuple(map(name_of, cuts)))
            return Loading(self._collate(self._dataset[tuple(sampled)]), notes)
        by_noise: list[Failure] = []
        if self._transforms_cuts:
            batch, cuts = self._tolerantly(sampled, by_noise)
        else:
            batch, cuts = self._with_cuts(sampled)
        try:
            asked = list(sampled)
            dropped = self._dropped_by_dataset(batch, asked)
            kept = [cut for place, cut in enumerate(asked) if place not in dropped]
            if dropped and kept and len(asked) in _sizes_in(batch):
                # The dataset may have made its targets before it left the audio out.
                batch, cuts = self._with_cuts(sampled.from_cuts(kept))
            notes = self._describe(batch, cuts, kept)
            if dropped or by_noise:
                notes = replace(notes, failures=(*dropped.values(), *by_noise), gaps=tuple(dropped))
        except Exception as error:
            notes = Notes(trouble=describe_error(error))
        return Loading(self._collate(batch), notes)

    def _tolerantly(self, sampled: Any, by_noise: list[Failure]) -> tuple[Any, Any]:
        """Raises what the dataset has swallowed, so that it costs no more than any load error.

        In a mode that changes nothing, what bad noise has cost goes to `by_noise` instead.
        """
        errors: list[Exception] = []
        try:
            with noting_errors(errors):
                return self._with_cuts(sampled)
        finally:
            for error in errors:
                if (cut := cut_behind(error, sampled)) is None:
                    continue
                if not self._options.raises:
                    raise error
                if (cause := load_error(error, [cut])).noise is not None:
                    by_noise.append(cut_failure(cut, cause, "failed to load"))

    def _dropped_by_dataset(self, batch: Any, asked: list[Any]) -> dict[int, Failure]:
        """With `fault_tolerant=True`, lhotse leaves a cut that fails to load out of the batch."""
        if is_lhotse_batch(batch):
            is_whole = len(batch["supervisions"]["text"]) >= sum(len(c.supervisions) for c in asked)
        else:
            sizes = _sizes_in(batch)
            most = max(map(sizes.count, range(len(asked))), default=0)
            is_whole = batch is not None and (not sizes or sizes.count(len(asked)) >= max(most, 1))
        if is_whole or self._searches_in_vain >= _MOST_SEARCHES_IN_VAIN:
            return {}
        dropped = unreadable(asked)
        self._searches_in_vain = 0 if dropped else self._searches_in_vain + 1
        return dropped

    def _with_cuts(self, sampled: Any) -> tuple[Any, Any]:
        """The batch as the dataset makes it, and the cut of each supervision if it can be had."""
        dataset = self._dataset
        given = getattr(dataset, "return_cuts", True)
        if given or not self._asks_for_cuts:
            batch = dataset[sampled]
            return batch, _holder_of_cuts(batch).get("cut", _holder_of_cuts(batch).get("cuts"))
        try:
            dataset.return_cuts = True
            batch = dataset[sampled]
        except Exception as error:
            # A subclass may fail on the extra field, and that is no fault of the data.
            if not _is_raised_after_lhotse(error):
                raise
        else:
            return batch, _holder_of_cuts(batch).pop("cut", None)
        finally:
            dataset.return_cuts = given
        batch = dataset[sampled]
        self._asks_for_cuts = False
        return batch, None

    def _describe(self, batch: Any, cuts: Any, sampled: Any) -> Notes:
        if not is_lhotse_batch(batch):
            loaded = tuple(map(name_of, sampled))
            own = list(cuts) if is_cut_set(cuts) or isinstance(cuts, (list, tuple)) else []
            if _holder_of_cuts(batch) is not batch:
                # lhotse lists a cut once for each of its supervisions.
                own = list({id(cut): cut for cut in own}.values())
            if own and all(map(is_cut, own)):
                names = self._steady(trace_cuts(own, sampled))
                items = tuple(contents.of_cut(c)._replace(name=n) for c, n in zip(own, names))
                by_values = [{row} for row in range(len(own))]
                return Notes(Provenance(names), items=items, by_values=by_values, loaded=loaded)
            pairs = zip(map(contents.of_cut, sampled), self._steady(loaded))
            return Notes(
                items=tuple(item._replace(name=name) for item, name in pairs), loaded=loaded
            )
        texts = batch["supervisions"]["text"]
        rows = whole_numbers(batch["supervisions"].get("sequence_idx"))
        if rows and isinstance(cuts, (list, tuple)) and all(map(is_cut, cuts)):
            provenance = trace_supervisions(cuts, rows, sampled)
        else:
            provenance = match_texts(texts, sampled, self._noise.is_drawn_by_dataset)
        provenance = provenance._replace(names=self._steady(provenance.names))
        noise = [name_of_track(t) for mix in provenance.mixes.values() for t in mix.noise]
        # Cuts are slow to pickle, so a worker sends them only if they will be looked into.
        if provenance.mixes and batch["inputs"].abs().max() <= self._options.max_abs:
            provenance = provenance._replace(mixes={})
        named = all(name.id for name in provenance.names)
        speech = provenance.names if named else map(name_of, sampled)
        mixtures = (name_of(cut) for cut in sampled if speech_tracks(cut)[1:])
        is_plain = len(batch) == 2 and batch["supervisions"].keys() <= _SUPERVISIONS
        own_cuts = () if is_plain else tuple(map(contents.of_cut, sampled))
        return Notes(provenance, cuts=own_cuts, loaded=(*speech, *mixtures, *noise))

    def _steady(self, names: tuple[Utterance, ...]) -> tuple[Utterance, ...]:
        times = self._options.repeats
        if not times:
            return names
        return tuple(each._replace(unrepeated=without_repeats(each.id, times)) for each in names)


def _sizes_in(batch: Any) -> list[int]:
    return [each.shape[0] for _, each in tree.find_tensors(batch) if each.dim()]


def _holder_of_cuts(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, dict):
        return {}
    supervisions = batch.get("supervisions")
    return supervisions if isinstance(supervisions, dict) and "cut" in supervisions else batch


def _is_raised_after_lhotse(error: Exception) -> bool:
    """Whether no frame of the traceback is lhotse's, so that its loading had succeeded."""
    frames = traceback.walk_tb(error.__traceback__)
    return not any(str(f.f_globals.get("__name__")).startswith("lhotse.") for f, _ in frames)
