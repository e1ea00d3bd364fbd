"""Calls a loss function again after it has failed. Failed attempts leave no trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from ...failures import is_fatal, is_out_of_memory, unless_fatal
from ...incidents.findings import Action, Finding
from ...incidents.text import describe_error
from ...parallel.collectives import CollectiveRefused
from ...policy import as_skipped, as_unavoidable
from ...watch.loader.replacement import LastGoodBatch
from ...watch.loss.call import Call
from ..loss.groups import NEEDS_WHOLE_BATCHES
from ..loss.kept import dump_call, with_batches
from ..loss.scores import is_only_totals
from ..rerun import CannotRetry, require_repeatable, rewind, run_again
from ..rows.call_ways import has_rows, without_rows
from ..rows.culprits import Culprits, Trials
from ..rows.findings import for_exception
from . import memory
from .notes import Explained


class Retry:
    """Each method returns the call that got through and its result, or raises `CannotRetry`."""

    def __init__(
        self, call: Call, enter: Callable[[Call], None], leave: Callable[[Call], None]
    ) -> None:
        """`enter` and `leave` go round an attempt as they went round the first."""
        self._call, self._enter, self._leave = call, enter, leave
        self._reporter, self._latest = call.plan.reporter, call

    def require_safe(self) -> None:
        require_repeatable(self._call)
        if self._latest.stepped or self._latest.ran_backward:
            raise CannotRetry("the function had begun its own backward pass")

    def with_less_memory(self, finding: Finding, advice: str) -> tuple[Any, ...]:
        call = self._call
        # Evaluation on many ranks may gather a result for each row.
        may_drop = not call.plan.batches.gathers(
            call.expected.training, call.batches[0].info.source
        )
        for smaller, rows in memory.smaller_calls(call, finding, may_drop):
            done = self._attempt(smaller, is_out_of_memory, on_host=True)
            if done:
                memory.report_repair(call, finding, rows, advice)
                return done
        raise CannotRetry("even the least that it could run did not fit")

    def without_culprits(
        self, explained: Explained, last_good: Sequence[LastGoodBatch]
    ) -> tuple[Any, ...]:
        """`last_good` has an entry for each batch of the call."""
        call, training, policy = self._call, self._call.expected.training, self._reporter.policy
        # What the guard has repaired or let through must not end a run.
        infos = [batch.info for batch in call.batches]
        blames_data = policy.retries_exceptions or any(info.is_cut_short for info in infos)
        insists = blames_data or any(info.is_remade for info in infos)
        can_stand_in = insists and all(last_good)
        if not (insists or has_rows(call)):
            raise CannotRetry("the rows of this batch are not known")
        trials = Trials(call, numbers=False)
        recurs = trials.recurs()
        if can_stand_in and trials.fails(_with_good(call, last_good)):
            raise CannotRetry("the last good batch now fails too, so the data is not at fault")
        finding = replace(explained.finding, remedy="dropped", fatal=False, fix="Check that data.")
        (finding,) = policy.decide([finding], can_skip=training)
        if not recurs and policy.retries_exceptions:
            done = self._attempt(call, _is_not_fatal)
            if done:
                wording: dict[Action, str] = {"repaired": "It did not recur."}
                self._report(
                    as_unavoidable(replace(finding, remedy="repaired", wording=wording, named=()))
                )
                return done
        is_wanted = recurs and finding.action == "dropped"
        culprits = trials.culprits(may_be_most=blames_data) if is_wanted else None
        if culprits is not None:
            done = self._attempt(culprits.smaller, _is_not_fatal)
            culprits.effects.keep_last_run()
            if done:
                for each in (*culprits.elsewhere, culprits):
                    found = for_exception(call, finding, each, explained.is_bad_index)
                    self._report(found, each.smaller)
                return done
        if can_stand_in:
            # A trial that was stopped early has shown nothing about the batch's size.
            is_by_size = recurs and not blames_data and _fails_as_small(trials, call, last_good)
            good = _with_good(call, last_good)
            done = self._attempt(good, _is_not_fatal, dummy=True)
            # An evaluation loop pairs a blank for each row of that batch with its own references.
            pairs = zip(good.batches, call.batches)
            fits = all(0 < len(new.utterances) == len(old.utterances) for new, old in pairs)
            if done and (training or fits or is_only_totals(done[1])):
                found = as_skipped([_of_remade_batch(finding) if is_by_size else finding])
                self._reporter.report(infos, found, partial(dump_call, call))
                return done
        raise CannotRetry("no part of the batch runs, and no good batch can take its place")

    def without(self, culprits: Culprits) -> tuple[Call, Any]:
        """After a first run that has returned. The trials have shown that this one passes."""
        attempt = culprits.smaller.again(is_silent=False)
        _rewind(attempt)
        try:
            return attempt, self._run(attempt)
        finally:
            culprits.effects.keep_last_run()

    def _report(self, findings: list[Finding], of: Call | None = None) -> None:
        self._reporter.report(
            [(of or self._call).batches[0].info], findings, partial(dump_call, self._call)
        )

    def _attempt(
        self,
        call: Call,
        is_expected: Callable[[Exception], bool],
        on_host: bool = False,
        dummy: bool = False,
    ) -> tuple[Any, ...]:
        """Runs in place of the first. It gives nothing after an error that `is_expected`."""
        self.require_safe()
        attempt = self._latest = call.again(is_silent=False)
        attempt.dummy |= dummy
        _rewind(attempt)
        try:
            with memory.activations_on_host() if on_host else nullcontext():
                result = self._run(attempt)
        except CollectiveRefused:
            raise CannotRetry("the function now calls its models in another order") from None
        except Exception as error:
            _rewind(attempt)
            if is_expected(error):
                return ()
            if is_fatal(error):
                raise
            why = f"the next attempt raised {describe_error(error)}"
        else:
            if attempt.ddp_passes is None or not attempt.ddp_passes.is_behind():
                return attempt, result
            why = "the function now makes fewer passes through DDP"
        raise CannotRetry(why)

    def _run(self, attempt: Call) -> Any:
        try:
            self._enter(attempt)
            return run_again(attempt)
        except BaseException:
            attempt.release()
            raise
        finally:
            self._leave(attempt)
            attempt.model_inputs = ()


def _with_good(call: Call, last_good: Sequence[LastGoodBatch]) -> Call:
    """Every batch is replaced, since a function may need its batches to fit each other."""
    return with_batches(call, [each.take() for each in last_good])


def _fails_as_small(trials: Trials, call: Call, last_good: Sequence[LastGoodBatch]) -> bool:
    """Whether good rows fail too when they are as few. If that cannot be tried, they may."""
    rows = len(call.batches[0].utterances)
    if not rows or call.batches[1:]:
        return True
    good = _with_good(call, last_good)
    extra = range(rows, len(good.batches[0].utterances))
    smaller = unless_fatal(next, without_rows(good, extra))
    return smaller is None or trials.fails(smaller)


def _of_remade_batch(finding: Finding) -> Finding:
    """The rows that were left are sound, and so are not named."""
    found = finding.found.partition(" The batch holds")[0]
    return replace(
        finding,
        found=f"{found} The guard had taken rows out of this batch, and a whole one runs.",
        named=(),
        fix=NEEDS_WHOLE_BATCHES,
    )


def _rewind(call: Call) -> None:
    """The loop has not gone on since the call began, so all that has changed is the call's."""
    rewind(call)
    if call.before is not None:
        call.before.restore()


def _is_not_fatal(error: Exception) -> bool:
    return not is_fatal(error)
