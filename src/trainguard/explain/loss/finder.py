"""Finds the batches in the arguments of a call, wherever they are and however they got there.

A batch is known by its own tensors if it still has them, then by its lengths and transcripts, and
last by its shapes and by which batches are in flight. Whatever stays open is kept as `rivals`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import tree
from ...batch.utterances import NO_UTTERANCES, Utterances
from ...incidents.findings import Utterance
from ...incidents.record import UsageError
from ...layouts.view import BatchView
from ...watch.batch_info import BatchInfo, CallBatch, Stage
from ...watch.handouts import Handout
from ...watch.loader.batches import BatchGuard
from ...watch.loader.plan import BatchPlan
from ...watch.loss import order
from ...watch.loss.arguments import Arguments
from ...watch.tracker import BatchTracker
from ..batch.pairing import is_paired_by_loop, without_old_numbers

Candidates = list[Handout[BatchInfo]]


class Found(NamedTuple):
    batch: CallBatch
    # No guarded loader has checked the batch in this form.
    unchecked: bool = False
    view: BatchView | None = None


class BatchFinder:
    """There is one for each guarded function. With no `batches`, it reads no batch's contents."""

    def __init__(
        self,
        tracker: BatchTracker,
        key: int,
        batches: BatchGuard | None = None,
        plans: Mapping[tree.Path, BatchPlan] | None = None,
    ) -> None:
        """The tracker knows the function by its `key`. `plans` makes one for any path."""
        self._tracker, self._handouts, self._key = tracker, tracker.handouts, key
        self._batches, self._plans = batches, {} if plans is None else plans

    def find(
        self, arguments: Arguments, located: tree.Located, named: tree.Path | None, training: bool
    ) -> list[Found]:
        """`named` is the path of the batch argument. An empty list means that none is known."""
        paths = {id(tensor): path for path, tensor in reversed(located)}
        whole = self._handouts.whole(paths, self._key)
        found = [self._as_handed_out(arguments, each, paths, training) for each in whole]
        own = {id(reference()) for each in whole for reference in each.tensors}
        loose = [(path, tensor) for path, tensor in located if id(tensor) not in own]
        if found and not loose:
            return found
        taken = [paths[key] for key in own]
        for path in _containers(loose, named):
            if not any(_overlap(path, other) for other in taken):
                held = [tensor for place, tensor in loose if _overlap(path, place)]
                rebuilt = self._rebuilt(arguments, path, path == named, held, found, training)
                if rebuilt is not None:
                    found.append(rebuilt)
                    taken.append(path)
        rest = [t for path, t in loose if not any(_overlap(path, other) for other in taken)]
        guessed = self._by_evidence(arguments, rest, found, training)
        if not found and not guessed:
            guessed = self._as_part(loose, training) or self._by_elimination(training)
        if len(guessed) == 1 and not (found or named):
            named = self._shaped_like(guessed[0].info, loose)
        if found or named is None:
            return [*found, *map(Found, guessed)]
        return self._unknown_layout(arguments, named, guessed, training)

    def _as_handed_out(
        self,
        arguments: Arguments,
        handout: Handout[BatchInfo],
        paths: dict[int, tree.Path],
        training: bool,
    ) -> Found:
        outer = handout.path_within(paths[id(handout.tensors[0]())])
        batch = self._batch([handout], training)._replace(path=outer, in_order=True)
        view = None
        if outer is not None and handout.was_altered():
            view = self._read(arguments.get(outer), outer, warn=False)
        if view is None or len(view.utterances) != len(batch.utterances):
            return Found(batch)
        view = view.with_utterances(map(Utterance.named_as, view.utterances, batch.utterances))
        return Found(batch._replace(utterances=view.utterances), True, view)

    def _read(self, node: Any, path: tree.Path, warn: bool) -> BatchView | None:
        if self._batches is not None and self._batches.may_read(node, warn):
            with suppress(UsageError):
                return without_old_numbers(self._batches.read(node, self._plans[path]))
        return None

    def _batch(self, candidates: Candidates, training: bool) -> CallBatch:
        """The likeliest candidate: loops take batches in order, and hold the one in hand."""
        chosen = min(
            candidates,
            key=lambda h: (self._key in h.used_by, h.info.stage == Stage.DONE, not h.is_alive()),
        )
        # A dummy repeats another batch, and only their order tells which of the two this is.
        twins = [each for each in candidates if each is chosen or _are_twins(each, chosen)]
        chosen = next((each for each in twins if self._key not in each.used_by), chosen)
        if self._key in chosen.info.trained_by and training:
            self._tracker.count_again(chosen, training)
        rivals = tuple(each.info for each in candidates if each not in twins)
        return CallBatch(chosen.info, chosen.info.utterances, rivals=rivals)

    def _candidates(self, training: bool) -> Candidates:
        """A loader can take a training batch for evaluation, until that batch has been used."""
        every = self._handouts.within_reach()
        same = [each for each in every if each.info.training == training]
        return same or [each for each in every if not each.used_by and training]

    def _by_evidence(
        self, arguments: Arguments, tensors: Sequence[Tensor], found: list[Found], training: bool
    ) -> list[CallBatch]:
        """The batches of which some tensors, texts or shapes were passed one by one."""
        known = [each.batch.info for each in found]
        owners = [each for each in self._handouts.owners(tensors) if each.info not in known]
        guessed = [self._batch([each], training) for each in owners]
        sources = {info.source for info in (*known, *(each.info for each in owners))}
        candidates = [each for each in self._candidates(training) if each.source not in sources]
        if len(candidates) > 1:
            texts = set(_texts(arguments))
            candidates = [each for each in candidates if _has_texts(each, texts)] or candidates
        for tensor in tensors:
            alike = [h for h in candidates if h.source not in sources and _is_like(h, tensor)]
            if alike:
                guessed.append(self._batch(alike, training))
                sources.add(guessed[-1].info.source)
        if not found and not guessed and len(candidates) < len(self._candidates(training)):
            guessed = [self._batch(candidates, training)] if candidates else []
        return guessed

    def _shaped_like(self, info: BatchInfo, loose: tree.Located) -> tree.Path | None:
        """The one argument whose tensors have all the shapes of that batch's, as after a move."""
        shapes: dict[tree.Path, list[torch.Size]] = {}
        for path, tensor in loose:
            shapes.setdefault(path[:2], []).append(tensor.shape)
        loaded = [each.shapes for each in self._handouts.within_reach() if each.info is info]
        alike = [path for path, own in shapes.items() if own in loaded and own[1:]]
        return alike[0] if len(alike) == 1 else None

    def _as_part(self, loose: tree.Located, training: bool) -> list[CallBatch]:
        """Inputs like those of the oldest batch in flight with fewer rows, as for accumulation."""
        own = max((t.shape for _, t in loose if not t.is_nested), key=torch.Size.numel, default=())
        candidates = [each for each in self._candidates(training) if each.shapes]
        # A batch that this function has taken whole is only waiting to be let go.
        candidates = [h for h in candidates if h.info.parts or self._key not in h.used_by]
        shapes = [max(each.shapes, key=torch.Size.numel) for each in candidates]
        if len(own) < 2 or any(own[:1] == shape[:1] for shape in shapes):
            return []
        # Features that the loop has computed have another shape, and come with their two lengths.
        has_lengths = sum(t.shape == own[:1] for _, t in loose if not t.is_nested) > 1
        for each, shape in zip(candidates, shapes):
            is_alike = len(own) == len(shape) and own[2:] == shape[2:] and own[1] <= shape[1]
            is_alike |= has_lengths and bool(each.info.utterances.columns.lengths)
            if is_alike and 0 < own[0] < shape[0] == len(each.info.utterances):
                return [CallBatch(self._tracker.open_part(each.info, own[0]), NO_UTTERANCES)]
        return []

    def _by_elimination(self, training: bool) -> list[CallBatch]:
        candidates = [h for h in self._candidates(training) if self._key not in h.info.trained_by]
        return [self._batch(candidates, training)] if candidates else []

    def _unknown_layout(
        self, arguments: Arguments, path: tree.Path, guessed: list[CallBatch], training: bool
    ) -> list[Found]:
        """The batch argument is in no known layout, or is on a device and cannot be read."""
        node = arguments.get(path)
        on_host = tree.is_on_host(node)
        if not guessed:
            readable = self._batches is not None and self._batches.may_read(node)
            if self._batches is not None and readable:
                # A `Layout` that does not fit raises here, since no loader has read this batch.
                self._batches.read(node, self._plans[path])
            return [
                Found(CallBatch(self._tracker.open(1, training), NO_UTTERANCES, path), readable)
            ]
        if len(guessed) > 1:
            return list(map(Found, guessed))
        return [Found(guessed[0]._replace(path=path), on_host and not guessed[0].utterances)]

    def _rebuilt(
        self,
        arguments: Arguments,
        path: tree.Path,
        is_named: bool,
        tensors: Sequence[Tensor],
        found: list[Found],
        training: bool,
    ) -> Found | None:
        """A batch in a known layout that is no loader's own object. It may be a copy of one."""
        node = arguments.get(path)
        view = self._read(node, path, warn=is_named and not self._was_loaded(node, training))
        if view is None or (view.inputs.grad_fn is not None and not is_named):
            return None
        candidates = self._handouts.owners(tensors) or self._candidates(training)
        candidates = [each for each in candidates if not _other_labels(each, view)]
        if view.malformed and candidates:
            # The loader has found its fields to agree, so the loop has enlarged one on purpose.
            return None
        if is_paired_by_loop(view, [each.info for each in candidates]):
            return None
        alike, key = _by_content(candidates, view.utterances)
        # A tuple of a model's outputs, if it has no gradient, looks like a batch of inputs.
        may_be_outputs = isinstance(node, (tuple, list)) and not (alike or is_named)
        if may_be_outputs and not torch.is_grad_enabled():
            return None
        known = [each.batch.info for each in found]
        unused = [h for h in alike or candidates if h.info not in known and not h.used_by]
        if not (alike or unused):
            info = self._tracker.open(view.size(), training)
            batch = CallBatch(info, self._tracker.identify(info, view.utterances))
        else:
            # A loop may split its batch, and each part is no new visit of the whole.
            is_part = all(len(view.utterances) < len(h.info.utterances) for h in alike or unused)
            # A prefetcher may hold a dummy already, which has the rows of the batch in hand.
            begun = [h for h in alike if 0 < sum(h.info.parts) < len(h.info.utterances)]
            batch = self._batch(begun[:1] or alike or unused, training and not is_part)
            if is_part:
                self._tracker.note_part(batch.info, len(view.utterances))
            batch = batch._replace(utterances=self._carried_over(batch, view.utterances, key))
            if all(each.label is not None for each in view.utterances):
                # Its own ids name its rows, whichever of the candidates it is.
                batch = batch._replace(rivals=())
        batch = batch._replace(path=path, in_order=True)
        checks = not (may_be_outputs and found)
        view.utterances = batch.utterances
        return Found(batch, checks, view)

    def _was_loaded(self, node: Any, training: bool) -> bool:
        """Whether a loader has checked a batch of these shapes, before it went to a device."""
        shapes = [tensor.shape for _, tensor in tree.find_tensors(node)]
        return any(each.shapes == shapes for each in self._candidates(training))

    def _carried_over(
        self, batch: CallBatch, rows: Utterances, key: Callable[[Utterance], Any] | None
    ) -> Utterances:
        """The rows of a rebuilt batch, each with the loader's name for it where that is certain."""
        loaded, own = batch.info.utterances, self._tracker.identify(batch.info, rows)
        if not loaded:
            return own
        names: list[Utterance | None] = [None] * len(rows)
        if not batch.rivals and _in_same_order(loaded, rows, key):
            names = list(loaded)
        elif not batch.rivals and key is not None:
            times, by_key = Counter(map(key, loaded)), {key(each): each for each in loaded}
            names = [by_key[key(row)] if times[key(row)] == 1 else None for row in rows]
        trusted = repeat(False) if None not in names else _own_ids_fit(loaded, own)
        carried = (
            row.named_as(name) if name else row if fits and not row.positional else _unnamed(row)
            for row, name, fits in zip(own, names, trusted)
        )
        return Utterances.of(carried, rows.columns)


def _are_twins(*handouts: Handout[BatchInfo]) -> bool:
    first, second = ({each.key for each in handout.info.utterances} for handout in handouts)
    return any(each.info.dummy for each in handouts) and not first.isdisjoint(second)


def _transcript(utterance: Utterance) -> Any:
    transcript = utterance.transcript
    return tuple(map(str, transcript)) if isinstance(transcript, (list, tuple)) else str(transcript)


# What can identify a row after its batch was rebuilt, the strongest first.
_KEYS: tuple[Callable[[Utterance], Any], ...] = (
    lambda each: (each.label, each.length, _transcript(each)),
    lambda each: (each.length, _transcript(each)),
    lambda each: (each.label, _transcript(each)),
    _transcript,
)


def _by_content(
    candidates: Candidates, rows: Sequence[Utterance]
) -> tuple[Candidates, Callable[[Utterance], Any] | None]:
    """The candidates that hold all these rows, and what the rows were compared by."""
    if not candidates:
        return [], None
    has_transcripts = any(each.transcript is not None for each in rows)
    for key in _KEYS if has_transcripts else _KEYS[:2]:
        wanted = set(map(key, rows))
        alike = [each for each in candidates if wanted <= set(map(key, each.info.utterances))]
        if alike and wanted:
            return alike, key
    return [], None


def _in_same_order(
    loaded: Sequence[Utterance], rows: Sequence[Utterance], key: Callable[[Utterance], Any] | None
) -> bool:
    if len(loaded) != len(rows):
        return False
    if key is not None and list(map(key, loaded)) != list(map(key, rows)):
        return False
    # Features may have been computed on the way, and the transcripts turned into tokens.
    before, after = ([each.length for each in group] for group in (loaded, rows))
    if before == after and key is not None:
        return True
    if key is None and rows[0].transcript is not None and loaded[0].transcript is not None:
        tokens = [each.transcript for each in rows]
        if not all(isinstance(each, list) and set(map(type, each)) <= {int} for each in tokens):
            return False
        if not order.spells(zip((each.transcript for each in loaded), tokens)):
            return False
    return order.in_step(before, after) and not order.looks_sorted(before, after)


def _own_ids_fit(loaded: Sequence[Utterance], rows: Sequence[Utterance]) -> list[bool]:
    """A loop that sorts or joins rows may leave the ids as they were, and then the lengths tell."""
    by_label: dict[Any, Utterance] = {each.label: each for each in loaded if each.label}
    pairs = [(by_label.get(row.label, row), row) for row in rows]
    in_line = order.on_one_line([a.length for a, _ in pairs], [b.length for _, b in pairs])
    return [in_line or _transcript(before) == _transcript(row) for before, row in pairs]


def _unnamed(row: Utterance) -> Utterance:
    return row._replace(id=f"row {row.row} of the loss function's batch", key=None, proven=False)


def _other_labels(handout: Handout[BatchInfo], view: BatchView) -> bool:
    """Whether both batches show ids, and share none."""
    ours, theirs = ({u.label for u in each.utterances} - {None} for each in (handout.info, view))
    return bool(ours and theirs and ours.isdisjoint(theirs))


def _containers(loose: tree.Located, named: tree.Path | None) -> list[tree.Path]:
    """The paths of whatever holds these tensors, the outermost first."""
    floats = (path for path, tensor in loose if tensor.is_floating_point())
    paths = dict.fromkeys(path[:end] for path in floats for end in range(2, len(path)))
    return sorted(paths, key=lambda path: (len(path), path != named))


def _overlap(first: tree.Path, second: tree.Path) -> bool:
    return first[: len(second)] == second[: len(first)]


def _texts(arguments: Arguments) -> list[str]:
    lists = (value for _, value in arguments.each() if isinstance(value, (list, tuple, dict)))
    return [
        leaf
        for each in lists
        if len(each) < 5000
        for leaf in tree.leaves(each)
        if type(leaf) is str
    ]


def _has_texts(handout: Handout[BatchInfo], texts: set[str]) -> bool:
    own = [each.transcript for each in handout.info.utterances]
    return bool(own) and all(type(text) is str and text in texts for text in own)


def _is_like(handout: Handout[BatchInfo], tensor: Tensor) -> bool:
    """Whether a tensor has the shape of a batch's largest, which holds its inputs."""
    return tensor.dim() > 1 and tensor.shape == max(
        handout.shapes, key=torch.Size.numel, default=None
    )
