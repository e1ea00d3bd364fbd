"""Loads one item or cut again by itself, to see whether a fault is its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import filterfalse
from typing import Any

from ...batch.cuts.names import speech_tracks
from ...batch.cuts.noise import is_out_of_range
from ...batch.cuts.rooms import without_reverb
from ...batch.items import contents
from ...failures import unless_fatal
from ...tree import is_cut, tensors
from ...watch.loader.items import ItemLoader
from ...watch.loader.notes import Loading
from ...watch.loader.options import FetchOptions
from .spoilt import is_spoilt_array, is_spoilt_batch

# A bad draw that is rare enough to train with hardly comes so often in a row.
_DRAWS = 8


class Alone:
    """Its methods raise whatever the dataset raises. An `index` may be a cut."""

    def __init__(
        self, load: Callable[[Sequence[Any]], Loading], items: ItemLoader, options: FetchOptions
    ) -> None:
        self._load, self._items, self._options = load, items, options
        self._is_spoilt = partial(is_spoilt_batch, options=options)

    def batch(self, index: Any) -> Any:
        """A NaN that a random draw has brought proves nothing of the item, so it is drawn again."""
        draws = (self._load([index]).batch for _ in range(1 + _DRAWS))
        first = next(draws)
        is_suspect = not is_cut(index) and self._is_spoilt(first)
        if is_suspect and unless_fatal(self.is_sound_at_some_draw, index):
            return next(filterfalse(self._is_spoilt, draws), None)
        return first

    def has_spoilt_array(self, index: Any) -> bool:
        """Of an item's own array, before any collate function, and at every draw."""
        arrays = (self._with_array(index)[1] for _ in range(_DRAWS))
        return all(is_spoilt_array(each, self._options) for each in arrays)

    def is_sound_at_some_draw(self, index: Any) -> bool:
        """Whether the dataset can give this item with no NaN, and so has drawn that at random."""
        if is_cut(index):
            # A sampler may have drawn the impulse response.
            index = without_reverb(index)
            draws = (self._is_spoilt(self.batch(index)) for _ in range(_DRAWS))
            # Time warping makes a NaN of a stored -inf at only some draws.
            return not (self._has_bad_speech(index) or all(draws))
        return not all(self._items.spoils_inputs(*self._with_array(index)) for _ in range(_DRAWS))

    def is_finite_at_some_draw(self, index: Any) -> bool:
        """For an inf in an unknown layout, which only the loss shows to be a fault."""
        draws = (tensors(self._load([index]).batch) for _ in range(_DRAWS))
        return any(all(bool(each.isfinite().all()) for each in own) for own in draws)

    def is_bad_cut(self, cut: Any, *targets: Any) -> bool:
        """The dataset may also read another field of the cut, such as a target recording."""
        has_bad_target = any(map(self._has_bad_speech, targets))
        return has_bad_target or unless_fatal(self.is_sound_at_some_draw, cut) is False

    def _has_bad_speech(self, cut: Any) -> bool:
        return any(is_out_of_range(track, self._options.max_abs) for track in speech_tracks(cut))

    def _with_array(self, index: Any) -> tuple[Any, Any]:
        item = self._items.read_redrawing([index])[0]
        return item, contents.of_item(index, self._options.names.by_index(index), item)[1]
