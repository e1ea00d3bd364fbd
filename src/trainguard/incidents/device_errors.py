"""Names the batches in flight when a kernel's error surfaces, wherever the host next waits."""

from __future__ import annotations

from collections.abc import Sequence

from ..failures import add_note, is_device_error
from ..watch.batch_info import CallBatch, candidate_ids, certain_utterances
from .findings import Finding, batch_holds
from .record import GuardError
from .reporter import Dumper, Reporter
from .text import describe_error, printable

# An error cannot be pinned on a row, so its message lists more of the batch than others do.
MOST_LISTED = 50
_FIX = (
    "A device reports an error only at a later wait. Run this batch with CUDA_LAUNCH_BLOCKING=1, "
    "or on the CPU, to see which operation failed."
)


def note_device_error(
    reporter: Reporter,
    error: Exception,
    where: str,
    batches: Sequence[CallBatch] = (),
    dump: Dumper | None = None,
) -> None:
    """Does nothing for any other error. Without `batches`, those of the last loss are named."""
    if reporter.log.device_has_failed or isinstance(error, GuardError):
        return
    if not is_device_error(error):
        return
    reporter.log.note_device_failure()
    recent = reporter.tracker.recently_computed()
    batches = batches or recent[-1:]
    held = tuple(certain_utterances(batches))
    holds = batch_holds(held, MOST_LISTED)
    finding = Finding(
        "exception",
        f"{describe_error(error)}, raised {where}.{holds}",
        "raised",
        wording={"raised": "Raised it again."},
        fix=_FIX,
        named=held,
        details={"error": type(error).__name__, "candidates": candidate_ids([*recent, *batches])},
        fatal=True,
    )
    infos = [batch.info for batch in batches] or [reporter.tracker.upcoming(True)]
    if reporter.record(infos, reporter.policy.decide([finding]), dump):
        add_note(error, printable(f"trainguard: {infos[-1].where}: raised {where}.{holds} {_FIX}"))
