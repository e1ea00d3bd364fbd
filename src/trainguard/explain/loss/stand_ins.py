"""Keeps the copies that hold the places of lost evaluation rows out of a function's result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from ... import tree
from ...incidents.findings import Finding
from ...parallel import collectives
from ...parallel.ddp import DdpPasses
from ...watch.loss.call import Call
from ...watch.loss.results import find_losses, with_loss
from ..model_state import ModelState
from ..rerun import owns_buffer_changes
from ..side_effects import SideEffects
from . import scores
from .rescoring import rescored

_COUNTS = (
    "this loss function issues a collective, so it is given a copy of a good row for each lost "
    "one. Its CTC and transducer losses leave the copies out, and any other metric in it does not."
)


def run(function: Callable[..., Any], call: Call) -> Any:
    """A gather inside the function needs every row, and only the first collective can show one."""
    arguments, batches = call.filled or (call.arguments, call.batches)
    if arguments is not call.arguments:
        # DDP has issued its own collectives by then, and must not issue them again.
        passes = call.ddp_passes or DdpPasses()
        models, roots = call.all_modules(), call.roots(function, arguments)
        state = ModelState(models)
        effects = SideEffects(roots, models, call.plan.habits, None, weights=False)
        with ExitStack() as stack:
            if call.ddp_passes is None:
                stack.callback(passes.end_attempt)
            passes.start_attempt()
            with suppress(collectives.CollectiveRefused), collectives.refused(also_native=False):
                return function(*call.arguments.args, **call.arguments.kwargs)
            state.restore(owns_buffer_changes(call))
            effects.undo()
            call.plan.issues_collectives = True
            call.plan.reporter.log.once("copies", _COUNTS)
            call.arguments, call.batches, call.row_losses, call.probes = arguments, batches, [], []
            passes.start_attempt()
            return _with_copies(function, call)
    return _with_copies(function, call)


def _with_copies(function: Callable[..., Any], call: Call) -> Any:
    arguments, batches = call.arguments, call.batches
    utterances, call.is_filled = batches[0].utterances, True
    call.unwanted = [utterances[row] for row in call.gaps] if utterances else ()
    return function(*arguments.args, **arguments.kwargs)


def in_their_places(call: Call, result: Any) -> Any:
    """A lost row gets an entry that cannot be taken for a result, or in training does no harm."""
    totals = [] if call.is_filled else _without_rows(call, result)
    result = _with_lost_rows(call, result)
    for path, tensor in totals:
        result = with_loss(result, path, tensor)
    return result


def _without_rows(call: Call, result: Any) -> tree.Located:
    """A total may look like the rows that are left, as one of the shape (1,) for DataParallel."""
    # If this batch has had no run with all its rows, an earlier one has, if only in the other mode.
    known, training = call.plan.totals, call.expected.training
    whole = call.shapes or known.get(training, known.get(not training))
    if whole is None:
        # A loss for each row is summed or averaged in training, and needs no entry for a lost one.
        is_vector = all(loss.dim() for _, loss in find_losses(result))
        are_totals = training and is_vector and scores.is_only_totals(result)
        whole = scores.shapes_of(result) if are_totals else {}
    return scores.with_shapes(result, whole)


def totals_in(call: Call, result: Any) -> dict[tree.Path, torch.Size]:
    """The shapes of the tensors in a result that have no axis for the rows of its batch."""
    rows = call.batches[0].info.size
    shapes = scores.shapes_of(result) if rows > 1 else {}
    return {path: shape for path, shape in shapes.items() if not scores.may_follow(shape, rows)}


def _with_lost_rows(call: Call, result: Any) -> Any:
    if call.places is not None:
        with call.plan.reporter.log.survives("fill in what a function has left on its objects"):
            _fill_what_is_left_behind(call, *call.places)
        blanked = scores.with_blanks(result, *call.places, False, with_means=bool(call.training))
        blanked = _along_other_axes(blanked, call, *call.places)
        gaps = torch.tensor(call.places[0], dtype=torch.long)
        # A loss for each row is about to be summed, and there a lost row must add nothing.
        for path, loss in find_losses(blanked) if call.training else ():
            if loss.shape[:1] == (call.places[1],):
                blanked = with_loss(blanked, path, loss.index_fill(0, gaps.to(loss.device), 0))
        return _with_first_answers(_widened(blanked, call.shapes, call.places[1]), call, gaps)
    if call.is_filled and call.has_left_out_unwanted:
        lengths = call.batches[0].utterances.columns.lengths
        result = scores.without_share(result, lengths, (), call.gaps)
    return scores.with_blanks(result, call.gaps, call.rows, call.is_filled)


def note_first_run(smaller: Call, call: Call, result: Any) -> None:
    """What the run without some rows needs of the one with all, to give a result like that."""
    smaller.shapes, smaller.shapes_left = scores.shapes_of(result), shapes_left(call)
    if not call.training:
        found = tree.find_tensors(result)
        smaller.answers = [(path, each) for path, each in found if not each.is_floating_point()]


def _with_first_answers(result: Any, call: Call, gaps: Tensor) -> Any:
    """A label and a prediction that were both blank would pass for a right answer."""
    now = dict(scores.with_shapes(result, call.shapes))
    for path, first in call.answers:
        if call.places and path in now and first.shape[:1] == (call.places[1],):
            rows = gaps.to(first.device)
            result = with_loss(result, path, now[path].index_copy(0, rows, first[rows]))
    return result


def _along_other_axes(result: Any, call: Call, gaps: tuple[int, ...], rows: int) -> Any:
    """For tensors that have time first, as CTC takes them, or their rows and frames in one axis."""
    has = rows - len(gaps)

    def filled(tensor: Tensor) -> Any:
        return scores.with_blanks(tensor, gaps, rows, False, with_means=bool(call.training))

    for path, tensor in tree.find_tensors(result):
        # After an exception no first run has shown its shapes, and three axes are the only sign.
        shape = tensor.shape if tensor.dim() and not tensor.is_nested else (rows,)
        first = call.shapes.get(path)
        is_time_first = first[1:2] == (rows,) if first else len(shape) == 3
        if shape[0] == rows and (first is None or first[:1] == (rows,)):
            continue
        if is_time_first and shape[1:2] == (has,):
            result = with_loss(result, path, filled(tensor.movedim(1, 0)).movedim(0, 1))
        elif first and not first[0] % rows and 0 < shape[0] == first[0] // rows * has:
            result = with_loss(result, path, filled(tensor.unflatten(0, (has, -1))).flatten(0, 1))
    return result


def shapes_left(call: Call, axes: int | None = None) -> dict[tree.Path, torch.Size]:
    """Those of what a first run, or the call before, has left on its objects, on so many axes."""
    left = call.before.left_behind() if call.before else {}
    return {at: each.shape[:axes] for at, each in left.items() if not each.is_nested}


def _fill_what_is_left_behind(call: Call, gaps: tuple[int, ...], rows: int) -> None:
    """A callback may compare an output that the function has left on a module with its batch."""
    if call.before is None:
        return
    for at, tensor in call.before.left_behind().items():
        first = call.shapes_left.get(at, torch.Size())
        if first[:1] == (rows,) and not tensor.is_nested and tensor.shape[:1] != (rows,):
            filled = scores.with_blanks(tensor, gaps, rows, False, with_means=bool(call.training))
            call.before.put(at, _widened([filled], {(0,): first}, rows)[0])


def _widened(result: Any, shapes: Mapping[tree.Path, torch.Size], rows: int) -> Any:
    """The loop may mask what it gets by its own batch, so zeros restore the width of that."""
    for path, tensor in tree.find_tensors(result):
        shape = shapes.get(path, tensor.shape)
        if len(shape) == tensor.dim() > 1 and (rows, rows) in zip(shape[:2], tensor.shape):
            missing = [old - new for old, new in zip(shape, tensor.shape)]
            if max(missing) > 0 <= min(missing):
                padding = [side for more in reversed(missing) for side in (0, more)]
                result = with_loss(result, path, torch.constant_pad_nd(tensor, padding))
    return result


def as_evaluated(call: Call, result: Any, found: list[Finding]) -> Any:
    """For a dummy, and for a call of which a loss has left rows out."""
    batch = call.batches[0]
    lengths = batch.utterances.columns.lengths
    if call.dummy:
        rows = len(lengths) or batch.info.rows
        result = scores.of_dummy(result, lengths, rows, call.plan.mean_score(batch.info))
        # ESPnet's totals have the shape (1,), and in a batch of one row would pass for that row's.
        has_rows = rows and not call.plan.batches.never_gathers
        return scores.with_blanks(result, range(rows), rows, True) if has_rows else result
    dropped = {
        row for each in found if each.action == "dropped" and not each.handled for row in each.rows
    }
    if not 0 < len(dropped) < len(lengths) or call.batches[1:]:
        return result
    if (exact := rescored(call, result, dropped)) is not None:
        return exact
    # Subsampling keeps the order of the lengths, which pairs each with the frames of its loss.
    ranked = sorted(call.frames) if len(call.frames) == len(lengths) else []
    frames = [ranked[sorted(lengths).index(length)] for length in lengths] if ranked else []
    return scores.without_share(result, lengths, frames, dropped)
