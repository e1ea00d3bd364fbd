"""Keeps a stand-in out of the error rates that NeMo sums over all ranks in each evaluation step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

from ..compat.devices import world_size
from ..tree import is_named_instance
from .nemo import is_nemo

_STEPS = "validation_step", "test_step"
# As in `val_wer_num`, `val_wer_denom_ctc` and `val_bleu_pred_len`.
_COUNTS = frozenset(["num", "denom", "len"])


def gathers_no_rows(module: Any) -> bool:
    """NeMo's own steps share only totals, so each rank's batch may have rows of its own number."""
    owners = (str(getattr(module, name).__module__) for name in _STEPS)
    return is_nemo(module) and all(each.startswith("nemo.") for each in owners)


class SharedScores:
    def __init__(self, module: Any) -> None:
        self._module, self._is_used = module, world_size() > 1 and is_nemo(module)
        # The other ranks' counts from a stand-in's step, by the place of the list to get them.
        self._owed: list[tuple[int, dict[str, Any]]] = []

    @contextmanager
    def without_own(self) -> Iterator[None]:
        """For a stand-in's step, whose entry in the module's outputs is about to be taken back."""
        parts = self._module.modules() if self._is_used else ()
        rates = [each for each in parts if is_named_instance(each, "WER", "BLEU")]
        sizes = list(map(len, self._outputs())) if rates else []
        with ExitStack() as stack:
            for rate in rates:
                stack.callback(vars(rate).__setitem__, "update", rate.update)
                vars(rate)["update"] = _update_to_nothing(rate)
            yield
        for place, (entries, size) in enumerate(zip(self._outputs(), sizes) if sizes else ()):
            for entry in entries[size:]:
                counts = {k: v for k, v in entry.items() if _COUNTS.intersection(k.split("_"))}
                self._owed.append((place, counts))

    def settle(self) -> None:
        """NeMo adds up the counts of all entries, so any entry can take those of a stand-in's."""
        owed, self._owed = self._owed, []
        for place, counts in owed:
            if entries := self._outputs()[place]:
                entries[-1].update({key: entries[-1][key] + counts[key] for key in counts})
            else:
                self._owed.append((place, counts))

    def forget(self) -> None:
        self._owed = []

    def _outputs(self) -> list[list[Any]]:
        """With several loaders, NeMo keeps a list for each."""
        both = (getattr(self._module, f"{name}_outputs") for name in _STEPS)
        nested = (each if each and type(each[0]) is list else [each] for each in both)
        return list(chain.from_iterable(nested))


def _update_to_nothing(metric: Any) -> Any:
    """The update still runs, since a step may read its hypotheses."""
    update = metric.update

    def updated(*args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        for name in metric._defaults:
            setattr(metric, name, getattr(metric, name) * 0)

    return updated
