"""Tells the monitors which utterance each row of a call's losses is."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter

from ...explain.loss.visits import visits_with_proof
from ...losses.screened import LossRows
from ...monitors.protocol import Visits
from ..training import Purpose
from . import order
from .call import Call


def visits_of(call: Call, losses: Sequence[LossRows]) -> Visits:
    """`losses` has the rows of each of the call's losses."""
    # A lattice that the user scores shows no loss for each row.
    losses = [
        rows
        for loss, rows in zip(call.row_losses, losses)
        if loss.purpose is Purpose.TRAINING and len(rows.losses) == len(rows.frames)
    ]
    return _in_place(call, losses) or visits_with_proof(call.plan.names, losses, call.batches)


def _in_place(call: Call, losses: Sequence[LossRows]) -> Visits | None:
    """For a function whose first calls kept their rows in order, if this one's lengths agree."""
    names, (batch, *others) = call.plan.names, call.batches
    if names.is_learning or names.seen_reordered or not names.keeps_order or others or batch.rivals:
        return None
    columns, copies = batch.utterances.columns, []
    size = len(columns.lengths)
    for rows in losses:
        frames, values = list(rows.frames), rows.losses
        if rows.faults or not size or not frames or len(frames) % size:
            return None
        if rows.segments is not None:
            # k2 sorts its rows, and its segments lead back to those of the batch.
            by_row = sorted(zip(map(itemgetter(0), rows.segments), frames, values))
            places, frames, values = map(list, zip(*by_row)) if by_row else ([], [], [])
            if places != [*range(size)] or (columns.rows and columns.rows != places):
                return None
        # A batch may be repeated whole, as in CR-CTC.
        copies += [
            (frames[at : at + size], values[at : at + size]) for at in range(0, len(frames), size)
        ]
    every, values = zip(*copies) if copies else ((), ())
    if (
        not every
        or every.count(every[0]) < len(every)
        or not order.in_step(columns.lengths, every[0])
    ):
        return None
    if names.may_sort and order.looks_sorted(columns.lengths, every[0]):
        return None
    means = [total / len(values) for total in map(sum, zip(*values))] if values[1:] else values[0]
    return Visits(batch.utterances.ids.steady, every[0], means, in_order=True)
