"""Knows which batches are in flight, at which stage each is, and how much of each was lost."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ..batch.utterances import Utterances
from ..incidents.budget import Budget
from ..incidents.findings import EVALUATION_SET, Finding, Utterance
from ..incidents.position import Position
from ..policy import Policy
from .batch_info import BatchInfo, CallBatch, Source, Stage, candidate_ids
from .handouts import Handout, Handouts
from .training import by_order

# More than any real accumulation. It bounds memory where no guarded optimizer ever steps.
_MOST_ACCUMULATED = 1024


def _identified(
    utterances: Utterances, serial: int, first: int, batch: str, suffix: str
) -> Iterator[Utterance]:
    for index, each in enumerate(utterances, first):
        if not each.id:
            yield each._replace(key=(serial, index), id=f"{batch} row {each.row}", positional=True)
        else:
            yield each._replace(key=(serial, index), id=each.id + suffix * each.is_index)


class BatchTracker:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.handouts: Handouts[BatchInfo] = Handouts()
        # The number of the latest training batch, and the utterances of the whole run.
        self.step = self.seen = self.lost = self.excluded = 0
        # The optimizer steps that were due, and those of them that somebody skipped.
        self.due_steps = self.skipped_steps = 0
        self._last_skipped: object = None
        # The steps that took a batch once more.
        self.repeated_steps = 0
        self.loads = 0
        self.is_probing = self.has_had_gradients = False
        # The loader of the last backward pass, and whether a fetch has met the wrong mode.
        self._trained_on: Source | None = None
        self._mode_misleads = False
        self._evaluated = 0
        self.position: Position | None = None
        self._serials = itertools.count()
        # The counters have been loaded since the batches before this serial, and hold none of them.
        self._counted_from = 0
        # It grows with each batch, loss and step, in evaluation too, and so shows a run's progress.
        self.events = 0
        self.budget = Budget()
        self._accumulated: deque[BatchInfo] = deque(maxlen=_MOST_ACCUMULATED)
        # A device runs behind the host, so it may still be at work on the batch before the last.
        self._computed: deque[CallBatch] = deque(maxlen=2)
        # What the loaders have yielded since the last optimizer step.
        self._loaded: deque[BatchInfo] = deque(maxlen=64)

    def set_position(self, epoch: Any, step: Any) -> None:
        position = (self.position or Position()).moved_to(epoch, step)
        self.position = position if position.numbers() else None

    def forget_position(self) -> None:
        self.position = None

    def place(self, info: BatchInfo) -> None:
        """A batch is about to be used, and the trainer may have given its number by now."""
        if self.position is not None:
            info.position = self.position._replace(is_past=False)
            if info.training and not self.position.is_past:
                self.position = self.position._replace(is_past=True)

    # A batch arrives

    def open(
        self,
        size: int | None,
        training: bool,
        source: Source | None = None,
        state: tuple[bool, bool] = (True, True),
    ) -> BatchInfo:
        """Count a batch. Its `size` is `None` if the user has excluded all that it held.

        `state` is a key of `source.trained`.
        """
        is_probe = self.is_probing or (source is not None and source.is_probe)
        counted = 0 if size is None or is_probe else max(size, 1)
        info = BatchInfo(next(self._serials), self.step, False, counted)
        info.source, info.fetched_in, info.is_probe = source, state, is_probe
        if source is not None:
            source.seen, source.evaluates = source.seen + counted, not training
            if self.loads >= source.began_at + source.is_read_ahead:
                source.presumed = None
        if self.position is not None:
            info.position = self._position_for(training)
        self.seen += info.size
        self.events += 1
        if training:
            self._start_training(info)
        else:
            self._evaluated += 1
        info.name = f"batch {self.step}" if training else f"evaluation batch {self._evaluated}"
        if is_probe:
            info.name = "the trial batch"
        return info

    def _position_for(self, training: bool) -> Position | None:
        position = self.position
        return position if training or position is None else position._replace(is_past=False)

    def presume(self, source: Source) -> None:
        source.presumed = by_order(source, self._trained_on, self._mode_misleads)

    def end_pass(self, source: Source, position: Position | None) -> None:
        """`position` takes the place of one that was set for a batch which never came."""
        self.handouts.end_epoch(source)
        self.position = position or self.position

    def exclude(self, info: BatchInfo, number: int) -> None:
        if info.source is not None and not info.is_probe:
            self.excluded += number
            info.source.excluded += number

    def note_sizes_vary(self, source: Source) -> None:
        source.varies = True

    def note_items(self, info: BatchInfo, items: Callable[[], Any]) -> None:
        info.items = items

    def note_collator(self, info: BatchInfo, collator: Any) -> None:
        info.collator = collator

    def note_cut_short(self, info: BatchInfo) -> None:
        info.is_cut_short = True

    def note_remade(self, info: BatchInfo) -> None:
        info.is_remade = True

    def note_gaps(self, info: BatchInfo, gaps: tuple[int, ...], rows: int) -> None:
        info.gaps, info.rows = gaps, rows

    def upcoming(self, training: bool) -> BatchInfo:
        """For an incident that belongs to no batch. It is not counted."""
        info = BatchInfo(-1, self.step + training, training, 0)
        info.position = self._position_for(training)
        return info

    def identify(self, info: BatchInfo, utterances: Utterances) -> Utterances:
        """Give each utterance its key, and a name by its row if it has no id."""
        # Rows that the user rebuilt after the loader must not share keys with the loader's.
        first = info.size if info.utterances.columns.lengths else 0
        # A batch may show its own indexes, and with no loader nothing else says of which dataset.
        suffix = EVALUATION_SET if info.source is None and not info.training else ""
        make = partial(_identified, utterances, info.serial, first, info.name, suffix)
        return Utterances(utterances.columns, make, None if suffix else utterances.known_ids)

    def hand_out(self, info: BatchInfo, batch: Any, utterances: Utterances) -> None:
        info.utterances = utterances
        self._loaded.append(info)
        self.loads += 1
        self.handouts.add(info, info.source, batch, is_unknown=info.items is not None)

    def replace(self, lost: BatchInfo) -> BatchInfo:
        """For another batch that takes the step of a lost one. It has nothing more to lose."""
        info = self._like(lost, 0, lost.name)
        info.dummy, info.replaces = True, lost
        return info

    def note_part(self, whole: BatchInfo, rows: int) -> None:
        whole.parts += (rows,)

    def open_part(self, whole: BatchInfo, rows: int) -> BatchInfo:
        """Its rows and its step have been counted with the whole, and it can lose only its own."""
        self.note_part(whole, rows)
        name, size = f"{whole.name} part {len(whole.parts)}", min(rows, whole.size)
        info = self._like(whole, size, name)
        info.whole, info.dummy, info.rows = whole, whole.dummy, rows
        return info

    def _like(self, other: BatchInfo, size: int, name: str) -> BatchInfo:
        info = BatchInfo(next(self._serials), other.step, other.training, size, name)
        info.source, info.fetched_in, info.position = other.source, other.fetched_in, other.position
        info.skipped_for, info.is_probe = other.skipped_for, other.is_probe
        return info

    def count_again(self, handout: Handout[BatchInfo], training: bool) -> None:
        """A batch that one function trains on twice counts as two."""
        old = handout.info
        info = self.open(len(old.utterances), training, old.source, old.fetched_in)
        info.name, info.is_repeat = old.name, True
        self.repeated_steps += training and not info.is_probe
        # They are made now, or each pass over a cached batch would lengthen a chain of them.
        rows = self.identify(info, old.utterances)
        info.utterances, info.dummy = Utterances.of(rows, rows.columns), old.dummy
        self.handouts.rebind(handout, info)

    def resize(self, info: BatchInfo, size: int) -> None:
        """A batch of unknown layout counts as one utterance until a loss shows its rows."""
        if size > info.size > 0 and not info.lost:
            more, info.size = size - info.size, size
            self.seen += more
            if info.source is not None:
                info.source.seen += more
            if info.training:
                self.budget.add(info.step, more, self._policy.limits)

    # It moves on

    def computed(self, batch: CallBatch, function: int, training: bool | None) -> None:
        """A loss has returned. `training` is `None` if its result does not tell."""
        info = batch.info
        self.handouts.use(info.whole or info, function, certain=not batch.rivals)
        self._computed.append(batch)
        self.events += 1
        if info.stage < Stage.ACCUMULATED:
            if training is not None:
                self._set_training(info, training)
            info.stage = Stage.COMPUTED

    def read_ahead(self) -> list[BatchInfo]:
        """The training batches that have been loaded and counted, and that no loss has had yet."""
        infos = (each.info for each in self.handouts.in_flight if not each.used_by)
        return [
            info.replaces or info
            for info in infos
            if info.training and info.serial >= self._counted_from
        ]

    def held_by_loaders(self) -> list[BatchInfo]:
        """Those of `read_ahead` that the loop cannot have had yet."""
        reached = [each.info.replaces or each.info for each in self.handouts.within_reach()]
        return [info for info in self.read_ahead() if info not in reached]

    def recently_computed(self) -> list[CallBatch]:
        return list(self._computed)

    def last_computed_ids(self) -> list[str]:
        return candidate_ids(self.recently_computed()[-1:])

    def accumulated(self, info: BatchInfo, function: int | None = None) -> None:
        if not info.training:
            self._set_training(info, True)
        if info.stage < Stage.ACCUMULATED:
            info.stage = Stage.ACCUMULATED
            self.has_had_gradients |= not info.is_probe
            self._trained_on = info.source or self._trained_on
        if function is not None and function not in info.trained_by:
            info.trained_by += (function,)
        if info not in self._accumulated:
            self._accumulated.append(info)

    def gradients_cleared(self) -> tuple[BatchInfo, ...]:
        """Returns the batches whose gradients they were."""
        batches = tuple(self._accumulated)
        for info in batches:
            info.stage = Stage.DONE
        self._accumulated.clear()
        return batches

    def note_skipped_step(self, batches: tuple[BatchInfo, ...], was_due: bool = True) -> None:
        """Several optimizers may skip one step. It `was_due` if `finish_step` has counted it."""
        if batches is not self._last_skipped and not batches[-1].is_probe:
            self._last_skipped = batches
            self.skipped_steps += 1
            self.due_steps += not was_due

    def finish_step(self) -> tuple[BatchInfo, ...]:
        """The batches whose gradients an optimizer is about to use."""
        if not self._accumulated:
            for info in self._presumably_accumulated():
                self.accumulated(info)
                self.place(info)
        batches = self.gradients_cleared()
        self.budget.step_size = sum(info.size for info in batches) if len(batches) > 1 else 0
        self.due_steps += 1
        if batches[-1].is_probe and batches[-1].source is not None:
            batches[-1].source.is_probe = False
        self._loaded.clear()
        self.events += 1
        return batches

    def loaded_since_step(self) -> list[BatchInfo]:
        return list(self._loaded)

    def _presumably_accumulated(self) -> list[BatchInfo]:
        """With neither a loss nor a model guarded, no backward pass is seen."""
        waiting = [info for info in list(self._loaded) if info.stage < Stage.DONE]
        return [info for info in waiting if info.training] or waiting[-1:] or [self.open(1, True)]

    def _set_training(self, info: BatchInfo, training: bool) -> None:
        if info.source is not None:
            if not training and info.source.declared:
                return
            info.source.trained[info.fetched_in] = training
            info.source.evaluates = not training
            self._mode_misleads |= info.fetched_in == (not training, True)
        if training and not info.training:
            self._start_training(info)
        elif info.training and not training and info.step == self.step and info.size:
            # An earlier batch keeps its number, since later ones have been given theirs.
            self.budget.remove(info.step)
            self.step -= 1
            info.step, info.training = self.step, False

    def _start_training(self, info: BatchInfo) -> None:
        self.step += not info.is_probe
        info.step, info.training = self.step, True
        if not info.is_probe:
            self.budget.add(info.step, info.size, self._policy.limits)

    # Some of it is lost

    def charge(self, finding: Finding, owner: BatchInfo, batches: Sequence[BatchInfo]) -> int:
        """Count what a finding's action loses, and return that. A skip loses all of `batches`."""
        owner.reported += ((finding.code, finding.action),)
        if finding.action == "dropped":
            keys = {each.key for each in finding.drops if each.key is not None} - owner.dropped
            owner.dropped |= keys
            unknown = sum(each.key is None for each in finding.drops)
            return self._lose(owner, finding, len(keys) + unknown + finding.lost)
        if finding.action != "skipped":
            return 0
        losing = [info for info in batches if info.lost < info.size]
        lost = sum(self._lose(info, finding, info.size) for info in losing)
        self.budget.count_as_one([info.step for info in losing if info.training])
        for info in batches:
            info.skipped_for = info.skipped_for or finding.code
            if info.stage == Stage.LOADED:
                info.stage = Stage.DONE
        return lost

    def _lose(self, info: BatchInfo, finding: Finding, number: int) -> int:
        number = min(number, info.size - info.lost)
        info.lost += number
        self.lost += number
        if info.source is not None:
            info.source.lost += number
            info.source.zeroed += number * (finding.handled and finding.action == "dropped")
        if number and info.training and finding.spends_budget:
            self.budget.lose(info.step, finding.code, number)
        return number

    def budget_state(self) -> dict[str, Any]:
        return self.budget.state(self._policy.limits)

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Changes nothing if `state` is malformed."""
        totals = int(state["steps"]), int(state["seen"]), int(state["lost"])
        # A state from 0.2.0 or before has none of these.
        more = [int(state.get(name) or 0) for name in ("excluded", "skipped_steps", "updates")]
        self.budget = Budget.from_state(state["budget"])
        self.excluded, self.skipped_steps, self.due_steps = more[0], more[1], more[1] + more[2]
        self.step, self.seen, self.lost = totals
        self._counted_from = next(self._serials)
