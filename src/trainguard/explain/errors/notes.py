"""Puts an error of a loss function or of its backward pass on record, with advice that fits it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...failures import add_note, is_bad_index, is_out_of_memory
from ...incidents.device_errors import MOST_LISTED
from ...incidents.findings import Finding, batch_holds
from ...incidents.reporter import Dumper, Reporter
from ...incidents.text import describe_error, printable
from ...watch.batch_info import CallBatch, certain_utterances
from ...watch.loss.sizes import BatchSizes
from ...watch.model.models import ModelGuard
from . import exceptions
from .exceptions import Cause, Where

_REPLAY = "Reproduce it with trainguard.replay."
_DROP = 'To skip such a batch, pass overrides={"exception": "repair"}.'
_REMADE = 'The guard has taken rows out of this batch. If you need whole ones, pass mode="skip".'
_SMALLER = "Lower the batch's duration."
_SHORTER = "Filter out such long transcripts, or pass Limits(max_tokens=...)."
_OFFLOAD = 'To run such a batch again with less memory, pass overrides={"out-of-memory": "repair"}.'


class Explained(NamedTuple):
    """It holds neither the error nor any tensor."""

    finding: Finding
    where: Where
    # The sentences that follow the error's own text, in the note and in the message.
    context: str
    sizes: str
    cause: Cause | None
    out_of_memory: bool
    may_come_from_data: bool
    is_bad_index: bool


class Errors:
    def __init__(self, reporter: Reporter, models: ModelGuard, sizes: BatchSizes) -> None:
        self._reporter, self._policy, self._models = reporter, reporter.policy, models
        self.sizes = sizes

    def explain(self, error: Exception, batches: Sequence[CallBatch], otherwise: str) -> Explained:
        """`otherwise` says where it was raised if no module was running."""
        held, out_of_memory = tuple(certain_utterances(batches)), is_out_of_memory(error)
        where = exceptions.where_raised(error, self._models, otherwise)
        cause = exceptions.known_cause(error, held, any(b.info.is_cut_short for b in batches))
        held = () if cause and cause.any_batch else held
        details: dict[str, Any] = {
            "error": type(error).__name__,
            **(cause.details if cause else {}),
        }
        if where.shapes is not None:
            details["shapes"] = where.shapes
        sizes = self.sizes.note_failure(held) if out_of_memory else ""
        if out_of_memory:
            details["longest"] = "text" if self.sizes.blames_text else "audio"
        context = f" {cause.found}" if cause and cause.found else ""
        context += batch_holds(held, MOST_LISTED)
        finding = Finding(
            "exception",
            f"{describe_error(error)}, raised {where.phrase}.{context}{sizes}",
            "raised",
            wording={"raised": "Raised it again."},
            named=held,
            module=where.module,
            details=details,
            fatal=True,
        )
        from_data = not (cause or out_of_memory) and exceptions.may_come_from_data(error)
        return Explained(
            finding, where, context, sizes, cause, out_of_memory, from_data, is_bad_index(error)
        )

    def report(
        self,
        error: BaseException,
        explained: Explained,
        batches: Sequence[CallBatch],
        dump: Dumper | None,
        could_drop: bool = False,
        why_not: str | None = None,
    ) -> None:
        """Adds a note to the error, which the caller raises again.

        `why_not` is the reason that a retry which the user asked for was not made, or failed.
        """
        reporter, policy, cause = self._reporter, self._policy, explained.cause
        dump = None if cause and cause.any_batch else dump
        folder = reporter.folder()
        is_dumped = dump and folder is not None and folder.has_room("exception", policy.limits)
        advice = [cause.fix] if cause else []
        if explained.may_come_from_data and any(batch.info.is_remade for batch in batches):
            advice.append(_REMADE)
        if explained.out_of_memory:
            advice += [
                _SHORTER if self.sizes.blames_text else _SMALLER,
                *[_OFFLOAD] * (not policy.retries_out_of_memory),
            ]
        not_retried = f" The guard could not get past it, since {why_not}." if why_not else ""
        could_drop = could_drop and explained.may_come_from_data and not policy.retries_exceptions
        fix = " ".join(advice + [_REPLAY] * bool(is_dumped) + [_DROP] * could_drop)
        finding = replace(explained.finding, found=explained.finding.found + not_retried, fix=fix)
        infos = [batch.info for batch in batches]
        for incident in reporter.record(infos, policy.decide([finding]), dump):
            note = f"{infos[-1].where}: raised {explained.where.phrase}.{explained.context}"
            if "dump" in incident.details:
                note += f" It is saved in {policy.settings.run_dir}/{incident.details['dump']}."
            note = f"trainguard: {note}{explained.sizes}{not_retried}"
            add_note(error, printable(" ".join([note, *map(reporter.log.advice, advice)])))
