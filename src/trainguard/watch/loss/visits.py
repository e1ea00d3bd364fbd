"""Tells the monitors what a call has trained, and which utterance each row of its losses is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from operator import itemgetter

from ...device import Values
from ...explain.loss.visits import visits_with_proof
from ...incidents.findings import Finding
from ...losses.screened import LossRows
from ...monitors.protocol import Monitors, Trained, Visits
from ..training import Purpose
from . import order
from .call import Call


def tell_monitors(
    monitors: Monitors,
    call: Call,
    rows: list[LossRows],
    total: float | None,
    measured: Values,
    decoded: list[Values],
) -> list[Finding]:
    """`rows` are those of each of `call.row_losses`, and `decoded` is for `call.decoded`."""
    plan, batch, losses = call.plan, call.batches[-1], []
    for loss, own in zip(call.row_losses, rows):
        # A lattice that the user scores shows no loss for each row.
        if loss.purpose is Purpose.TRAINING and len(own.losses) == len(own.frames):
            losses.append(own)
            if (loss_of_rows := sum(own.losses)) < math.inf:
                plan.summed += loss_of_rows
                plan.units += sum(own.counts or own.frames)
    if not losses and total is not None:
        plan.summed, plan.units = plan.summed + total, plan.units + 1
    visits, decoder = partial(_visits_of, call, losses), None
    transcripts = batch.utterances.columns.transcripts
    if decoded and not plan.names.seen_reordered:
        decoder, gain = plan.decoder.match(call.decoded, decoded, transcripts) or (None, [])
        measured = [*measured, *gain]
    if call.reads_decoder:
        # Proof from texts may take more than the first calls, and the measured ones add to it.
        plan.decoder.is_scored = plan.decoder.is_proven and not (
            losses or plan.names.seen_reordered
        )
    if decoder is not None and not losses:
        names = batch.utterances.ids.steady
        visits = partial(Visits, names, decoder.frames, decoder.losses, True, transcripts)
    left_out = call.unwanted if call.has_left_out_unwanted else ()
    about = plan.key, plan.name, batch.info, call.extent
    trained = Trained(*about, total, losses, decoder, visits, left_out)
    found: list[Finding] = []
    for monitor in monitors.on_loss:
        found += () if monitor.is_idle else monitor.on_loss(trained)
    if measured:
        level, plan.summed, plan.units = plan.summed / max(plan.units, 1), 0.0, 0.0
        for monitor in monitors.on_measured:
            found += monitor.on_measured(trained, measured, level)
    return found


def _visits_of(call: Call, losses: Sequence[LossRows]) -> Visits:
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
    return Visits(batch.utterances.ids.steady, every[0], means, True, columns.transcripts)
