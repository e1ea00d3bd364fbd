"""Checks that each supervision has a row of its own, and fills it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...batch.utterances import Utterances
from ...incidents.findings import Action, Finding, Utterance
from ...incidents.text import count, some
from ...layouts.view import BatchView
from ...watch.batch_info import BatchInfo
from .rules import Rules

_PACKED = (
    "If you pack rows on purpose, as CutConcatenate does and plain k2 CTC accepts, pass "
    'overrides={"supervision-mismatch": "ignore"}.'
)


def without_old_numbers(view: BatchView | None) -> BatchView | None:
    """For a call's batch. A slice of every field has a `sequence_idx` that points past its rows."""
    if view is None or view.malformed or view.one_to_one:
        return view
    columns, places = view.utterances.columns, list(range(view.row_count))
    rows = columns.rows
    if not len(set(rows)) == len(rows) == len(places) <= max(rows, default=-1):
        return view
    placed = (each._replace(row=row) for row, each in enumerate(view.utterances))
    return replace(view, utterances=Utterances.of(placed, columns._replace(rows=places)), mixes={})


def is_paired_by_loop(view: BatchView, loaded: Sequence[BatchInfo]) -> bool:
    """For a call's batch, which may have been made of one of the `loaded`.

    A loop that picks rows from every field leaves the old numbers in `sequence_idx`, and one that
    sorts only the supervisions leaves the right ones. Only its loss function knows which it is.
    """
    if view.malformed or view.one_to_one:
        return False
    rows = view.utterances.columns.rows
    own = ([each.row for each in info.utterances] for info in loaded)
    was_sound = any(each and each == list(range(len(each))) for each in own)
    return was_sound or len(set(rows)) == len(rows) == view.row_count


def check_pairing(view: BatchView, batch_name: str) -> list[Finding]:
    utterances = view.utterances
    held: dict[int, list[int]] = {}
    for index, each in enumerate(utterances):
        if 0 <= each.row < view.row_count:
            held.setdefault(each.row, []).append(index)
    crowded = {row: indexes for row, indexes in held.items() if len(indexes) > 1}
    empty_rows = view.unsupervised_rows()
    shuffled = list(held) != sorted(held)
    if not (crowded or empty_rows or shuffled):
        return []
    phrases, culprits, packed = [], [], False
    for row, indexes in crowded.items():
        times = Counter(utterances[index].id for index in indexes)
        # Several cuts in one row were put there by a transform, which is no fault of theirs.
        culprits += [utterances[index] for index in indexes if times[utterances[index].id] > 1]
        phrases += [f"cut {name} carries {n}" for name, n in times.items() if n > 1]
        if len(times) > 1:
            packed = True
            phrases.append(f"row {row} holds {some(times.elements())}")
    lost = list(view.unsupervised)
    if len(lost) != len(empty_rows):
        lost = [Utterance(f"{batch_name} row {row}", positional=True) for row in empty_rows]
    phrases += [f"{each.id} has no supervision" for each in lost]
    rows = [index for indexes in crowded.values() for index in indexes]
    if shuffled and not crowded:
        rows = [index for index, each in enumerate(utterances) if each.row != index]
        phrases.append(f"sequence_idx is [{some((each.row for each in utterances), 10)}]")
    did = ["Split it into one row each."] if rows else []
    did += [f"Dropped {count(len(lost), 'row')} with no supervision."] if lost else []
    joint = "and" if view.row_count == len(utterances) else "but"
    kind = "audio row" if view.feature_axis is None else "feature row"
    fix = "Fix the data with cuts.trim_to_supervisions(keep_overlapping=False)."
    remedy: Action = "dropped" if lost else "repaired"
    return [
        Finding(
            "supervision-mismatch",
            f"{count(view.row_count, kind)} {joint} {count(len(utterances), 'supervision')}: "
            f"{some(phrases, separator='; ')}.",
            remedy,
            wording={remedy: " ".join(did)},
            fix=f"{fix} {_PACKED}" if packed else fix,
            named=(*(utterances[index] for index in rows), *lost),
            culprits=(*culprits, *lost),
            rows=tuple(rows),
            lost=len(lost),
            details={"rows_without_supervision": empty_rows},
        )
    ]


def check_spans(view: BatchView, rules: Rules) -> list[Finding]:
    longest = view.longest
    late = {index: each for index, each in enumerate(view.utterances) if each.start}
    if not late and longest >= view.width:
        return []
    phrases = [f"{each.id} starts at {each.start}" for each in late.values()]
    phrases.insert(0, f"the inputs are {view.width} {rules.unit} wide, the longest span {longest}")
    cropped = f"Cropped the rows to their spans, width {min(longest, view.width)}."
    return [
        Finding(
            "span-mismatch",
            some(phrases, separator="; ") + ".",
            "logged",
            wording={"repaired": cropped},
            named=tuple(late.values()),
            rows=tuple(late),
            on_request="repaired",
        )
    ]
