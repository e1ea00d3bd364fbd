"""After a guarded loss function has raised: puts that on record, or tries again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ...compat.autograd import end_checkpoints
from ...device import negate
from ...failures import add_note, drop_traceback, is_device_error, is_fatal
from ...incidents.device_errors import note_device_error
from ...incidents.record import GuardError
from ...watch.loader.replacement import LastGoodArguments
from ...watch.loss.call import Call
from ...watch.model.statistics import largest_values, statistics_are_finite
from ..loss.kept import dump_call, has_one_batch
from ..loss.moved import identify
from ..loss.stand_ins import shapes_left
from ..rerun import CannotRetry, rewind
from ..rows.culprits import SharesCache
from .notes import Errors, Explained
from .retry import Retry

_WHERE = "in the loss function"


class Failure(NamedTuple):
    """An error that is to be retried."""

    # It is taken out of this list to be raised, or its traceback would lead back to it.
    errors: list[Exception]
    explained: Explained
    retry: Retry
    dropped_traceback: str


class Failures(NamedTuple):
    errors: Errors
    last_good: LastGoodArguments
    # These go round each run of the function.
    enter: Callable[[Call], None]
    leave: Callable[[Call], None]

    def explain(self, call: Call, error: Exception) -> Failure | None:
        """`None` if the error is to be raised. It is on record by then."""
        plan, dump = call.plan, partial(dump_call, call)
        reporter, policy = plan.reporter, plan.policy
        call.note_writes()
        if not is_fatal(error):
            identify(call)
        call.release()
        if is_device_error(error):
            note_device_error(reporter, error, _WHERE, call.batches, dump)
            return None
        for batch in call.batches:
            reporter.tracker.computed(batch, plan.key, None)
        with reporter.log.survives("explain an exception"):
            # The user may catch the error and train on.
            if not is_fatal(error) and policy.intervenes("non-finite-buffer"):
                statistics = plan.models.statistics
                finite = statistics_are_finite(largest_values(statistics.after_forward()))
                statistics.restore(call.statistics, negate(finite))
            if isinstance(error, GuardError):
                return None
            explained, why_not = self.errors.explain(error, call.batches, _WHERE), None
            # Until the function has worked, such errors as a `NameError` need no search.
            is_plausible = (
                explained.may_come_from_data or bool(plan.has_worked) or policy.retries_exceptions
            )
            may_be_rows = is_plausible and not (explained.cause or call.dummy)
            if explained.out_of_memory:
                wanted = policy.retries_out_of_memory
            else:
                wanted = may_be_rows and policy.drops_rows("exception")
            if _is_requested(call, explained):
                # A retry on request hopes that the fault has passed, so it goes on from here.
                call.before = None
            if wanted:
                try:
                    retry = Retry(call, self.enter, self.leave)
                    retry.require_safe()
                    # An output may still be that of the batch before, which had another width.
                    call.shapes_left = shapes_left(call, axes=1)
                    end_checkpoints(error)
                    text = drop_traceback(error) if explained.out_of_memory else ""
                    return Failure([error], explained, retry, text)
                except CannotRetry as refusal:
                    why_not = str(refusal)
            self._report(call, error, explained, why_not)
        return None

    def recover(self, call: Call, failure: Failure) -> tuple[Any, ...]:
        """The call that got through and its result, or nothing if the error is to be raised."""
        errors, explained, retry, text = failure
        # The function may have failed between its own `eval()` and `train()`.
        for model, mode in zip(call.plan.models, call.modes):
            if model.training != mode:
                model.train(mode)
        try:
            if explained.out_of_memory:
                done = retry.with_less_memory(explained.finding, self.errors.sizes.advice())
            else:
                paths, training = (each.path or () for each in call.batches), call.expected.training
                last_good = [self.last_good.of(call.function, path, training) for path in paths]
                done = retry.without_culprits(explained, last_good)
            errors.clear()
            return done
        except CannotRetry as refusal:
            if call.model_state is not None:
                rewind(call)
            if text:
                add_note(errors[0], f"It was first raised here:\n{text}")
            self._report(call, errors[0], explained, str(refusal), type(refusal) is SharesCache)
            return ()

    def _report(
        self,
        call: Call,
        error: Exception,
        explained: Explained,
        why_not: str | None,
        is_cached: bool = False,
    ) -> None:
        could_drop = has_one_batch(call) and call.expected.training in call.plan.has_worked
        # For a batch that has lost rows, the guard has tried all that the override would.
        could_drop &= not (call.batches[0].info.is_remade or is_cached)
        why_not = why_not if _is_requested(call, explained) or is_cached else None
        dump = partial(dump_call, call)
        self.errors.report(error, explained, call.batches, dump, could_drop, why_not)


def _is_requested(call: Call, explained: Explained) -> bool:
    """By default the user's error is raised with its plain note if no row is shown to cause it."""
    return explained.out_of_memory or call.plan.policy.retries_exceptions
