"""Finds the rows that make a call raise or give NaN. The proof is that the rest passes."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch

from ... import tree
from ...batch.gaps import more_gaps, nearest_rows
from ...callers import is_within
from ...compat.compiling import compilation_paused, uncompiled
from ...compat.devices import in_process_group
from ...device import read_lists
from ...failures import is_fatal, is_from_signal
from ...incidents.findings import Utterance
from ...parallel.collectives import CollectiveRefused
from ...parallel.ddp import DdpPasses
from ...watch.loss.call import Call
from ...watch.loss.running import BackwardInRerun, running
from ...watch.training import Purpose
from ..loss.kept import (
    with_each_first,
    with_first_batch_of,
)
from ..rerun import CannotRetry, require_repeatable, side_effects_of, trial
from ..side_effects import SideEffects
from .call_ways import CallWay, ways_of, ways_of_first, with_parts_of_others
from .search import find_rows

_MOST_WIDTHS, _MOST_PARTNERS = 32, 8


class SharesCache(CannotRetry):
    """No override gets past this, and the user can switch the cache off."""


class Culprits(NamedTuple):
    named: tuple[Utterance, ...]
    # Those, and the sound rows that cannot run without them.
    drops: tuple[Utterance, ...]
    # Their places in the call's batch, if the rows that were tried are those.
    rows: tuple[int, ...]
    # The call without them, and each of them alone.
    smaller: Call
    alone: Any
    # What the failed call has done already, and so must not be left done twice.
    effects: SideEffects
    # Those of the call's other batches. `smaller` lacks them too.
    elsewhere: tuple[Culprits, ...] = ()

    def without(self, others: Sequence[Utterance]) -> Culprits:
        """For a finding about some of the rows. `smaller` still lacks them all."""
        stays = [each not in others for each in self.named]
        return self._replace(
            named=tuple(compress(self.named, stays)),
            drops=tuple(each for each in self.drops if each not in others),
            rows=tuple(compress(self.rows, stays)),
            alone=list(compress(self.alone, stays)),
        )


class Trials:
    """With `numbers`, a loss that is not finite fails a trial, as an exception always does."""

    def __init__(self, call: Call, numbers: bool) -> None:
        require_repeatable(call)
        if call.plan.batches.gathering.trains_on_gathered and call.expected.training:
            raise CannotRetry("the function gathers rows from all ranks")
        if is_within("torch.utils.checkpoint"):
            raise CannotRetry("checkpointing will run the function again on the whole batch")
        if call.ran_backward or call.stepped:
            raise CannotRetry("the function had begun its own backward pass")
        self._call, self._numbers = call, numbers
        self.effects = side_effects_of(call)
        self._has_met_collective = False

    def recurs(self) -> bool:
        """Runs the whole call, which shows what the first run has done before it failed."""
        call = self._call
        passes = DdpPasses() if call.ddp_passes is None and in_process_group() else None
        with passes.learning() if passes else nullcontext():
            has_failed = self._fails(call, self.effects.note_first_run)
        # The trial has given each module its attributes back, with what the first run did to them.
        self.effects.undo()
        call.ddp_passes = passes or call.ddp_passes
        if self._has_met_collective and passes is not None:
            raise CannotRetry("it has issued a collective of its own, as SyncBatchNorm does")
        return has_failed

    def fails(self, call: Call) -> bool:
        has_failed = self._fails(call, self.effects.undo)
        if self.effects.shares_cache:
            raise SharesCache("the model caches its outputs for another call on the same rows")
        return has_failed

    def culprits(
        self, hinted: Sequence[Utterance] = (), may_be_most: bool = False
    ) -> Culprits | None:
        """A fault in most rows of a batch is taken for one of the code, unless it `may_be_most`."""
        found = self._in_one_batch(ways_of(self._call), hinted, may_be_most)
        if found is None and self._call.batches[1:]:
            return self._in_several_batches(hinted, may_be_most)
        return found

    def _in_several_batches(
        self, hinted: Sequence[Utterance], may_be_most: bool
    ) -> Culprits | None:
        """No part of one batch passes while another is at fault, so the others are cut too."""
        for call in with_each_first(self._call):
            for part in with_parts_of_others(call):
                if not self.fails(part):
                    # This batch is sound.
                    break
                found = self._of(part)._in_one_batch(ways_of_first(part), hinted, may_be_most)
                if found is not None:
                    rest = with_first_batch_of(call, found.smaller)
                    last = (
                        self._of(rest).culprits(hinted, may_be_most) if self.fails(rest) else None
                    )
                    return last and last._replace(elsewhere=(found, *last.elsewhere))
            else:
                return None
        return None

    def _of(self, call: Call) -> Trials:
        other = copy.copy(self)
        other._call = call
        return other

    def _in_one_batch(
        self, ways: Iterator[CallWay], hinted: Sequence[Utterance], may_be_most: bool
    ) -> Culprits | None:
        for call, names, pick, is_by_row in ways:
            count = len(names)
            hints = [row for row, each in enumerate(names) if any(each is h for h in hinted)]
            try:
                if not is_by_row and not self.fails(pick(list(range(count)))):
                    # An augmentation has drawn anew, and the fault is not there now.
                    continue
                most = count - 1 if may_be_most else count // 2
                bad = find_rows(count, lambda keep: self.fails(pick(keep)), hints, most)  # noqa: B023
                if bad is None:
                    continue
                causes = () if self._numbers else (self._fails_by_width, self._fails_by_order)
                if any(is_cause(pick, bad, count) for is_cause in causes):
                    return None
                guilty = self._guilty(pick, bad, count)
                places = bad if is_by_row else _rows_of([names[at] for at in bad], call)
                smaller = self._keeping_places(pick, bad, places, count)
            except CannotRetry:
                raise
            except Exception as error:
                # This way cannot make the batch. A dataset may open its files only in a worker.
                if is_fatal(error):
                    raise
                continue
            if not call.batches[0].info.utterances:
                call.plan.reporter.tracker.resize(call.batches[0].info, count)
            smaller.repairs += 1
            named, drops = (tuple(names[row] for row in rows) for rows in (guilty, bad))
            alone = [partial(pick, [row]) for row in guilty]
            rows = tuple(guilty) if is_by_row else ()
            return Culprits(named, drops, rows, smaller, alone, self.effects)
        return None

    def _fails_by_width(self, pick: Any, bad: list[int], count: int) -> bool:
        """A model may fail on some padded widths, as on odd ones, and the longest row sets that."""
        good = [row for row in range(count) if row not in bad]
        if _shapes(pick(good + good[:1] * len(bad))) == _shapes(self._call):
            return False
        return len({self.fails(pick([row, row])) for row in good[:_MOST_WIDTHS]}) > 1

    def _fails_by_order(self, pick: Any, bad: list[int], count: int) -> bool:
        """A model may want its rows sorted, as a packed RNN does, and then no row is at fault."""
        row, good = bad[0], [each for each in range(count) if each not in bad][:_MOST_PARTNERS]
        if self.fails(pick([row, row])):
            return False
        return any(self.fails(pick([row, g])) != self.fails(pick([g, row])) for g in good)

    def _guilty(self, pick: Any, bad: list[int], count: int) -> list[int]:
        """A loss on pairs of rows cannot run without a culprit unless its partner goes too."""
        good = next(row for row in range(count) if row not in bad)

        def fails_alone(row: int) -> bool:
            others = set(bad) - {row}
            return self.fails(pick([good if each in others else each for each in range(count)]))

        return (1 < len(bad) <= _MOST_PARTNERS and list(filter(fails_alone, bad))) or bad

    def _keeping_places(self, pick: Any, bad: list[int], places: list[int], count: int) -> Call:
        """The caller may pair a result for each row with its batch, or gather it."""
        call, good = self._call, [row for row in range(count) if row not in bad]
        smaller: Call = pick(good)
        if call.batches[1:]:
            # Nothing shows which batch a result for each row is of.
            return smaller
        if not call.plan.batches.gathers(call.expected.training, call.batches[0].info.source):
            gaps, rows = call.places or ((), count)
            smaller.places = (more_gaps(gaps, places), rows) if places else None
            return smaller
        if count < call.rows:
            smaller.gaps = more_gaps(call.gaps, bad)
            return smaller
        gaps = tuple(sorted({*call.gaps, *bad}))
        if call.gaps or self._has_met_collective:
            good = [row for row in good if row not in gaps]
            smaller = pick([good[row] for row in nearest_rows(gaps, len(good))])
            utterances, smaller.is_filled = smaller.batches[0].utterances, True
            smaller.unwanted = [utterances[row] for row in gaps] if utterances else ()
        smaller.gaps, smaller.rows = gaps, count
        return smaller

    def _fails(self, call: Call, undo: Any) -> bool:
        call = call.again()
        call.kept = call.kept.map(uncompiled)
        with ExitStack() as stack:
            # Each size would be compiled anew.
            stack.enter_context(compilation_paused())
            # The first run's activations are still there, and a second set may not fit.
            hooks = (
                torch.autograd.graph.saved_tensors_hooks(_forget, _refuse)
                if self._numbers
                else None
            )
            try:
                with trial(call, hooks, undo) as losses:
                    # Beside a bad index, a score that is not finite is the model's own.
                    counts = call.expected.may_train or not self._call.has_bad_index
                    own = losses if self._numbers and counts else None
                    return _has_bad_numbers(running()[-1], own)
            except (CollectiveRefused, BackwardInRerun) as stop:
                if self._numbers:
                    raise CannotRetry("the function cannot be run to its end again") from None
                # The first run failed before it got this far.
                self._has_met_collective |= isinstance(stop, CollectiveRefused)
                return False
            except Exception as error:
                if is_from_signal(error):
                    raise
                if is_fatal(error):
                    raise CannotRetry("the next attempt ran into another failure") from None
                return True


def _rows_of(items: Sequence[Utterance], call: Call) -> list[int]:
    """It is empty unless the row of each is known."""
    rows = {each.id: each.row for each in call.batches[0].utterances}
    return sorted(rows[each.id] for each in items) if all(e.id in rows for e in items) else []


def _shapes(call: Call) -> list[torch.Size]:
    return [each.shape for value in call.kept.values() for each in tree.tensors(value)]


def _has_bad_numbers(call: Call, losses: Sequence[torch.Tensor] | None) -> bool:
    if any(map(any, read_lists(call.bad_indexes))):
        return True
    if losses is None:
        return False
    rows = [each.numbers[0] for each in call.row_losses if each.purpose is not Purpose.SCORING]
    flags = [each.detach().isnan().any() for each in rows]
    totals = read_lists([*(each.detach().float().sum() for each in losses), *flags])
    return not all(map(math.isfinite, totals[: len(losses)])) or any(totals[len(losses) :])


def _forget(tensor: object) -> Any:
    return None


def _refuse(forgotten: object) -> Any:
    raise BackwardInRerun
