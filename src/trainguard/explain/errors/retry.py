"""On request, calls a loss function again after it has raised. Failed attempts leave no trace."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from ...failures import is_fatal, is_out_of_memory
from ...incidents.findings import Finding, ids_of
from ...incidents.text import describe_error, some
from ...parallel.collectives import CollectiveRefused
from ...policy import as_skipped, as_unavoidable
from ...watch.loader.replacement import LastGoodBatch
from ...watch.loss.call import Call
from ...watch.loss.running import BackwardInRerun
from ..loss.kept import can_drop_rows, dump_call, has_one_batch, with_batch, with_rows
from ..rerun import rewind, run_again, trial, why_not_again
from . import exceptions, memory


class CannotRetry(Exception):
    """Its text says why, and follows the word "since"."""


def require_repeatable(call: Call) -> None:
    why_not = why_not_again(call) or (call.ddp_passes and call.ddp_passes.why_not_again)
    if why_not:
        raise CannotRetry(why_not)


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
        may_drop = not call.plan.batches.gathers(call.expected.training)
        for smaller, rows in memory.smaller_calls(call, may_drop):
            done = self._attempt(smaller, is_out_of_memory, on_host=True)
            if done:
                memory.report_repair(call, finding, rows, advice)
                return done
        raise CannotRetry("even the least that it could run did not fit")

    def without_culprits(self, finding: Finding, last_good: LastGoodBatch) -> tuple[Any, ...]:
        call, training = self._call, self._call.expected.training
        if not has_one_batch(call):
            raise CannotRetry("the call does not hold exactly one batch")
        if last_good and self._fails(with_batch(call, last_good.take())):
            raise CannotRetry("the last good batch now fails too, so the data is not at fault")
        finding = replace(finding, remedy="dropped", fatal=False, fix="Check that data.")
        (finding,) = self._reporter.policy.decide([finding], can_skip=training)
        done = self._drop_culprits(finding) if finding.action == "dropped" else ()
        if not done and training and last_good:
            done = self._attempt(with_batch(call, last_good.take()), _is_not_fatal, dummy=True)
            if done:
                self._report(as_skipped([finding]))
        if not done:
            raise CannotRetry("no part of the batch runs, and no good batch can take its place")
        return done

    def _drop_culprits(self, finding: Finding) -> tuple[Any, ...]:
        call = self._call
        if not can_drop_rows(call):
            return ()
        utterances = call.batches[0].utterances
        every = range(len(utterances))
        bad = exceptions.find_culprits(every, lambda keep: self._fails(with_rows(call, keep)))
        keep = [index for index in every if index not in bad]
        # Evaluation on many ranks may gather a result for each row, so copies fill the gaps.
        if keep and call.plan.batches.gathers(call.expected.training):
            keep = [min(keep, key=lambda good: abs(good - index)) for index in every]
        if not keep:
            return ()
        done = self._attempt(with_rows(call, keep) if bad else call, _is_not_fatal)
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
        self._reporter.report(
            [self._call.batches[0].info], findings, partial(dump_call, self._call)
        )

    def _fails(self, call: Call) -> bool:
        try:
            with trial(call):
                return False
        except (CollectiveRefused, BackwardInRerun):
            # The first run failed before it got this far.
            return False
        except Exception as error:
            if is_fatal(error):
                raise
            return True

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
        rewind(attempt)
        try:
            with memory.activations_on_host() if on_host else nullcontext():
                result = self._run(attempt)
        except CollectiveRefused:
            raise CannotRetry("the function now calls its models in another order") from None
        except Exception as error:
            rewind(attempt)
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


def _is_not_fatal(error: Exception) -> bool:
    return not is_fatal(error)
