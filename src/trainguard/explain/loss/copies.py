"""Takes the copies that hold the places of lost rows out of an evaluation call's arguments."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence

from torch import Tensor

from ... import tree
from ...batch.gaps import nearest_rows, places_left
from ...compat.tensors import same_values
from ...watch.batch_info import CallBatch
from ...watch.loader.checked import Checked
from ...watch.loader.fields import RowFields
from ...watch.loss.arguments import Arguments
from ...watch.loss.call import CallPlan
from ..rows.ways import are_alike, ways_for_arguments
from .scores import may_follow


class Copies:
    """There is one for each guarded function."""

    def __init__(self, plan: CallPlan) -> None:
        self._plan = plan
        # The tensors that its last call was given as arguments of their own.
        self._last: dict[tree.Path, weakref.ref[Tensor]] = {}

    def note_call(self, located: tree.Located) -> None:
        self._last = {path: weakref.ref(tensor) for path, tensor in located if not path[2:]}

    def taken_out(
        self,
        arguments: Arguments,
        located: tree.Located,
        batch: CallBatch,
        gaps: Sequence[int],
        rows: int,
    ) -> tuple[Arguments, CallBatch]:
        """The arguments stay as they are unless all that has rows shows the copies in place."""
        keep = places_left(gaps, rows - len(gaps))
        filled = [keep[row] for row in nearest_rows(gaps, len(keep))]
        constant = [p for p, t in located if p != batch.path and self._is_constant(p, t, filled)]
        beside = _beside(located, [batch.path] if batch.path else [])
        doubtful = [(p, t) for p, t in beside if p not in constant and may_follow(t.shape, rows)]
        if batch.path is None or doubtful:
            stripped, rest = _from_each(arguments, constant, batch, keep, filled)
            is_cut = all(stripped.get(path).shape != each.shape for path, each in doubtful)
            return (stripped, rest) if is_cut else (arguments, batch)
        return self._from_batch(arguments, batch, batch.path, keep, rows)

    def _from_batch(
        self, arguments: Arguments, batch: CallBatch, path: tree.Path, keep: list[int], rows: int
    ) -> tuple[Arguments, CallBatch]:
        whole, plan = Checked(arguments.get(path), batch.utterances), self._plan
        rest = plan.batches.with_rows(whole, rows, keep, plan.batch_plans[path])
        return arguments.with_value(path, rest.batch), batch._replace(utterances=rest.utterances)

    def _is_constant(self, path: tree.Path, tensor: Tensor, filled: list[int]) -> bool:
        """Class weights may be as many as the rows."""
        if path in self._last:
            # A fixed matrix with so many rows may be noise, of which each row gets one.
            is_noise = tensor.dim() > 1 and len(tensor) == len(filled)
            return self._last[path]() is tensor and not is_noise
        # In the first call only its values can tell.
        is_vector = not path[2:] and tensor.is_floating_point() and tensor.shape == (len(filled),)
        return is_vector and not same_values(tensor[filled], tensor)


def _from_each(
    arguments: Arguments,
    constant: Collection[tree.Path],
    batch: CallBatch,
    keep: list[int],
    filled: list[int],
) -> tuple[Arguments, CallBatch]:
    given = {path: value for path, value in arguments.each() if path not in constant}
    fields = batch.info.source.plan.fields if batch.info.source else RowFields()
    for way in ways_for_arguments(given, batch, fields):
        if len(way.names) == len(filled) and are_alike(way.pick(filled).batch, given):
            rest = way.pick(keep)
            return arguments.with_values(rest.batch), batch._replace(utterances=rest.utterances)
    return arguments, batch


def is_paired(located: tree.Located, batches: Sequence[tree.Path], rows: int) -> bool:
    """A tensor beside the batches with one entry for each row would lose its pairing in a drop."""
    return any(tensor.shape[:1] == (rows,) for _, tensor in _beside(located, batches))


def _beside(located: tree.Located, batches: Sequence[tree.Path]) -> tree.Located:
    return [(at, t) for at, t in located if not any(at[: len(own)] == own for own in batches)]
