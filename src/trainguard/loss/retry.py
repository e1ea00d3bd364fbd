"""`overrides={"exception": "repair"}`: finds the utterances that make the function raise."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .. import compat
from ..batch.guard import NOTHING
from ..batch.repair import Plan, rebuild
from ..failures import is_fatal
from ..incidents.record import Finding, Ruling
from ..incidents.text import some
from ..settings import Settings
from .call import Call
from .exceptions import find_culprits
from .rerun import standing_in
from .run import Run


def wanted(settings: Settings) -> bool:
    # A second forward pass on one rank would hang the others.
    return (
        settings.overrides.get("exception") in ("repair", "skip") and not compat.in_process_group()
    )


def retry(run: Run, finding: Finding, training: bool) -> tuple[Run, Any] | None:
    """The run that succeeded and its result, or `None` if the first error should be raised."""
    batches, ticket = run.batches, run.ticket
    reporter, batch = batches.reporter, run.pristine.batch
    spare = batches.spare_for(run.pristine.function)

    def attempt(batch: Any, quiet: bool = True) -> tuple[Run, Any] | None:
        _rewind(run)
        call, invocation = Call(batches, ticket, quiet), run.pristine.with_batch(batch)
        try:
            with standing_in(call):
                result = invocation.run_on_copy()
        except Exception as error:
            _rewind(run)
            if is_fatal(error):
                raise
            return None
        return replace(run, call=call, invocation=invocation, pristine=invocation), result

    if batch is NOTHING or run.void or (spare is not NOTHING and attempt(spare) is None):
        return None
    view = run.view()
    finding.remedy, finding.did, finding.fatal = "dropped", "Dropped what causes it.", False
    finding.fix = "Check that data."
    if view is not None and reporter.settings.action(finding) == "dropped":

        def only(keep: list[int]) -> Any:
            return rebuild(batch, view, Plan(keep))

        every = range(len(view.lengths))
        bad = find_culprits(every, lambda keep: attempt(only(keep)) is None)
        keep = [index for index in every if index not in bad]
        finding.rows, finding.lost = tuple(bad), len(bad)
        finding.origins = finding.culprits = tuple(view.origins[index] for index in bad)
        if bad:
            finding.found += f" It is caused by {some(origin.id for origin in finding.origins)}."
        else:
            finding.remedy, finding.did = "repaired", "It did not recur."
        done = attempt(only(keep) if bad else batch, quiet=False) if keep else None
        if done is not None:
            reporter.report(ticket, [Ruling(finding, finding.remedy)], run.dump)
            batches.apply(batch, view, Plan(keep), ticket)
            return done
    # Evaluation never repeats a batch, and with no good batch the code itself may be at fault.
    done = attempt(spare) if training and spare is not NOTHING else None
    if done is None:
        _rewind(run)
        return None
    finding.did = ""
    reporter.report(ticket, [Ruling(finding, "skipped")], run.dump)
    done[0].void = True
    return done


def _rewind(run: Run) -> None:
    if run.model_state is not None and run.conditions is not None:
        run.model_state.restore()
        run.conditions.random_state.restore()
