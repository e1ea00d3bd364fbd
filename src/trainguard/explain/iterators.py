"""Stops a trial where it would take from an iterator, since nothing could put that back."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from ..effects import holders
from ..failures import unless_fatal
from ..reach import of_other_threads
from ..watch.loss.running import BackwardInRerun


class _Barred(Iterator[Any]):
    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __next__(self, *sent: object) -> Any:
        raise BackwardInRerun

    # A generator has the first of these, and torch 1's loaders the second.
    send = next = __next__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


def is_iterator(value: object) -> bool:
    """An open file is an iterator too, and is there to be written to."""
    return issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)


@contextmanager
def iterators_barred(roots: Mapping[Any, Any]) -> Iterator[None]:
    """An iterator that only the loop uses may lie anywhere in reach, and forbids no rerun."""
    shared = of_other_threads()
    with ExitStack() as stack:
        for _, holder in list(holders.walk(roots)):
            if id(holder) not in shared:
                unless_fatal(_bar, holder, stack)
        yield


def _bar(holder: Any, stack: ExitStack) -> None:
    table = holder if type(holder) is list else holders.table_of(holder) or {}
    for key, value in holders.first_entries(table).items():
        # Two functions may share a variable, which is barred by then.
        if is_iterator(value) and type(value) is not _Barred:
            table[key] = _Barred(value)
            stack.callback(table.__setitem__, key, value)
