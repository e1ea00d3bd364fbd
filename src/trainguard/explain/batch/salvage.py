"""After a batch has failed to load: finds the items at fault, and loads the others."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from ...batch.cuts.names import files_of, name_of, name_of_track
from ...batch.cuts.noise import noise_behind, noise_limited
from ...failures import is_fatal
from ...incidents.findings import Utterance
from ...incidents.text import describe_error, some
from ...tree import is_cut

# If more noise cuts than this fail in one batch, the storage of the noise is taken to be down.
_MOST_BAD_NOISE = 4
_MOST_UNPROVEN = 256


class Failure(NamedTuple):
    # It is `None` if the items fail together and none can be blamed.
    name: Utterance | None
    found: str
    code: str = "load-error"
    lost: int = 1
    # Other cuts loaded after it had failed, so this is no general outage.
    proven: bool = True


class LoadError(NamedTuple):
    """An error without its traceback, which would keep the data of its frames alive."""

    text: str
    # The mixed-in cut that could not be read, if that is the cause.
    noise: Any = None


def load_error(error: Exception, items: Sequence[Any]) -> LoadError:
    if is_fatal(error):
        raise error
    cuts = [item for item in items if is_cut(item)]
    return LoadError(describe_error(error), noise_behind(error, cuts) if cuts else None)


class Salvager:
    """There is one for each worker. `load` takes a list of items, and gives their batch."""

    def __init__(self, name_item: Callable[[Any], Utterance] | None) -> None:
        """The items of an iterable dataset have no index, and so no `name_item`."""
        self._name_item = name_item
        # A way to load one cut that has loaded before, to tell a broken file from an outage.
        self._load_known_good: Callable[[], object] | None = None
        # The cuts that failed while nothing else loaded, each with a way to load it.
        self._unproven: deque[tuple[Any, Callable[[Sequence[Any]], Any]]]
        self._unproven = deque(maxlen=_MOST_UNPROVEN)

    def loaded(self, cut: Any, load: Callable[[Sequence[Any]], Any]) -> list[Failure]:
        """Note that `cut` has loaded. Returns the cuts of an earlier outage that still fail."""
        self._load_known_good = lambda: _attempt(load, [cut])
        failures = []
        while self._unproven:
            item, load_item = self._unproven.popleft()
            if isinstance(error := _attempt(load_item, [item]), LoadError):
                failures.append(self._failure(item, error, "still fails now that others load"))
        return [failure._replace(lost=0) for failure in failures]

    def salvage(
        self,
        items: list[Any],
        load: Callable[[Sequence[Any]], Any],
        first: LoadError,
        mixers: list[Any],
    ) -> tuple[Any, list[Failure]]:
        """The batch of the good items, or a `LoadError` if there is none, and what was lost."""
        # Noise is drawn at random, so it is left out while the speech is being judged.
        with noise_limited(mixers, None):
            good, result, failures = self._judge(items, load, first)
        if mixers and not isinstance(result, LoadError):
            with_noise, noise_failures = _with_noise(good, load, first, mixers)
            result = result if isinstance(with_noise, LoadError) else with_noise
            failures += noise_failures
        if not failures:
            failures = [Failure(None, f"a batch failed to load once: {first.text}", lost=0)]
        return result, failures

    def _judge(
        self, items: list[Any], load: Callable[[Sequence[Any]], Any], first: LoadError
    ) -> tuple[list[Any], Any, list[Failure]]:
        def error_of(picks: Sequence[int]) -> LoadError | None:
            result = _attempt(load, [items[pick] for pick in picks])
            return result if isinstance(result, LoadError) else None

        suspects = [pick for pick in range(len(items)) if error_of([pick])]
        # Each suspect is tried again after the others, since the fault may lie with the network.
        errors = {pick: error for pick in suspects if (error := error_of([pick]))}
        good = [pick for pick in range(len(items)) if pick not in errors]
        result = _attempt(load, [items[pick] for pick in good]) if good else first
        failures = []
        if isinstance(result, LoadError) and good:
            together = result
            majority = _majority(good, lambda pair: error_of(pair) is None) if good[1:] else []
            result = _attempt(load, [items[pick] for pick in majority]) if majority else result
            if isinstance(result, LoadError):
                found = f"{len(good)} items load alone but not together, and no majority agrees"
                failures.append(Failure(None, f"{found}: {together.text}", lost=len(good)))
            else:
                odd = [items[pick] for pick in good if pick not in majority]
                how = "loads alone but not with the others"
                failures += [self._failure(item, LoadError(together.text), how) for item in odd]
                good = majority
        proven = not isinstance(result, LoadError) or not errors or self._storage_works()
        alone = [self._failure(items[pick], e, "failed to load") for pick, e in errors.items()]
        if not proven:
            self._unproven.extend((items[pick], load) for pick in errors if self._name_item)
            alone = [each._replace(proven=each.code != "load-error") for each in alone]
        return [items[pick] for pick in good], result, alone + failures

    def _storage_works(self) -> bool:
        load = self._load_known_good
        return load is not None and not isinstance(load(), LoadError)

    def _failure(self, item: Any, error: LoadError, how: str) -> Failure:
        if not is_cut(item):
            name = (
                self._name_item(item) if self._name_item else Utterance("an item", positional=True)
            )
            return Failure(name, f"{name.id} {how}: {error.text}")
        speech = name_of(item)
        if error.noise is not None:
            noise = _noise_failure(error)
            return noise._replace(found=f"{noise.found}, and is mixed into {speech.id}", lost=1)
        if "NoneType" in error.text and any(each.text is None for each in item.supervisions):
            return Failure(speech, f"{speech.id} has None for a transcript", "empty-text")
        return Failure(speech, f"cut {speech.id} ({some(files_of(item), 3)}) {how}: {error.text}")


def _attempt(load: Callable[[Sequence[Any]], Any], items: Sequence[Any]) -> Any:
    try:
        return load(items)
    except Exception as error:
        return load_error(error, items)


def _with_noise(
    items: list[Any], load: Callable[[Sequence[Any]], Any], first: LoadError, mixers: list[Any]
) -> tuple[Any, list[Failure]]:
    """Load good speech with the noise that can be read."""
    result: Any = first
    failures: list[Failure] = []
    broken: set[str] = set()
    for _ in range(_MOST_BAD_NOISE):
        if result.noise is not None and _is_drawn_by(mixers, result.noise):
            failures.append(_noise_failure(result))
            broken.update(files_of(result.noise))
        limit = noise_limited(mixers, lambda cut: broken.isdisjoint(files_of(cut)))
        with limit if broken else nullcontext():
            result = _attempt(load, items)
        if not isinstance(result, LoadError):
            return result, failures
    return result, [Failure(None, f"a batch loads only without noise: {result.text}", lost=0)]


def _is_drawn_by(mixers: list[Any], noise: Any) -> bool:
    files = set(files_of(noise))
    return any(files.intersection(files_of(cut)) for mixer in mixers for cut in mixer.cuts)


def _noise_failure(error: LoadError) -> Failure:
    name, files = name_of_track(error.noise), some(files_of(error.noise), 3)
    return Failure(name, f"the noise cut {name.id} ({files}) failed to load: {error.text}", lost=0)


def _majority(picks: list[int], agree: Callable[[list[int]], bool]) -> list[int]:
    """The largest group that loads together. It is empty on a tie, which blames nobody."""
    groups: list[list[int]] = []
    for pick in picks:
        group = next((group for group in groups if agree([group[0], pick])), None)
        if group is None:
            groups.append([pick])
        else:
            group.append(pick)
    groups.sort(key=len, reverse=True)
    return groups[0] if len(groups) == 1 or len(groups[0]) > len(groups[1]) else []
