"""Turns what the host has learnt about one loss call into findings."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...compat.autograd import is_ddp_sink
from ...incidents.findings import (
    Action,
    Fault,
    Finding,
    Utterance,
    batch_holds,
    group_faults,
    ids_of,
)
from ...incidents.text import some
from ...losses.screened import LossRows, RowLosses
from ...policy import as_unavoidable
from ...watch.batch_info import BatchInfo, CallBatch, candidate_ids, certain_utterances
from ...watch.loss import order
from ...watch.loss.call import Call
from ...watch.step.passes import graph_nodes
from ...watch.training import Purpose
from ..tracing.causes import BAD_INPUT, BAD_MASK, BAD_WEIGHTS, Diagnosis

Explained = Sequence[tuple[RowLosses, LossRows]]
_BLANK_IS_A_TOKEN = "If that id is a real token, pass the blank's own id to the loss, as blank=."
_SCORES_TOKENS = re.compile("NllLoss|LogSoftmax")
_MUCH_SHORTER = 0.8
_TRAINS_ON = "It still trains the other terms of your loss."


def row_findings(call: Call, losses: Explained, training: bool) -> list[Finding]:
    findings: list[Finding] = []
    for loss, rows in losses:
        faults = [fault for each in rows.faults if (fault := _as_handled(each, loss, training))]
        for kind in dict.fromkeys((fault.code, fault.remedy) for fault in faults):
            same = [fault for fault in faults if (fault.code, fault.remedy) == kind]
            is_free = training and _train_elsewhere(same, rows, losses)
            # Where a call holds two batches, or splits one, another loss may have other rows.
            is_whole = not call.batches[1:] and len(rows.frames) >= len(call.batches[0].utterances)
            trains_on = training and is_whole and (is_free or _has_other_terms(call))
            for finding in _findings_of(call, loss, rows, same):
                # Whoever passes zero_infinity=True expects some such rows, but not whole batches.
                is_expected = finding.handled and len(same) < len(rows.frames)
                finding = replace(finding, spends_budget=not (is_free or is_expected))
                if trains_on:
                    wording = {
                        **finding.wording,
                        "dropped": f"{finding.wording['dropped']} {_TRAINS_ON}",
                    }
                    finding = replace(finding, drops=(), lost=0, wording=wording)
                if (is_free or trains_on) and finding.handled:
                    # The user expects such rows in this loss, so their data is not at fault.
                    finding = replace(finding, drops=(), culprits=(), lost=0)
                elif not training:
                    # Such a row still has a prediction, so excluding it would change the scores.
                    # With no evidence for the model, the quarantine lists it and lets it through.
                    culprits = () if finding.handled else finding.culprits
                    finding = replace(finding, culprits=culprits, needs_model=False)
                # Intermediate CTC losses, and the simple and pruned RNN-T ones, meet the same rows.
                if not any(_is_same(finding, earlier) for earlier in findings):
                    findings.append(finding)
    return findings


def _train_elsewhere(faults: Sequence[Fault], own: LossRows, losses: Explained) -> bool:
    """Whether another loss of the call trains on all these rows, as beside an auxiliary one."""
    for loss, rows in losses:
        if rows is not own and loss.purpose is Purpose.TRAINING:
            dropped = {each.at for each in rows.faults if each.remedy == "dropped"}
            # Rows of two losses can be compared only if both hold them in one order.
            is_alike = (len(rows.frames), rows.segments) == (len(own.frames), own.segments)
            if dropped.isdisjoint(each.at for each in faults) if is_alike else not dropped:
                return True
    return False


def _has_other_terms(call: Call) -> bool:
    """Whether the activations behind these losses get another gradient, as from a decoder."""
    # A row's gradient is masked at a loss's inputs, and in k2's CTC at its result.
    masked = [tensor for loss in call.row_losses for tensor, _ in loss.inputs]
    for loss in (each for each in call.row_losses if not each.inputs):
        if loss.result is None:
            return False
        masked.append(loss.result)
    ends = {each.grad_fn for each in masked} - {None}
    beside = _reached(call.losses, ends) - ends
    is_shared = any(node in beside and not hasattr(node, "variable") for node in graph_nodes(ends))
    # A second pass of the encoder shares only the weights, as a penalty on them does too.
    return is_shared or any(_SCORES_TOKENS.match(node.name()) for node in beside)


def _reached(losses: Sequence[Tensor], ends: set[Any]) -> set[Any]:
    """The nodes that these losses give a gradient to, short of the `ends`."""
    todo, seen = [(loss.grad_fn, loss.output_nr) for loss in losses], set[Any]()
    while todo:
        node, output = edge = todo.pop()
        if node is not None and edge not in seen:
            seen.add(edge)
            inputs = () if node in ends else node.next_functions
            # DDP passes all of a model's outputs through one node, and each only for itself.
            todo += inputs[output : output + 1] if is_ddp_sink(node) else inputs
    return {node for node, _ in seen}


def _as_handled(fault: Fault, loss: RowLosses, training: bool) -> Fault | None:
    """The fault with the remedy that this loss has really applied, or `None` if it is no fault."""
    if loss.purpose is Purpose.SCORING and fault.code != "bad-token":
        # Inside training, a loss without gradients ranks alternatives, and inf is its answer.
        return None if training else fault._replace(remedy="logged")
    if loss.purpose is Purpose.VALIDATION and not fault.own and not loss.zero_infinity:
        return fault._replace(remedy="logged")
    return fault


def _findings_of(call: Call, loss: RowLosses, rows: LossRows, faults: list[Fault]) -> list[Finding]:
    batches, count = call.batches, len(rows.frames)
    known = call.plan.names.utterances(rows, batches, {fault.at for fault in faults})
    if loss.purpose is Purpose.SCORING and rows.tokens is not None:
        # The targets may be hypotheses, which are no fault of the utterance's transcript.
        tokens = rows.tokens()
        own = {
            row for row, u in known.items() if order.could_be_tokens_of(u.transcript, tokens[row])
        }
        faults = [fault._replace(own=fault.own and fault.at in own) for fault in faults]
    if faults[0].code == "unalignable" and known:
        every = call.plan.names.utterances(rows, batches, range(count))
        faults = [f._replace(own=f.own and not _was_cropped(f.at, every, rows)) for f in faults]
    names = {
        fault.at: known.get(fault.at)
        or Utterance(f"row {fault.at} of the loss's {count}", proven=False)
        for fault in faults
    }
    faults = sorted(faults, key=lambda f: places_of([names[f.at]], batches) or (count + f.at,))
    handled = loss.zero_infinity and faults[0].code != "bad-token"
    findings = []
    for finding in group_faults(faults, names):
        details = {"loss_rows": list(finding.rows), **finding.details}
        finding = replace(
            finding,
            rows=places_of(finding.named, batches),
            details=details,
            wording=_wording(loss, finding, handled, len(rows.faults) == count),
            handled=handled,
            needs_model=True,
            fix=_BLANK_IS_A_TOKEN if "blank" in details else None,
        )
        findings.append(finding if finding.rows else _without_ids(finding, batches, count))
    return findings


def _was_cropped(at: int, known: Mapping[int, Utterance], rows: LossRows) -> bool:
    """In an unknown layout the lengths are the items', which the collate function may have cut."""
    own = known.get(at)
    if own is None or own.texts is None:
        return False
    alike = (each for row, each in known.items() if rows.frames[row] == rows.frames[at])
    return any(each.length < _MUCH_SHORTER * own.length for each in alike)


def _wording(loss: RowLosses, finding: Finding, handled: bool, all_bad: bool) -> dict[Action, str]:
    them = "it" if len({id(each) for each in finding.named}) == 1 else "them"
    dropped = f"{'zero_infinity=True left' if handled else 'Left'} {them} out of this loss."
    if loss.purpose is Purpose.VALIDATION and handled:
        dropped += " A mean counts that as a loss of zero, as it does unguarded."
    elif loss.purpose is Purpose.SCORING and not handled:
        dropped = f"Gave {them} an infinite loss."
    elif loss.purpose is Purpose.VALIDATION and all_bad and not loss.zero_infinity:
        dropped += " No row is left, so the loss is infinite."
    wording: dict[Action, str] = {"dropped": dropped}
    if (finding.code, finding.remedy) == ("bad-token", "dropped"):
        wording["logged"] = "Clamped the id, which would crash the kernel, and kept the row."
    return wording


def _without_ids(finding: Finding, batches: Sequence[CallBatch], count: int) -> Finding:
    candidates = candidate_ids(batches)
    size = sum(len(batch.utterances) for batch in batches) or count
    # A model may double its rows, and then each row is only a share of an utterance.
    lost = -(-len(finding.named) * min(size, count) // count)
    if not candidates:
        return replace(finding, drops=(), lost=lost)
    why = f" No id is given, since the loss's rows cannot be matched to the {size} utterances."
    details = {**finding.details, "candidates": candidates}
    return replace(finding, found=finding.found + why, drops=(), lost=lost, details=details)


def _is_same(a: Finding, b: Finding) -> bool:
    return (a.code, a.remedy, a.named) == (b.code, b.remedy, b.named)


def bad_loss(
    call: Call, values: Sequence[float], losses: Explained, training: bool
) -> Finding | None:
    """The finding for a loss that is not finite, or that hides rows which are NaN."""
    worst = next((value for value in values if value * 0 != 0), None)
    counted = [rows for loss, rows in losses if not training or loss.purpose is not Purpose.SCORING]
    spoilt = [rows for rows in counted if rows.with_nan]
    # A validation step may log its loss, and return nothing.
    is_unseen = not (values or training or call.expected.training)
    if worst is None and not (spoilt and (training or is_unseen)):
        return None
    named: list[Utterance] = []
    for rows in counted:
        bad = {*rows.with_nan}
        if worst == float("inf"):
            bad.update(fault.at for fault in rows.faults if fault.code == "non-finite-loss")
        # Once BatchNorm has mixed the rows all are bad, and that tells nothing about any of them.
        has_sound_row = len(bad.union(fault.at for fault in rows.faults)) < len(rows.frames)
        if bad and (has_sound_row or len(rows.frames) == 1):
            named += call.plan.names.utterances(rows, call.batches, bad).values()
    hidden = "a loss in the function is NaN." if is_unseen else "the loss hides rows that are NaN."
    return Finding(
        "non-finite-loss",
        hidden if worst is None else f"the loss is {worst}.",
        "skipped" if training else "logged",
        wording={"logged": f"{'Left' if is_unseen else 'Returned'} it as it is."},
        named=tuple(named),
        details={
            "loss_rows": list(spoilt[0].with_nan) if spoilt else [],
            "batch": candidate_ids(call.batches),
        },
    )


def lost_with(skipped: BatchInfo, how: str, fix: str = "") -> list[Finding]:
    """For a good batch that cannot train without a skipped one."""
    is_excluded = skipped.dummy and not skipped.skipped_for
    found = (
        f"this batch {how} {skipped.name}, which was {'excluded' if is_excluded else 'skipped'}."
    )
    code = skipped.skipped_for or ("excluded-partner" if is_excluded else "non-finite-loss")
    return as_unavoidable(Finding(code, found, "skipped", fix=None if is_excluded else fix))


def affected(call: Call, diagnosis: Diagnosis, losses: Sequence[LossRows]) -> list[Utterance]:
    """The utterances in whose rows a rerun saw the first bad values, where that is certain."""
    batches, (permuted, joined, apart) = call.batches, diagnosis.reordering
    # One row may be cut into as many windows as the batch has rows.
    permuted |= apart
    utterances = certain_utterances(batches)
    size = len(utterances)
    in_order = len(batches) == 1 and batches[0].in_order and size not in permuted | joined
    if in_order and diagnosis.rows.get(size) and [u.row for u in utterances] == list(range(size)):
        # The rerun saw nothing move these rows between the batch and the bad values.
        return [utterances[row] for row in diagnosis.rows[size] if utterances[row].proven]
    # The rows that reached the losses vouch for those on the way, unless some were permuted.
    # Of several batches, one whose loss is finite has had another pass.
    losses = [each for each in losses if each.with_nan or not batches[1:]]
    answers = [
        call.plan.names.utterances(rows, batches, diagnosis.rows[len(rows.frames)])
        for rows in map(_by_output_row, losses)
        if diagnosis.rows.get(len(rows.frames)) and len(rows.frames) not in permuted
    ]
    return list(answers[0].values()) if answers and all(a == answers[0] for a in answers) else []


def _by_output_row(rows: LossRows) -> LossRows:
    """k2's rows in the order of the model's output. Packed rows have no such order."""
    if rows.segments is None:
        return rows
    pairs = sorted(zip(rows.segments, rows.frames))
    if [row for (row, _), _ in pairs] != list(range(len(pairs))):
        return LossRows(())
    return LossRows([frames for _, frames in pairs], segments=[segment for segment, _ in pairs])


def with_diagnosis(
    finding: Finding,
    batches: Sequence[CallBatch],
    diagnosis: Diagnosis | None,
    seen_in: Sequence[Utterance] = (),
) -> list[Finding]:
    """The finding with what a rerun showed and who is affected, after any that this adds."""
    # The loader's check has placed the blame already, and can tell speech from its noise.
    is_judged = any(batch.info.has_logged("non-finite-input") for batch in batches)
    if diagnosis is not None:
        finding = replace(
            finding,
            found=f"{finding.found} {diagnosis.found}",
            module=diagnosis.module,
            fix=diagnosis.fix,
            details={**finding.details, "cause": diagnosis.cause},
            named=tuple(seen_in) if seen_in or diagnosis.cause == BAD_WEIGHTS else finding.named,
            culprits=tuple(seen_in) if diagnosis.cause == BAD_INPUT and not is_judged else (),
        )
    ids = ids_of(finding.named)
    who = f" It affects {some(ids)}." if ids else batch_holds(certain_utterances(batches))
    finding = replace(finding, found=finding.found + who, rows=places_of(finding.named, batches))
    if diagnosis is None or diagnosis.cause != BAD_MASK:
        return [finding]
    found = f"the output is non-finite. {diagnosis.found}"
    return [Finding(BAD_MASK, found, "logged", named=finding.named, module=finding.module), finding]


def places_of(utterances: Sequence[Utterance], batches: Sequence[CallBatch]) -> tuple[int, ...]:
    """The index of each utterance within the batch that holds it."""
    places = {id(u): index for batch in batches for index, u in enumerate(batch.utterances)}
    return tuple(dict.fromkeys(places[id(each)] for each in utterances if id(each) in places))
