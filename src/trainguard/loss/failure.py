"""After a guarded loss function has raised: puts that on record, or tries again on request."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .. import compat
from ..device import negate
from ..failures import add_note, drop_traceback, is_device_error, is_fatal
from ..incidents.device_errors import note_device_error
from ..incidents.record import GuardError
from ..model.batchnorm import largest_values, statistics_are_finite
from ..step.backward import Attachments
from .call import LossCall
from .errors import Explained
from .guard import LossGuard
from .recovery import CannotRetry, Retry, Start
from .run import Run, enter, leave
from .saved import SavedCall

_WHERE = "in the loss function"


class Failure(NamedTuple):
    """An error that is to be retried."""

    # It is taken out of this list to be raised, or its traceback would lead back to it.
    errors: list[Exception]
    explained: Explained
    retry: Retry
    dropped_traceback: str


class Failures:
    """There is one for each guarded function, whose `key` the tracker knows it by."""

    def __init__(self, function: Callable[..., Any], guard: LossGuard, key: int) -> None:
        self._function, self._guard, self._key = function, guard, key
        self._reporter, self._policy = guard.reporter, guard.reporter.policy
        # Whether it has returned in training (True) and in evaluation (False).
        self._has_worked: set[bool] = set()

    def note_success(self, run: Run) -> None:
        self._has_worked.add(run.inputs.training)

    def explain(self, run: Run, error: Exception) -> Failure | None:
        """`None` if the error is to be raised. It is on record by then."""
        saved, policy = run.saved, self._policy
        run.call.forget()
        run.model_inputs = ()
        if is_device_error(error):
            note_device_error(self._reporter, error, _WHERE, saved.batches, saved.dump)
            return None
        for batch in saved.batches:
            self._reporter.tracker.computed(batch, self._key, None)
        with self._reporter.log.survives("explain an exception"):
            # The user may catch the error and train on.
            if not is_fatal(error) and policy.intervenes("non-finite-buffer"):
                statistics = self._guard.models.statistics
                finite = statistics_are_finite(largest_values(statistics.after_forward()))
                statistics.restore(run.micro_batch.statistics, negate(finite))
            if isinstance(error, GuardError):
                return None
            explained, why_not = self._guard.errors.explain(error, saved.batches, _WHERE), None
            wanted = policy.retries_exceptions and not (explained.cause or run.dummy)
            if run.start and (policy.retries_out_of_memory if explained.out_of_memory else wanted):
                try:
                    retry = self._retry(run, run.start)
                    text = drop_traceback(error) if explained.out_of_memory else ""
                    return Failure([error], explained, retry, text)
                except CannotRetry as refusal:
                    why_not = str(refusal)
            could_drop = saved.has_one_batch and run.inputs.training in self._has_worked
            self._guard.errors.report(
                error, explained, saved.batches, saved.dump, could_drop, why_not
            )
        return None

    def recover(self, run: Run, failure: Failure) -> tuple[Any, ...]:
        """The result in a tuple, which is empty if the first error is to be raised after all."""
        saved, (errors, explained, retry, text) = run.saved, failure
        try:
            if explained.out_of_memory:
                return (
                    retry.with_less_memory(explained.finding, self._guard.errors.sizes.advice()),
                )
            last_good = self._guard.last_good.of(self._function, saved.batches[0].path or ())
            return (retry.without_culprits(explained.finding, last_good),)
        except CannotRetry as refusal:
            if text:
                add_note(errors[0], f"It was first raised here:\n{text}")
            why_not = str(refusal)
            self._guard.errors.report(
                errors[0], explained, saved.batches, saved.dump, why_not=why_not
            )
            return ()

    def _retry(self, run: Run, start: Start) -> Retry:
        was_dummy = run.dummy

        def execute(saved: SavedCall, dummy: bool) -> Any:
            run.saved, run.dummy, run.attached = saved, dummy or was_dummy, Attachments()
            run.call = LossCall(saved.context, None if run.dummy else saved.dump)
            given = saved.copy_of_arguments()
            try:
                enter(self._guard, run)
                return self._function(*given.args, **given.kwargs)
            except BaseException:
                run.call.forget()
                raise
            finally:
                leave(self._guard, run)
                run.model_inputs = ()

        retry = Retry(run.saved, start, execute, lambda: run.stepped or run.call.ran_backward)
        retry.require_safe()
        if _altered_beside_batches(run):
            raise CannotRetry("the function has changed an argument that is no batch")
        return retry


def _altered_beside_batches(run: Run) -> bool:
    """Only batches are copied before a call, so any other tensor must be as it was."""
    paths = [batch.path for batch in run.saved.batches if batch.path is not None]
    return any(
        compat.write_count(tensor) != writes
        for (place, tensor), writes in zip(run.inputs.tensors, run.writes)
        if not any(place[: len(path)] == path for path in paths)
    )
