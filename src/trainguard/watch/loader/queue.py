"""Replaces a lost batch by a dummy, and in evaluation a lost row by a copy. Neither counts."""

from __future__ import annotations

from collections import deque

from ... import tree
from ...batch.gaps import more_gaps, nearest_rows
from ...compat.devices import world_size
from ...explain.rows.ways import collated_to_size
from ...failures import unless_fatal
from ...incidents.codes import CODES
from ...incidents.findings import Finding
from ...layouts.huggingface import made_harmless
from ...policy import as_unavoidable
from ..batch_info import BatchInfo, Source
from .checked import NOTHING, Checked, Loaded, Options
from .feed import Feed
from .fields import count_rows
from .notes import Notes
from .spares import spare_of

_LEFT_OUT = Options()
_TAKES_TURN = Options(replacement="A good batch takes its turn, and counts for nothing.")
_ON_MANY_RANKS = "A good batch takes its turn, so that no rank waits, and counts for nothing."


class BatchQueue:
    """The batches of one epoch that are ready for the loop, with the lost ones replaced.

    Every rank must run as many batches as its peers. It cannot ask them, since a collective would
    hang where only some ranks iterate. So with many ranks, no batch is ever left out.
    """

    def __init__(self, feed: Feed, source: Source) -> None:
        self._feed, self._source, self._last_good = feed, source, feed.last_good
        self._reporter, self._batches = feed.parts.reporter, feed.parts.batches
        self._tracker, self._keeps_count = self._reporter.tracker, feed.options.keeps_count
        # With it, the trainer itself puts each result in its place, and no row needs a copy.
        self.on_gaps = feed.options.gaps_taker and feed.options.gaps_taker()
        self.ready: deque[Loaded] = deque()
        # The lost batches that wait for a good one to take their place.
        self._owed: list[Loaded] = []
        self._good_rows: int | None = None
        self._good_info: BatchInfo | None = None
        self._sizes: set[int] = set()
        # A loader that is read in step with another must not fall behind it by a lost batch.
        self._is_zipped = False
        self._last_step: int | None = None
        self._last_loads: int | None = None

    @property
    def waiting(self) -> int:
        return len(self._owed)

    def options(self, training: bool) -> Options:
        batches, passes = self._batches, self._reporter.passes
        # The last batch of a pass may be short, but then no other follows it.
        if len(self._sizes) > 1:
            self._tracker.note_sizes_vary(self._source)
        if training:
            # Another loader's batch has come between two of these, or is about to.
            step, last = self._tracker.step - self._tracker.repeated_steps, self._last_step
            is_between = (
                passes.starts_beside_other(self._source) if last is None else step > last + 1
            )
            self._is_zipped, self._last_step = self._is_zipped or is_between, step
        else:
            # Evaluation has no steps, and may run a whole other loader for each of its batches.
            loads, last = self._tracker.loads, self._last_loads
            is_between = last is None or loads > last + 1 or bool(self._owed)
            self._is_zipped = is_between and passes.began_with_other(self._source)
            self._last_loads = loads
        gathers = not (training or self.on_gaps) and batches.gathers(training, self._source)
        if world_size() > 1:
            return Options(gathers=gathers, strips=batches.strips, replacement=_ON_MANY_RANKS)
        if training:
            return _TAKES_TURN if self._keeps_count or self._is_zipped else _LEFT_OUT
        # In one process, only such a trainer needs a result for every row.
        return _TAKES_TURN if self.on_gaps or self._is_zipped else _LEFT_OUT

    def loaded(
        self,
        info: BatchInfo,
        checked: Checked,
        original: object,
        options: Options,
        rows: int | None,
        notes: Notes,
    ) -> Loaded:
        """`rows` is how many the batch had when it came to be checked, if that is known."""
        if rows is None and self.on_gaps is not None and original is not NOTHING:
            # A dispatcher's batch comes whole, and the trainer still needs a result for each row.
            rows = count_rows(original)
        wanted = None if rows is None else rows + len(notes.gaps)
        if options.replacement and not self._batches.gathering.is_over:
            self._batches.gathering.note_batch(info.training, info.size)
        if notes.excluded:
            self._tracker.exclude(info, notes.excluded)
        if notes.gaps:
            self._tracker.note_remade(info)
            gaps = more_gaps(notes.gaps, checked.gaps)
            if options.gathers and rows and checked.batch is not NOTHING:
                checked = self._with_rows(checked, rows, nearest_rows(notes.gaps, rows))
            checked = checked._replace(gaps=gaps)
        if self._batches.gathering.trains_on_gathered and info.training and checked.gaps:
            why = "training gathers rows from all ranks, so none can be left out alone."
            checked = self._lost_whole(info, checked, why)
        elif notes.excluded and self._is_zipped and self._reporter.policy.skips("load-error"):
            why = "an utterance is excluded, and in skip mode no row goes from one loader alone."
            checked = self._lost_whole(info, checked, why)
        if options.gathers and wanted:
            self._tracker.note_gaps(info, checked.gaps, wanted)
            self._sizes.add(wanted)
        if self._tracker.budget.is_unchecked:
            self._reporter.enforce_budget(info)
        return Loaded(info, checked, options, wanted, original)

    def add(self, loaded: Loaded) -> None:
        """For a batch that would be replaced if it were lost."""
        lost, policy = loaded.checked.batch is NOTHING, self._reporter.policy
        if policy.repairs or self._feed.options.exclude.ids:
            if lost:
                self._owed.append(loaded)
            else:
                batch, utterances, gaps = loaded.checked
                if world_size() == 1 and loaded.info.training:
                    # The loop may take keys out of its batch, so a dummy needs its own containers.
                    self._last_good.keep(Checked(tree.copy(batch), utterances))
                else:
                    self._last_good.keep_intact(Checked(batch, utterances))
                self._good_info = loaded.info
                self._good_rows = loaded.rows and loaded.rows - len(gaps) * bool(self.on_gaps)
            while self._owed and self._last_good:
                self.ready.append(self._dummy_for(self._owed.pop(0)))
            if self._owed and self._feed.options.is_collective:
                # This rank has had no good batch yet, and cannot read on to one.
                own = self._owed.pop()
                harmless = Checked(made_harmless(own.original))
                self.ready.append(self._as_dummy(own, harmless, own.rows or 0))
            is_overdue = (
                not loaded.info.training and len(self._owed) > policy.limits.max_lost_batches
            )
            if is_overdue and world_size() > 1:
                self.give_up_waiting()
        if not lost:
            self.ready.append(loaded)

    def give_up_waiting(self) -> bool:
        """If the dataset has no spare either, evaluation runs the lost ones and training raises."""
        owed, self._owed = self._owed, []
        if not owed or world_size() == 1:
            return False
        if (spare := spare_of(self._feed)) is not None:
            self._last_good.keep(spare)
            self._good_rows = 1
            self.ready.extend(map(self._dummy_for, owed))
            return True
        runs = all(not each.info.training and each.original is not NOTHING for each in owed)
        finding = Finding(
            "empty-loader",
            "this rank has no good batch to repeat, and the others would wait for it.",
            "logged" if runs else "raised",
            wording={"logged": "Ran the skipped batches after all, as they are."},
            fix="Mend what it has lost or excluded, or give each rank more of the data.",
        )
        self._reporter.report([owed[-1].info], as_unavoidable(finding))
        self.ready.extend(each._replace(checked=Checked(each.original)) for each in owed)
        return True

    def _lost_whole(self, info: BatchInfo, checked: Checked, found: str) -> Checked:
        if checked.batch is not NOTHING:
            code = info.reported[-1][0] if info.reported else "excluded-partner"
            finding = Finding(code, found, "skipped", fix=CODES["excluded-partner"].fix)
            self._reporter.report([info], as_unavoidable(finding))
        return Checked(NOTHING)

    def _dummy_for(self, lost: Loaded) -> Loaded:
        checked = self._last_good.take()
        has = len(checked.utterances) or self._good_rows
        keeps_rows = (
            lost.options.gathers or self.on_gaps or self._batches.gathering.trains_on_gathered
        )
        if keeps_rows and has and lost.rows and has != lost.rows:
            checked = self._resized(checked, has, lost.rows)
        return self._as_dummy(lost, checked, lost.rows or has or 0)

    def _as_dummy(self, lost: Loaded, checked: Checked, rows: int) -> Loaded:
        info = self._tracker.replace(lost.info)
        self._tracker.note_gaps(info, (), rows)
        return Loaded(info, checked._replace(gaps=tuple(range(rows))), lost.options, rows)

    def _resized(self, good: Checked, has: int, rows: int) -> Checked:
        """A field of an unknown layout may not follow the rows, as clips do not follow texts."""
        info, fields = self._good_info, self._feed.plan.fields
        made = info and info.items and unless_fatal(collated_to_size, good, info, fields, rows)
        return made or self._with_rows(good, has, [min(row, has - 1) for row in range(rows)])

    def _with_rows(self, checked: Checked, has: int, picks: list[int]) -> Checked:
        with self._reporter.log.survives("fill a batch up"):
            return self._batches.with_rows(checked, has, picks, self._feed.plan)
        return checked
