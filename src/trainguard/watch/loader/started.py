"""Lets `iter(loader)` survive a bad item, although it began before the guard could reach it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...compat.loaders import follow_sampler, portable_error
from ...explain.batch.salvage import Failure
from ...failures import is_fatal, is_raised_within
from ...incidents.text import describe_error
from .exclusion import Exclusion
from .fetch import Fetcher
from .notes import Fetched, Notes

# More than the workers of any loader are ahead.
_MOST_REMEMBERED = 1024


class StartedIterator(Iterator[Any]):
    """torch's iterators go on after an error. The failed batch is loaded again in this process."""

    def __init__(self, iterator: Any, fetcher: Fetcher, exclusion: Exclusion) -> None:
        self._iterator, self._fetcher, self._exclusion = iterator, fetcher, exclusion
        self._indexes: dict[int, Any] = {}
        indexes = self._indexes

        def note(number: int, index: Any) -> Any:
            indexes.pop(number - _MOST_REMEMBERED, None)
            # Without workers, the batch that is answered for is the latest, which goes by -1.
            indexes[number] = indexes[-1] = index
            return index

        self._answered = follow_sampler(iterator, note)

    def __next__(self) -> Any:
        try:
            return next(self._iterator)
        except StopIteration:
            raise
        except Exception as error:
            if is_fatal(error) or is_raised_within(error, "_next_index"):
                raise
            index = self._indexes.get(self._answered())
            if index is None:
                # A worker had this batch before the guard came, so its items are not known.
                failure = Failure(None, f"a batch failed to load: {describe_error(error)}")
                portable = portable_error(error, True)
                return Fetched(None, Notes(failures=(failure,), error=portable, nothing_left=True))
        return self._fetcher[self._exclusion.request(index)]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def __len__(self) -> int:
        return len(self._iterator)
