"""Finds the rows that make a test fail, in a bounded number of tries."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

_MOST_TRIES = 128
# All the tries together hold at most so many times the rows of the batch.
_MOST_BATCHES = 16
# Rows are tried beside so many good ones, since a model may fail on any one row, as BatchNorm does.
_COMPANY = 2
_MOST_IN_DOUBT = 4


class _Exhausted(Exception):
    pass


def find_rows(
    count: int, fails: Callable[[list[int]], bool], hinted: Collection[int], most: int
) -> list[int] | None:
    """Up to `most` rows that each fail beside good ones, and without which the rest passes.

    All `count` rows together are known to fail. The `hinted` ones are tried first.
    """
    tries, rows, known = (
        _MOST_TRIES,
        _MOST_BATCHES * (count + _COMPANY),
        {tuple(range(count)): True},
    )

    def tried(picks: list[int]) -> bool:
        nonlocal tries, rows
        key = tuple(sorted(picks))
        if key not in known:
            tries, rows = tries - 1, rows - len(key)
            if min(tries, rows) < 0:
                raise _Exhausted
            known[key] = fails(list(key))
        return known[key]

    try:
        return _search(count, tried, hinted, most)
    except _Exhausted:
        return None


def _search(
    count: int, fails: Callable[[list[int]], bool], hinted: Collection[int], most: int
) -> list[int] | None:
    good = next((each for each in _first_guesses(count, hinted) if each and not fails(each)), None)
    if good is None:
        return None
    bad: list[int] = []
    todo = [[row for row in range(count) if row not in good]]
    while todo and len(bad) <= most:
        group = todo.pop()
        if not group or not fails(good[:_COMPANY] + group):
            good = good + group
        elif group[1:]:
            todo += group[len(group) // 2 :], group[: len(group) // 2]
        else:
            bad += group
    if not 0 < len(bad) <= most or fails(good):
        return None
    # Where rows work in groups, the tries have broken those up, and one row may be enough.
    for row in bad if 1 < len(bad) <= _MOST_IN_DOUBT else ():
        if not fails(rest := [each for each in range(count) if each != row]):
            bad, good = [row], rest
            break
    # A bug may need a batch of some size, and then good rows in the place of these fail too.
    return None if fails(good + [good[at % len(good)] for at in range(len(bad))]) else sorted(bad)


def _first_guesses(count: int, hinted: Collection[int]) -> Iterator[list[int]]:
    if hinted:
        yield [row for row in range(count) if row not in hinted]
    yield from parts_of(count)
    yield from ([row] for row in sorted({0, count // 3, 2 * count // 3, count - 1}))


def parts_of(count: int) -> list[list[int]]:
    """The halves of so many rows, and then their quarters."""
    spans = ((count * at // n, count * (at + 1) // n) for n in (2, 4) for at in range(n))
    return [list(range(*span)) for span in spans]
