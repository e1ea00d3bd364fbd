"""After a fault, tells by their values which batches a call holds, if the loop has moved them.

A batch in an unknown layout shows no lengths or transcripts, so until then that was a guess.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ... import tree
from ...batch.utterances import NO_UTTERANCES
from ...compat.tensors import same_values
from ...incidents.findings import Finding
from ...watch.batch_info import BatchInfo, CallBatch
from ...watch.handouts import Handout
from ...watch.loss.call import Call
from ...watch.marks import Mark, can_mark, samples_of
from ..batch.spread import IN_THE_LOOP
from ..tracing.values import has_stray_minus_inf

_CODES = "non-finite-input", "non-finite-loss"
_MADE_BY_LOOP = "The loop has computed a tensor that is not finite, so that row may be sound."


class _Match(NamedTuple):
    handout: Handout[BatchInfo]
    # For each of its marks, where the call has a tensor with those values.
    paths: list[tree.Path | None]

    def inputs(self) -> tuple[Mark, tree.Path | None]:
        return max(zip(self.handout.marks, self.paths), key=lambda pair: pair[0].shape.numel())

    def shows_anything(self) -> bool:
        return any(path and _varies(mark) for mark, path in zip(self.handout.marks, self.paths))


def identify(call: Call) -> None:
    if call.is_intact or call.dummy or call.gaps or call.repairs:
        return
    with call.plan.reporter.log.survives("recognise a batch by its values"):
        index = call.plan.reporter.tracker.handouts
        handouts = [each for each in index.still_held() if each.marks]
        # The function may have changed its arguments, and only the copies are as they were given.
        tensors = [
            (path, call.kept.get(path) if call.has_copy_of(path) else tensor)
            for path, tensor in zip(call.paths, call.tensors)
        ]
        given = [pair for pair in tensors if handouts and can_mark(pair[1])]
        marks = [Mark(path, tensor.shape, samples_of(tensor).cpu()) for path, tensor in given]
        matches = [_Match(each, [_find(own, marks) for own in each.marks]) for each in handouts]
        # One that is no longer in flight counts only by inputs that no other batch has shown.
        current = [each for each in matches if each.handout in index.in_flight]
        taken = {each.inputs()[1] for each in _proven(current)}
        matches = current + [each for each in _proven(matches) if each.inputs()[1] not in taken]
        # A batch that a known layout or its own tensors have shown needs no other proof.
        guessed = {each.info for each in handouts}
        shown = [each for each in call.batches if not (each.info in guessed or each.rivals)]
        if shown:
            _settle_beside(call, shown, matches, marks)
        else:
            _settle(call, matches, marks)
        infos = [batch.info for batch in call.batches]
        # A NaN that the loader has let through, as for a gather, is not the loop's.
        was_let_through = any(info.has_logged("non-finite-input") for info in infos)
        if any(info.source for info in infos) and not was_let_through:
            loaded: set[tree.Path | None] = {path for each in matches for path in each.paths}
            # A batch in a known layout has been checked again, whatever the loop has done to it.
            guessed = {each.info for each in handouts}
            known = [b.path for b in call.batches if b.path and b.info not in guessed]
            # The function may have put a NaN into its own state.
            loaded.update(path for path, _ in call.written() if not call.has_copy_of(path))
            call.is_spoilt_by_loop = any(
                path not in loaded
                and not any(path[: len(outer)] == outer for outer in known)
                and _is_spoilt(tensor)
                for path, tensor in tensors
            )


def _is_spoilt(tensor: Tensor) -> bool:
    if not (can_mark(tensor) and tensor.is_floating_point()):
        return False
    return not tensor.detach().amax() < math.inf or has_stray_minus_inf(tensor)


def with_blame_on_loop(call: Call, findings: Sequence[Finding]) -> list[Finding]:
    """A row that the loop has mixed with bad noise, or with another row, may be sound itself."""
    return [
        replace(each, found=f"{each.found} {_MADE_BY_LOOP}", fix=IN_THE_LOOP, culprits=())
        if call.is_spoilt_by_loop and each.code in _CODES
        else each
        for each in findings
    ]


def _settle(call: Call, matches: list[_Match], marks: Sequence[Mark]) -> None:
    if proven := _proven(matches):
        if _are_distinct(proven):
            call.batches = tuple(_as_batch(call, each, marks) for each in proven)
            call.is_intact = all(each.is_whole for each in call.batches)
        return
    (batch, *others), shown = call.batches, [each for each in matches if each.shows_anything()]
    if others:
        return
    own = next((each.handout for each in matches if each.handout.info is batch.info), None)
    if len(shown) == 1 and (batch.rivals or shown[0].handout is not own):
        # The loop has changed the inputs, and left the labels or the lengths alone.
        info = shown[0].handout.info
        call.batches = (CallBatch(info, info.utterances, batch.path),)
    elif own and not any(each.handout is own for each in shown) and _has_other_labels(own, marks):
        call.batches = (batch._replace(utterances=NO_UTTERANCES, in_order=False),)


def _settle_beside(
    call: Call, shown: Sequence[CallBatch], matches: list[_Match], marks: Sequence[Mark]
) -> None:
    """As with labelled batches in a known layout, and unlabelled ones in none."""
    proven, taken = _proven(matches), [each.path for each in shown if each.path and each.in_order]
    places = [each.inputs()[1] or () for each in proven]
    is_apart = not any(place[: len(outer)] == outer for place in places for outer in taken)
    is_all = len(proven) >= max(len(call.batches) - len(shown), 1)
    if is_all and is_apart and _are_distinct(proven):
        # With no tensor left over, a batch that was only guessed is not in this call.
        has_more = not {path for each in proven for path in each.paths} >= set(call.paths)
        shown = [each for each in shown if each.in_order or has_more]
        call.batches = (*shown, *(_as_batch(call, each, marks) for each in proven))


def _proven(matches: list[_Match]) -> list[_Match]:
    return [each for each in matches if each.inputs()[1] and _varies(each.inputs()[0])]


def _are_distinct(proven: list[_Match]) -> bool:
    """A stand-in, or a loader that repeats itself, has the values of another batch."""
    return len({each.inputs()[1] for each in proven}) == len(proven)


def _as_batch(call: Call, match: _Match, marks: Sequence[Mark]) -> CallBatch:
    handout, tracker = match.handout, call.plan.reporter.tracker
    if handout not in tracker.handouts.in_flight:
        tracker.count_again(handout, call.expected.training)
    (mark, at), info = match.inputs(), handout.info
    path = handout.path_within(at or (), mark.path)
    return CallBatch(
        info, info.utterances, path, True, is_whole=_is_whole(match, path or (), marks)
    )


def _is_whole(match: _Match, outer: tree.Path, marks: Sequence[Mark]) -> bool:
    inside = {each.path for each in marks if each.path[: len(outer)] == outer}
    return all(match.paths) and inside == {(*outer, *each.path) for each in match.handout.marks}


def _has_other_labels(handout: Handout[BatchInfo], marks: Sequence[Mark]) -> bool:
    """For a guess that no tensor bears out. The call may hold an older batch, or shuffled rows."""
    shapes = {each.shape for each in marks if not each.values.is_floating_point()}
    labels = (each for each in handout.marks if not each.values.is_floating_point())
    return any(each.shape in shapes and _varies(each) for each in labels)


def _find(mark: Mark, marks: Sequence[Mark]) -> tree.Path | None:
    """Clean and noisy audio may agree where they were sampled, and then their places decide."""
    alike = [each for each in marks if each.shape == mark.shape]
    alike.sort(key=lambda each: each.path[-len(mark.path) :] != mark.path)
    return next((each.path for each in alike if _are_equal(mark.values, each.values)), None)


def _are_equal(loaded: Tensor, given: Tensor) -> bool:
    """The loop may have cast its batch."""
    if loaded.is_floating_point() != given.is_floating_point():
        return False
    return same_values(loaded.to(given.dtype), given)


def _varies(mark: Mark) -> bool:
    return bool((mark.values != mark.values.flatten()[0]).any())
