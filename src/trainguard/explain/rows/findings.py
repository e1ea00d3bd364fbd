"""Says what the rows that a search has found have caused, and has a bad loss computed again."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from torch import Tensor

from ... import tree
from ...incidents.findings import Action, Finding, Utterance, batch_holds, fix_of, ids_of
from ...incidents.text import some
from ...policy import as_unavoidable
from ...watch.batch_info import certain_utterances
from ...watch.loss.call import Call
from ..batch.spread import acquitted
from ..loss.kept import digests_of_rows, dump_call
from ..loss.moved import with_blame_on_loop
from ..rerun import CannotRetry
from ..tracing.causes import BAD_INPUT
from ..tracing.values import has_stray_minus_inf
from .call_ways import has_rows
from .culprits import Culprits, Trials

BAD_INDEX = Finding(
    "bad-token", "an index is past the end of an embedding, or of a loss's classes.", "skipped"
)
_HOLDS_INF = Finding("non-finite-input", "a row holds inf.", "dropped")
# A call is run again for an exception, and then once more for a NaN in the rest.
_MOST_REPAIRS = 2


def for_exception(
    call: Call, finding: Finding, culprits: Culprits, is_bad_index: bool
) -> list[Finding]:
    # The error's own sentences list the whole batch, which is of no use once the row is known.
    found = finding.found.partition(" The batch holds")[0]
    if is_bad_index:
        finding = replace(finding, code=BAD_INDEX.code, fix=None)
    values = {} if is_bad_index else digests_of_rows(call, culprits.rows)
    dropped = _dropped(finding, found, culprits)
    # Without a digest of its values, nothing could show that such an utterance has been mended.
    needs_model = is_bad_index or bool(values)
    return as_unavoidable(
        replace(dropped, culprits=culprits.named, needs_model=needs_model, values=values)
    )


def repair_loss(call: Call, found: list[Finding]) -> Culprits | None:
    """If some rows cause the bad loss or index, puts them on record, and returns them."""
    plan = call.plan
    code = BAD_INDEX.code if call.has_bad_index else "non-finite-loss"
    # A score that the model has earned stays, so evaluation loses only rows that hold inf or NaN.
    is_score = not (call.training or call.has_bad_index)
    actions = ("logged",) if is_score else ("skipped", "raised")
    bad = next((f for f in found if f.code == code and f.action in actions), None)
    if bad is None or not plan.policy.drops_rows(code) or call.repairs >= _MOST_REPAIRS:
        return None
    if is_score and not _may_drop_input(call):
        return None
    try:
        trials = Trials(call, numbers=True) if has_rows(call) else None
        culprits = trials.culprits(bad.named) if trials and trials.recurs() else None
    except CannotRetry:
        return None
    if culprits is None:
        return None
    masks = [each for each in found if each.code == "bad-mask"]
    for each in (*culprits.elsewhere, culprits):
        with_inf = [] if call.has_bad_index else _with_inf(each)
        if is_score and len(with_inf) < len(each.named) and not _end_in_nan(each):
            return None
        findings = with_blame_on_loop(call, _for_loss(bad, masks, each, with_inf, call))
        plan.reporter.report([each.smaller.batches[0].info], findings, partial(dump_call, call))
    return culprits


def of_only_row(call: Call, bad: Finding) -> list[Finding]:
    """A batch of one row cannot be searched, and needs no search if that row holds inf."""
    named = tuple(certain_utterances(call.batches))
    if len(named) != 1 or call.batches[1:] or call.is_spoilt_by_loop or not _holds_inf(call):
        return []
    found = f"{bad.found} {named[0].id} holds inf."
    own = replace(bad, found=found, fix=fix_of(_HOLDS_INF), named=named, culprits=named)
    return [_confirmed(own, call)]


def _for_loss(
    bad: Finding, masks: list[Finding], culprits: Culprits, with_inf: list[Utterance], call: Call
) -> list[Finding]:
    bad = replace(bad, found=bad.found.partition(" It affects")[0].partition(" The batch holds")[0])
    if call.has_bad_index:
        dropped = _dropped(bad, bad.found, culprits)
        return as_unavoidable(replace(dropped, culprits=culprits.named, needs_model=True))
    if not with_inf:
        return [*masks, *_for_values(bad, culprits, call)]
    others = [each for each in culprits.named if each not in with_inf]
    own, found = culprits.without(others), f"{some(ids_of(with_inf)) or 'a row'} holds inf."
    holds = _dropped(_HOLDS_INF, found, own)
    holds = replace(holds, found=found, culprits=own.named)
    findings = as_unavoidable(holds if call.is_spoilt_by_loop else _confirmed(holds, own.smaller))
    if others:
        rest = culprits.without(own.drops)
        findings += [*masks, *_for_values(bad, rest, call)]
    return findings


def _confirmed(finding: Finding, call: Call) -> Finding:
    """The dataset may have drawn the inf, with the noise or the speaker that it mixes in."""
    of_batch = call.batches[0].info.items
    items = of_batch() if of_batch else None
    return acquitted(finding, items.finite_again(finding.culprits)) if items else finding


def _for_values(bad: Finding, culprits: Culprits, call: Call) -> list[Finding]:
    # The model may do better on these rows tomorrow, so only bad input is quarantined.
    blamed = culprits.named if bad.details.get("cause") == BAD_INPUT else ()
    values = digests_of_rows(call, culprits.rows) if blamed else {}
    dropped = _dropped(bad, bad.found, culprits)
    dropped = replace(dropped, culprits=blamed, needs_model=bool(values), values=values)
    # A NaN at the end of a row passes the loader for padding, and noise may have brought it.
    is_loaded = blamed and _holds_nan(call) and not _holds_nan(culprits.smaller)
    return as_unavoidable(_confirmed(dropped, call) if is_loaded else dropped)


def _dropped(finding: Finding, found: str, culprits: Culprits) -> Finding:
    named, ids = culprits.named, ids_of(culprits.named)
    partners = [each for each in ids_of(culprits.drops) if each not in ids]
    also = f" with {some(partners)}, since the function takes rows in groups" if partners else ""
    wording: dict[Action, str] = {"dropped": f"Dropped what causes it{also}, and ran the rest."}
    found += f" It is caused by {some(ids or [each.id for each in named])}." if named else ""
    if all(each.positional for each in named):
        # The loop has changed the batch, so its rows may no longer be the loader's.
        info = culprits.smaller.batches[0].info
        found += batch_holds([u for u in (info.whole or info).utterances if not u.positional])
    return replace(
        finding,
        found=found,
        remedy="dropped",
        wording=wording,
        named=named,
        drops=culprits.drops,
        rows=culprits.rows,
        details={key: value for key, value in finding.details.items() if key != "batch"},
    )


def _may_drop_input(call: Call) -> bool:
    is_wanted = call.plan.policy.drops_rows("non-finite-input") and not call.expected.training
    # On many ranks, a NaN that the loader has seen and left in stays.
    is_known = call.batches[0].info.has_logged("non-finite-input")
    return is_wanted and (_holds_inf(call) or (not is_known and _holds_nan(call)))


def _end_in_nan(culprits: Culprits) -> bool:
    """The loader takes that for padding, which the other rows would have too."""
    return not _holds_nan(culprits.smaller) and all(_holds_nan(each()) for each in culprits.alone)


def _with_inf(culprits: Culprits) -> list[Utterance]:
    """An inf that the other rows hold too is a mask, and no fault."""
    pairs = () if _holds_inf(culprits.smaller) else zip(culprits.named, culprits.alone)
    # The logarithm of a silent clip is -inf throughout, which in a single row looks like a mask.
    is_masked = any(bool(each.isinf().any()) for each in _floats(culprits.smaller))
    calls = ((each, alone()) for each, alone in pairs)
    return [
        each for each, own in calls if _holds_inf(own) or (not is_masked and _inputs_have_inf(own))
    ]


def _inputs_have_inf(call: Call) -> bool:
    inputs = max(_floats(call), key=Tensor.numel, default=None)
    return inputs is not None and bool(inputs.isinf().any())


def _holds_inf(call: Call) -> bool:
    return any(has_stray_minus_inf(t) or bool(t.isposinf().any()) for t in _floats(call))


def _holds_nan(call: Call) -> bool:
    return any(bool(each.isnan().any()) for each in _floats(call))


def _floats(call: Call) -> list[Tensor]:
    tensors = (t for value in call.kept.values() for _, t in tree.find_tensors(value))
    return [each for each in tensors if each.is_floating_point() and each.numel()]
