"""Looks into the arguments that a call has kept: to dump them, or to run a part of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from ...incidents.dumps import Dump
from ...incidents.record import UsageError
from ...layouts import read_view
from ...layouts.view import BatchView
from ...watch.batch_info import BatchInfo, CallBatch
from ...watch.loader.checked import Checked
from ...watch.loader.plan import BatchPlan
from ...watch.loss.call import Call
from ..batch.checker import dump_of
from ..batch.pairing import is_paired_by_loop, without_old_numbers
from ..batch.recheck import values_digest
from ..batch.repair import Repair
from ..rows.ways import are_alike


def dump_call(call: Call, info: BatchInfo) -> Dump:
    batch = next((each for each in call.batches if each.info is info), call.batches[0])
    if batch.path is None:
        # The tensors that the function was given one by one are the batch.
        given = [value for _, value in call.kept.each() if hasattr(value, "shape")]
        return dump_of(given, None, call.random_state)
    return dump_of(call.kept.get(batch.path), _view(call, batch), call.random_state)


def plan_of(call: Call, batch: CallBatch) -> BatchPlan:
    """That of the batch's loader, which has seen more of its kind than the function has checked."""
    source = batch.info.source
    return source.plan if source is not None else call.plan.batch_plans[batch.path or ()]


def has_one_batch(call: Call) -> bool:
    return len(call.batches) == 1 and call.batches[0].path is not None


def can_drop_rows(call: Call) -> bool:
    """From its first batch."""
    return _view(call, call.batches[0]) is not None


def with_each_first(call: Call) -> Iterator[Call]:
    """Rows are taken from a call's first batch, so each batch gets its turn there."""
    if not call.batches[1:]:
        yield call
    for batch in call.batches if call.batches[1:] and call.expected.training else ():
        other = call.again()
        other.batches = (batch, *(each for each in call.batches if each is not batch))
        yield other


def with_batch(call: Call, checked: Checked) -> Call:
    """The same call with another batch in place of its first."""
    return with_batches(call, [checked])


def with_batches(call: Call, new: Sequence[Checked]) -> Call:
    """The same call with these in place of as many of its batches, from the first on."""
    other, batches = call.again(), list(call.batches)
    for place, checked in enumerate(new):
        batches[place] = batches[place]._replace(utterances=checked.utterances)
        other.kept = other.kept.with_value(batches[place].path or (), checked.batch)
    other.batches, other.unwanted = tuple(batches), ()
    return other


def with_first_batch_of(call: Call, source: Call) -> Call:
    """The same call, with that batch as `source` holds it."""
    other, new = call.again(), source.batches[0]
    other.kept = call.kept.with_value(new.path or (), source.kept.get(new.path or ()))
    other.batches = tuple(new if each.path == new.path else each for each in call.batches)
    other.unwanted = ()
    return other


def collates_alike(call: Call) -> bool:
    """Whether its first batch can be collated again, with no change of the loop's left out."""
    batch = call.batches[0]
    view, collator = _view(call, batch), batch.info.collator
    if view is None or collator is None or call.is_intact:
        return collator is not None
    whole = call.kept.get(batch.path or ())
    made = collator.rows(whole, view, range(view.row_count))
    return made is not None and are_alike(made.batch, whole)


def with_rows(call: Call, keep: list[int], may_collate: bool = False) -> Call:
    batch = call.batches[0]
    view = _view(call, batch)
    if view is None or batch.path is None:
        raise LookupError("the rows of this batch are not known")
    whole, plan = call.kept.get(batch.path), plan_of(call, batch)
    made = batch.info.collator.rows(whole, view, keep) if may_collate else None
    # The loop pairs the results with its own batch. Only a trial asks for another order.
    ids = [view.utterances[row].id for row in keep]
    if made and (keep != sorted(keep) or [each.id for each in made.utterances] == ids):
        return with_batch(call, made)
    return with_batch(call, call.plan.batches.checker.rebuilt(whole, view, Repair(keep), plan))


def digests_of_rows(call: Call, rows: Sequence[int]) -> dict[Any, str]:
    """By the key of each row's utterance."""
    view = _view(call, call.batches[0]) if has_one_batch(call) else None
    return {view.utterances[row].key: values_digest(view, row) for row in rows} if view else {}


def has_doubtful_rows(call: Call) -> bool:
    """Whether a supervision may be of the row in its place, or of the row that it points at."""
    for value, batch in product(call.kept.values(), call.batches):
        view = _read(call, value) if isinstance(value, Mapping) else None
        if view is not None and is_paired_by_loop(view, [batch.info.whole or batch.info]):
            return True
    return False


def _read(call: Call, node: Any) -> BatchView | None:
    with suppress(UsageError):
        return without_old_numbers(read_view(node, call.plan.policy.settings.layout))
    return None


def _view(call: Call, batch: CallBatch) -> BatchView | None:
    view = _read(call, call.kept.get(batch.path)) if batch.path else None
    if view is None or view.malformed or len(view.utterances) != len(batch.utterances):
        return None
    lengths = view.utterances.columns.lengths
    is_reworked = not set(lengths) <= set(batch.info.utterances.columns.lengths or lengths)
    if (batch.rivals and not batch.in_order) or (is_reworked and _has_time_elsewhere(view)):
        return None
    return view.with_utterances(batch.utterances)


def _has_time_elsewhere(view: BatchView) -> bool:
    """Features that the loop has computed may have their bins where the layout has time."""
    axes = set(range(view.inputs.dim())) - {view.batch_axis, view.time_axis}
    return view.longest != view.width and any(view.inputs.shape[a] == view.longest for a in axes)
