"""After a batch has failed to load: finds the items at fault, and loads the others."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...batch.cuts.names import files_of, name_of, name_of_track
from ...batch.cuts.noise import noise_behind
from ...batch.cuts.sampled import cuts_in, is_paired, with_cuts
from ...batch.nemo import NamedItem
from ...failures import Result, is_fatal
from ...incidents.findings import Utterance
from ...incidents.text import describe_error, some
from ...tree import is_cut
from .missing import file_behind

Load = Callable[[Sequence[Any]], Any]
_MOST_UNPROVEN, _MOST_GROUPS = 256, 8
NOISE = "the noise or impulse response"
_UNNAMED = Utterance("an item", positional=True)
# A load that fails slowly is waiting for a network, and gains nothing from more draws.
_MOST_DRAWS, _MOST_SECONDS = 6, 1.0


class Failure(NamedTuple):
    # It is `None` if the items fail together and none can be blamed.
    name: Utterance | None
    found: str
    code: str = "load-error"
    lost: int = 1
    # Other cuts loaded after it had failed, so this is no general outage.
    proven: bool = True
    is_noise: bool = False


class LoadError(NamedTuple):
    """An error without its traceback, which would keep the data of its frames alive."""

    text: str
    # The mixed-in cut that could not be read, if that is the cause.
    noise: Any = None
    # The file that could not be read, if the error is of one item or of its noise.
    file: str | None = None


def load_error(error: Exception, items: Sequence[Any]) -> LoadError:
    if is_fatal(error):
        raise error
    cuts = [item for item in items if is_cut(item)]
    noise = noise_behind(error, cuts) if cuts else None
    is_of_one = noise is not None or len(items) == 1
    file = file_behind(error, noise or next(iter(cuts), None)) if is_of_one else None
    return LoadError(describe_error(error), noise, file)


def unreadable(cuts: Sequence[Any], *targets: Sequence[Any]) -> dict[int, Failure]:
    """A pair goes by its cut in `cuts`, also if one of its `targets` fails."""
    failures: dict[int, Failure] = {}
    for side in (cuts, *targets):
        for place, error in load_errors_of(side).items():
            failures.setdefault(place, cut_failure(cuts[place], error, "failed to load"))
    return failures


def load_errors_of(cuts: Sequence[Any]) -> dict[int, LoadError]:
    """The cuts that fail without any dataset, by their place. Features are tried before audio."""
    for first in ("features", "recording"):
        failures = {}
        for place, cut in enumerate(cuts):
            has_features = cut.has_features and (first == "features" or not cut.has_recording)
            load = cut.load_features if has_features else cut.load_audio
            if isinstance(error := attempt(lambda _: load(), [cut]), LoadError):  # noqa: B023
                failures[place] = error
        if failures:
            break
    return failures


class Salvager:
    """There is one for each worker. `load` takes a list of items, and gives their batch."""

    def __init__(self, name_item: Callable[[Any], Utterance] | None) -> None:
        """The items of an iterable dataset have no index, and so no `name_item`."""
        self._name_item = name_item
        # One cut that has loaded before, and how, to tell a broken file from an outage.
        self._known_good: list[Any] = []
        self._load_known_good: Load | None = None
        # The cuts that failed while nothing else loaded, each with a way to load it.
        self._unproven: deque[tuple[Any, Load]]
        self._unproven = deque(maxlen=_MOST_UNPROVEN)

    def loaded(self, cut: Any, load: Load) -> list[Failure]:
        """Note that `cut` has loaded. Returns the cuts of an earlier outage that still fail."""
        self._known_good, self._load_known_good = [cut], load
        failures = []
        while self._unproven:
            item, load_item = self._unproven.popleft()
            if isinstance(error := attempt(load_item, [item]), LoadError):
                failures.append(self._failure(item, error, "still fails now that others load"))
        return [failure._replace(lost=0) for failure in failures]

    def salvage(
        self, items: list[Any], load: Load, read: Load, first: LoadError
    ) -> tuple[list[int], Any, list[Failure]]:
        """The places of the good items, their batch or else a `LoadError`, and what was lost.

        `read` loads items without the collate function, which may refuse a single sound one.
        """

        def error_of(picks: Sequence[int], how: Load = load) -> LoadError | None:
            result = attempt(how, [items[pick] for pick in picks])
            return result if isinstance(result, LoadError) else None

        alone = read if items[1:] else load
        suspects = [pick for pick in range(len(items)) if error_of([pick], alone)]
        # Each suspect is tried again after the others, since the fault may lie with the network.
        errors = {pick: error for pick in suspects if (error := error_of([pick], alone))}
        good = [pick for pick in range(len(items)) if pick not in errors]
        result = attempt(load, [items[pick] for pick in good]) if good else first
        if isinstance(result, LoadError) and good and read is not load:
            refused = {pick: error for pick in good if (error := error_of([pick]))}
            rest = [pick for pick in good if pick not in refused]
            errors.update((p, e) for p, e in refused.items() if rest and error_of([*rest, p]))
            good = [pick for pick in good if pick not in errors]
            result = attempt(load, [items[pick] for pick in good])
        failures: list[Failure] = []
        if isinstance(result, LoadError) and good:
            good, result, failures = self._without_odd_ones(items, good, load, result)
        proven = not isinstance(result, LoadError) or not errors or self._storage_works()
        blamed = [self._failure(items[p], errors[p], "failed to load") for p in sorted(errors)]
        if not proven:
            has_names = self._name_item or isinstance(items[0], NamedItem)
            self._unproven.extend((items[pick], alone) for pick in errors if has_names)
            blamed = [each._replace(proven=each.code != "load-error") for each in blamed]
        return good, result, blamed + failures

    def _without_odd_ones(
        self, items: list[Any], good: list[int], load: Load, together: LoadError
    ) -> tuple[list[int], Any, list[Failure]]:
        """As `salvage`, for the `good` items that load alone and not together."""

        def loaded(picks: list[int]) -> Any:
            return attempt(load, [items[pick] for pick in picks])

        def agree(pair: list[int]) -> bool:
            return not isinstance(loaded(pair), LoadError)

        if together.noise is not None:
            # The dataset draws this noise even now, so chance would decide which items agree.
            return good, together, [noise_failure(together)._replace(lost=len(good))]

        def is_usual(pick: int) -> bool:
            pair = [*self._known_good, items[pick]]
            return bool(pair[1:]) and not isinstance(attempt(load, pair), LoadError)

        majority = _majority(good, agree, is_usual) if good[1:] else []
        result = loaded(majority) if majority else together
        if isinstance(result, LoadError):
            names = [self._name(items[pick]) for pick in good]
            which = f"{len(good)} items" if _UNNAMED in names else some([e.id for e in names])
            found = f"{which} load alone but not together, and no majority agrees"
            return good, result, [Failure(None, f"{found}: {together.text}", lost=len(good))]
        odd = [items[pick] for pick in good if pick not in majority]
        how = "loads alone but not with the others"
        return majority, result, [self._failure(e, LoadError(together.text), how) for e in odd]

    def _storage_works(self) -> bool:
        load = self._load_known_good
        return load is not None and not isinstance(attempt(load, self._known_good), LoadError)

    def _failure(self, item: Any, error: LoadError, how: str) -> Failure:
        if is_cut(item):
            return cut_failure(item, error, how)
        name = self._name(item)
        return Failure(name._replace(file=error.file), f"{name.id} {how}: {error.text}")

    def _name(self, item: Any) -> Utterance:
        if is_cut(item):
            return name_of(item)
        if self._name_item:
            return self._name_item(item)
        return Utterance(item.name) if isinstance(item, NamedItem) else _UNNAMED


def salvage_zipped(
    index: Any, load: Callable[[Any], Any], first: LoadError
) -> tuple[list[int], Any, list[Failure]]:
    """As `Salvager.salvage`. Such a dataset takes a cut of each set, so none can be tried alone."""
    cuts = cuts_in(index) or []
    bad = unreadable(*map(list, index)) if is_paired(index) else unreadable(cuts)
    good = [place for place in range(len(cuts)) if place not in bad]
    rest = with_cuts(index, [None if place in bad else cut for place, cut in enumerate(cuts)])
    result = attempt(lambda _: load(rest), cuts) if good else first
    failures = [each._replace(proven=bool(good)) for each in bad.values()]
    if good and isinstance(result, LoadError):
        found = f"{len(good)} cuts can be read, and the dataset fails on them: {result.text}"
        failures.append(Failure(None, found, lost=len(good)))
    return good, result, failures


def cut_failure(cut: Any, error: LoadError, how: str) -> Failure:
    speech = name_of(cut)
    if error.noise is not None:
        noise = noise_failure(error)
        return noise._replace(found=f"{noise.found}, and is mixed into {speech.id}", lost=1)
    if "NoneType" in error.text and any(each.text is None for each in cut.supervisions):
        return Failure(speech, f"{speech.id} has None for a transcript", "empty-text")
    files = error.file or some(files_of(cut), 3)
    return Failure(
        speech._replace(file=error.file), f"cut {speech.id} ({files}) {how}: {error.text}"
    )


def attempt(load: Load, items: Sequence[Any]) -> Any:
    try:
        return load(items)
    except Exception as error:
        return load_error(error, items)


def redrawing(load: Callable[[Any], Result], index: Any) -> Result:
    """A dataset may fail only at some of its random draws, as of a noise file that is missing."""
    end = time.monotonic() + _MOST_SECONDS
    for _ in range(_MOST_DRAWS - 1):
        try:
            return load(index)
        except Exception as error:
            if is_fatal(error) or time.monotonic() > end:
                raise
    return load(index)


def noise_failure(error: LoadError) -> Failure:
    name, files = name_of_track(error.noise), some(files_of(error.noise), 3)
    found = f"{NOISE} {name.id} ({files or 'in memory'}) failed to load: {error.text}"
    return Failure(name._replace(file=error.file), found, lost=0, is_noise=True)


def _majority(
    picks: list[int], agree: Callable[[list[int]], bool], is_usual: Callable[[int], bool]
) -> list[int]:
    """The largest group that loads together. On a tie, the one that loads with an earlier item."""
    groups: list[list[int]] = []
    for pick in picks:
        group = next((group for group in groups if agree([group[0], pick])), None)
        if group is None and len(groups) == _MOST_GROUPS:
            return []
        if group is None:
            groups.append([pick])
        else:
            group.append(pick)
    largest = [group for group in groups if len(group) == max(map(len, groups))]
    largest = [group for group in largest if is_usual(group[0])] if largest[1:] else largest
    return largest[0] if len(largest) == 1 else []
