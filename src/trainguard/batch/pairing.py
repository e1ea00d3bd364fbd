"""Checks that each supervision has a row of its own, and fills it."""

from __future__ import annotations

from ..incidents.record import Finding, Origin
from ..incidents.text import count, some
from .rules import Rules
from .view import View

_PACKED = (
    "If you pack rows on purpose, as CutConcatenate does and plain k2 CTC accepts, pass "
    'overrides={"supervision-mismatch": "ignore"}.'
)


def check_pairing(view: View, position: str) -> list[Finding]:
    held: dict[int, list[int]] = {}
    for index, row in enumerate(view.rows):
        if 0 <= row < view.row_count:
            held.setdefault(row, []).append(index)
    crowded = [indexes for indexes in held.values() if len(indexes) > 1]
    bare = view.bare_rows()
    shuffled = list(held) != sorted(held)
    if not (crowded or bare or shuffled):
        return []
    phrases, culprits, packed = [], [], False
    for indexes in crowded:
        origins = [view.origins[index] for index in indexes]
        # Several cuts in one row were put there by a transform, which is no fault of theirs.
        repeated = list(dict.fromkeys(each for each in origins if origins.count(each) > 1))
        culprits += repeated
        phrases += [f"cut {each.id} carries {origins.count(each)}" for each in repeated]
        if len(set(origins)) > 1:
            packed = True
            phrases.append(f"row {view.rows[indexes[0]]} holds {some(each.id for each in origins)}")
    unnamed = [Origin(f"{position} row {row}", positional=True) for row in bare]
    lost = list(view.bare_origins) if len(view.bare_origins) == len(bare) else unnamed
    phrases += [f"{origin.id} has no supervision" for origin in lost]
    rows = [index for indexes in crowded for index in indexes]
    if shuffled and not crowded:
        rows = [index for index, row in enumerate(view.rows) if row != index]
        phrases.append(f"sequence_idx is [{some(view.rows, 10)}]")
    did = ["Split it into one row each."] if rows else []
    did += [f"Dropped {count(len(bare), 'row')} with no supervision."] if bare else []
    joint = "and" if view.row_count == len(view.rows) else "but"
    kind = "audio row" if view.feature_axis is None else "feature row"
    fix = "Fix the data with cuts.trim_to_supervisions(keep_overlapping=False)."
    return [
        Finding(
            "supervision-mismatch",
            f"{count(view.row_count, kind)} {joint} {count(len(view.rows), 'supervision')}: "
            f"{some(phrases, separator='; ')}.",
            "dropped" if bare else "repaired",
            " ".join(did),
            fix=f"{fix} {_PACKED}" if packed else fix,
            origins=(*(view.origins[index] for index in rows), *lost),
            culprits=(*culprits, *lost),
            rows=tuple(rows),
            lost=len(bare),
            details={"rows_without_supervision": bare},
        )
    ]


def check_spans(view: View, rules: Rules) -> list[Finding]:
    longest = max(view.lengths)
    late = tuple(index for index, start in enumerate(view.starts) if start)
    if not late and longest >= view.width:
        return []
    phrases = [f"{view.origins[index].id} starts at {view.starts[index]}" for index in late]
    phrases.insert(0, f"the inputs are {view.width} {rules.unit} wide, the longest span {longest}")
    return [
        Finding(
            "span-mismatch",
            some(phrases, separator="; ") + ".",
            "logged",
            f"Cropped the rows to their spans, width {min(longest, view.width)}.",
            origins=tuple(view.origins[index] for index in late),
            rows=late,
            on_request="repaired",
        )
    ]
