"""On request, calls a loss function again after it has raised. Failed attempts leave no trace."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from .. import compat
from ..batch.expected import ExpectedShape
from ..batch.replacement import LastGoodBatch
from ..diagnosis import exceptions
from ..diagnosis.reordering import BackwardInRerun
from ..failures import is_fatal, is_out_of_memory
from ..incidents.findings import Finding, ids_of
from ..incidents.text import describe_error, some
from ..model.state import ModelState
from ..parallel import ddp, fsdp
from ..parallel.collectives import CollectiveRefused
from ..policy import as_skipped, as_unavoidable
from . import memory
from .call import LossCall, standing_in
from .saved import SavedCall


class CannotRetry(Exception):
    """Its text says why, and follows the word "since"."""


class Start(NamedTuple):
    """What it takes to run one call again. It is kept only if the user has asked for retries."""

    state: ModelState
    passes: ddp.DdpPasses
    expected: ExpectedShape

    def require_repeatable(self, saved: SavedCall) -> None:
        if saved.function is None:
            raise CannotRetry("the function was given the model's outputs")
        if compat.in_process_group() and fsdp.is_sharded(self.state.models):
            raise CannotRetry("FSDP cannot repeat a pass on one rank")
        if self.passes.why_not_again is not None:
            raise CannotRetry(self.passes.why_not_again)


class Retry:
    """Each method returns the function's result, or raises `CannotRetry`."""

    def __init__(
        self,
        saved: SavedCall,
        start: Start,
        execute: Callable[[SavedCall, bool], Any],
        has_trained: Callable[[], bool],
    ) -> None:
        """`execute` runs a call in place of the first, and is told whether it is a dummy."""
        self._saved, self._start = saved, start
        self._execute, self._has_trained = execute, has_trained
        self._reporter = saved.context.reporter

    def require_safe(self) -> None:
        self._start.require_repeatable(self._saved)
        if self._has_trained():
            raise CannotRetry("the function had begun its own backward pass")

    def with_less_memory(self, finding: Finding, advice: str) -> Any:
        saved = self._saved
        # Evaluation on many ranks may gather a result for each row.
        may_drop = not saved.context.batch_guard.gathers(saved.context.training)
        for smaller, rows in memory.smaller_calls(saved, self._start.expected, may_drop):
            done = self._attempt(smaller, is_out_of_memory, on_host=True)
            if done:
                memory.report_repair(saved, finding, rows, advice)
                return done[0]
        raise CannotRetry("even the least that it could run did not fit")

    def without_culprits(self, finding: Finding, last_good: LastGoodBatch) -> Any:
        saved, training = self._saved, self._saved.context.training
        if not saved.has_one_batch:
            raise CannotRetry("the call does not hold exactly one batch")
        if last_good and self._fails(saved.with_batch(last_good.take())):
            raise CannotRetry("the last good batch now fails too, so the data is not at fault")
        finding = replace(finding, remedy="dropped", fatal=False, fix="Check that data.")
        (finding,) = self._reporter.policy.decide([finding], can_skip=training)
        done = self._drop_culprits(finding) if finding.action == "dropped" else ()
        if not done and training and last_good:
            done = self._attempt(saved.with_batch(last_good.take()), _is_not_fatal, dummy=True)
            if done:
                self._report(as_skipped([finding]))
        if not done:
            raise CannotRetry("no part of the batch runs, and no good batch can take its place")
        return done[0]

    def _drop_culprits(self, finding: Finding) -> tuple[Any, ...]:
        saved, expected = self._saved, self._start.expected
        if not saved.can_drop_rows():
            return ()
        utterances = saved.batches[0].utterances
        every = range(len(utterances))
        bad = exceptions.find_culprits(
            every, lambda keep: self._fails(saved.with_rows(keep, expected))
        )
        keep = [index for index in every if index not in bad]
        # Evaluation on many ranks may gather a result for each row, so copies fill the gaps.
        if keep and saved.context.batch_guard.gathers(training=saved.context.training):
            keep = [min(keep, key=lambda good: abs(good - index)) for index in every]
        if not keep:
            return ()
        done = self._attempt(saved.with_rows(keep, expected) if bad else saved, _is_not_fatal)
        if done:
            culprits = tuple(utterances[index] for index in bad)
            cause = f" It is caused by {some(ids_of(culprits))}." if ids_of(culprits) else ""
            finding = replace(
                finding,
                found=finding.found + cause,
                remedy="dropped" if bad else "repaired",
                wording={"dropped": "Dropped what causes it.", "repaired": "It did not recur."},
                named=culprits,
                culprits=culprits,
                drops=culprits,
                rows=tuple(bad),
            )
            self._report(as_unavoidable(finding))
        return done

    def _report(self, findings: list[Finding]) -> None:
        self._reporter.report([self._saved.batches[0].info], findings, self._saved.dump)

    def _fails(self, saved: SavedCall) -> bool:
        """A trial, which no other rank and no optimizer can notice."""
        self._rewind()
        try:
            with standing_in(LossCall(saved.context, is_trial=True)), ddp.bypassed():
                saved.losses_again()
        except (CollectiveRefused, BackwardInRerun):
            # The first run failed before it got this far.
            return False
        except Exception as error:
            if is_fatal(error):
                raise
            return True
        finally:
            self._rewind()
        return False

    def _attempt(
        self,
        saved: SavedCall,
        is_expected: Callable[[Exception], bool],
        on_host: bool = False,
        dummy: bool = False,
    ) -> tuple[Any, ...]:
        """The result in a tuple, which is empty after an error that `is_expected`."""
        self.require_safe()
        self._rewind()
        try:
            with memory.activations_on_host() if on_host else nullcontext():
                result = self._execute(saved, dummy)
        except CollectiveRefused:
            raise CannotRetry("the function now calls its models in another order") from None
        except Exception as error:
            self._rewind()
            if is_expected(error):
                return ()
            if is_fatal(error):
                raise
            why = f"the next attempt raised {describe_error(error)}"
        else:
            if not self._start.passes.is_behind():
                return (result,)
            why = "the function now makes fewer passes through DDP"
        raise CannotRetry(why)

    def _rewind(self) -> None:
        self._start.state.restore()
        if self._saved.random_state is not None:
            self._saved.random_state.restore()


def _is_not_fatal(error: Exception) -> bool:
    return not is_fatal(error)
