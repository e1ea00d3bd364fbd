"""Stops a call whose arguments would crash the native code of a loss."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...incidents.findings import Finding, batch_holds, ids_of
from ...incidents.record import GuardError
from ...incidents.text import some
from ...losses.screened import LossRows
from ...watch.batch_info import certain_utterances
from ...watch.loss.call import Call
from .findings import places_of
from .kept import dump_call


def refuse(
    call: Call,
    code: str,
    found: str,
    rows: LossRows | None = None,
    bad: Sequence[int] = (),
    own: bool = False,
) -> None:
    """Raises, unless the user ignores `code`. `bad` are the `rows` that would cause the crash."""
    plan, batches = call.plan, call.batches
    known = plan.names.utterances(rows, batches, bad) if rows is not None else {}
    proven = bool(bad) and len(known) == len(set(bad))
    named = tuple(known.values() if proven else certain_utterances(batches))
    found += f" That is {some(ids_of(named))}." if proven else batch_holds(named)
    finding = Finding(
        code,
        found,
        "raised",
        named=named,
        culprits=named if own and proven else (),
        rows=places_of(named, batches) if proven else (),
        fatal=True,
        needs_model=True,
    )
    decided = plan.policy.decide([finding])
    if decided and (call.is_silent or call.dummy):
        raise GuardError(found)
    plan.reporter.report([batch.info for batch in batches], decided, partial(dump_call, call))
