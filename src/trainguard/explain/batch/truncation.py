"""Tells a collate function that cuts long rows short, and keeps their lengths, from bad data."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ... import tree
from ...batch.items.contents import Item
from ...incidents.findings import Finding
from ...layouts.view import BatchView
from ...policy import Policy


def lengths_past_width(view: BatchView) -> set[int]:
    return {length for length in view.utterances.columns.lengths if length > view.width}


def is_cut_short(view: BatchView, items: Sequence[Item], policy: Policy) -> bool:
    """Whether each length past the width is that of an item's own array of such frames."""
    past = lengths_past_width(view)
    if not past or policy.is_requested("bad-length"):
        return False
    frame = view.inputs.numel() // max(view.row_count * view.width, 1)
    # A cut's shape is only what its manifest says.
    shapes = [item.shape for item in items if not tree.is_cut(item.index)]
    return past <= {size for shape in shapes for size in shape if size * frame == prod(shape)}


def advice_on(view: BatchView) -> Finding:
    longest = max(view.utterances, key=lambda each: each.length)
    found = f"the collate function has cut {longest.id} to {view.width} {view.kind.unit}, and "
    found += f"kept its length of {longest.length}."
    fix = "Unless you mean to, cut the lengths too, and check that the transcripts still fit."
    return Finding("bad-length", found, "logged", fix=fix, named=(longest,), topic="cut-short")
