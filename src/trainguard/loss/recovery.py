"""After the loss function has raised: explains the error, and on request drops what causes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from .. import compat
from ..batch.expected import ExpectedShape
from ..batch.guard import Checked
from ..batch.repair import Plan
from ..batch.replacement import LastGoodBatch
from ..diagnosis import exceptions
from ..failures import is_fatal
from ..incidents.findings import Finding, ids_of
from ..incidents.text import some
from ..model.state import ModelState
from ..policy import Policy, as_skipped, as_unavoidable
from ..tracker import certain_utterances
from .call import LossCall, standing_in
from .saved import SavedCall


class Recovered(NamedTuple):
    saved: SavedCall
    call: LossCall
    result: Any
    # The batch was lost, and the last good one ran only so that there is a result.
    dummy: bool = False


def can_retry() -> bool:
    # A second forward pass on one rank would hang the others.
    return not compat.in_process_group()


def will_retry(policy: Policy) -> bool:
    return policy.retries_exceptions and can_retry()


def report(error: Exception, saved: SavedCall, finding: Finding, where: str) -> None:
    """Put the error on record, and add a note to it. The caller raises it again."""
    reporter, batches = saved.context.reporter, saved.batches
    run_dir, infos = reporter.policy.settings.run_dir, [batch.info for batch in batches]
    could_drop = can_retry() and _has_one_batch(saved) and not reporter.policy.retries_exceptions
    folder = reporter.folder()
    is_dumped = folder is not None and folder.has_room(finding.code, reporter.policy.limits)
    fix = exceptions.advice(is_dumped, could_drop and not is_fatal(error))
    for incident in reporter.record(
        infos, reporter.policy.decide([replace(finding, fix=fix)]), saved.dump
    ):
        dump = incident.details.get("dump")
        what = f"{infos[-1].where}: raised {where}"
        exceptions.annotate(error, what, certain_utterances(batches), dump and f"{run_dir}/{dump}")


class Retry:
    """`overrides={"exception": "repair"}`. The attempts that fail leave no trace."""

    def __init__(self, saved: SavedCall, state: ModelState, expected: ExpectedShape) -> None:
        self._saved, self._state, self._expected = saved, state, expected
        self._reporter = saved.context.reporter

    def recover(self, finding: Finding, last_good: LastGoodBatch) -> Recovered | None:
        """`None` if the first error should be raised."""
        saved, training = self._saved, self._saved.context.training
        if not _has_one_batch(saved) or saved.function is None:
            return None
        # If the last good batch fails too, the code is at fault and not the data.
        if last_good and self._attempt(last_good.take()) is None:
            return None
        finding = replace(finding, remedy="dropped", fatal=False, fix="Check that data.")
        (finding,) = self._reporter.policy.decide([finding], can_skip=training)
        done = self._drop_culprits(finding) if finding.action == "dropped" else None
        if done is None and training and last_good:
            done = self._attempt(last_good.take())
            if done is not None:
                self._report(as_skipped([finding]))
                return done._replace(dummy=True)
        if done is None:
            self._rewind()
        return done

    def _drop_culprits(self, finding: Finding) -> Recovered | None:
        saved = self._saved
        (batch,) = saved.batches
        view = saved.view(batch)
        if view is None or batch.path is None:
            return None
        whole, rebuilt = saved.arguments.get(batch.path), saved.context.batch_guard.rebuilt

        def only(keep: list[int]) -> Checked:
            return rebuilt(whole, view, Plan(keep), self._expected)

        every = range(len(view.utterances))
        bad = exceptions.find_culprits(every, lambda keep: self._attempt(only(keep)) is None)
        keep = [index for index in every if index not in bad]
        if not keep:
            return None
        done = self._attempt(only(keep) if bad else Checked(whole, view.utterances), reports=True)
        if done is not None:
            culprits = tuple(view.utterances[index] for index in bad)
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

    def _attempt(self, checked: Checked, reports: bool = False) -> Recovered | None:
        self._rewind()
        first = self._saved
        batch = first.batches[0]._replace(utterances=checked.utterances)
        arguments = first.arguments.with_value(batch.path or (), checked.batch)
        saved = replace(
            first, context=first.context._replace(batches=(batch,)), arguments=arguments
        )
        call = LossCall(saved.context, saved.dump if reports else None)
        function: Callable[..., Any] = saved.function  # type: ignore[assignment]
        given = saved.copy_of_arguments()
        try:
            with standing_in(call):
                return Recovered(saved, call, function(*given.args, **given.kwargs))
        except Exception as error:
            self._rewind()
            if is_fatal(error):
                raise
            return None

    def _rewind(self) -> None:
        self._state.restore()
        if self._saved.random_state is not None:
            self._saved.random_state.restore()


def _has_one_batch(saved: SavedCall) -> bool:
    return len(saved.batches) == 1 and saved.batches[0].path is not None
