"""The places in a batch of the rows that were left out, so that the others can keep theirs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def places_left(gaps: Sequence[int], count: int) -> list[int]:
    """The first place of each of the `count` rows that are left."""
    return sorted(set(range(count + len(gaps))).difference(gaps))[:count]


def more_gaps(gaps: Sequence[int], among_the_rest: Iterable[int]) -> tuple[int, ...]:
    more = list(among_the_rest)
    places = places_left(gaps, max(more, default=-1) + 1)
    return tuple(sorted((*gaps, *(places[each] for each in more))))


def nearest_rows(gaps: Sequence[int], count: int) -> list[int]:
    """For each place, which of the `count` rows is there, or else is nearest to it."""
    places = places_left(gaps, count)
    every = range(count + len(gaps))
    return [min(range(count), key=lambda row: abs(places[row] - place)) for place in every]
