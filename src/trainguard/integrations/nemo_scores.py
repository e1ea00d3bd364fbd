"""Keeps stand-ins and copies out of the error rates that NeMo sums over all ranks in each step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain, compress, cycle, islice
from typing import Any

from torch import Tensor

from ..batch.nemo import has_fused_joint
from ..compat.devices import world_size
from ..tree import is_named_instance
from ..watch.loss.call import Call
from .nemo import is_nemo

_STEPS = "validation_step", "test_step"
# As in `val_wer_num`, `val_wer_denom_ctc` and `val_bleu_pred_len`.
_COUNTS = frozenset(["num", "denom", "len"])


def gathers_no_rows(module: Any) -> bool:
    """NeMo's own steps share only totals. A fused joint shares them for every few rows, though."""
    return _has_own_steps(module) and not has_fused_joint(module)


def _has_own_steps(module: Any) -> bool:
    owners = (str(getattr(getattr(module, name), "__module__", "")) for name in _STEPS)
    return is_nemo(module) and all(each.startswith("nemo.") for each in owners)


class SharedScores:
    def __init__(self, module: Any) -> None:
        self._module, self._is_used = module, world_size() > 1 and is_nemo(module)
        # The other ranks' counts from a stand-in's step, by the place of the list to get them.
        self._owed: list[tuple[int, dict[str, Any]]] = []

    def around(self, call: Call) -> AbstractContextManager[None]:
        """For the run of an evaluation step."""
        if self._is_used and call.dummy:
            return self._as_stand_in()
        if self._is_used and call.is_filled and _has_own_steps(self._module):
            return self._updating([row not in call.gaps for row in range(call.rows)])
        return nullcontext()

    @contextmanager
    def _updating(self, are_good: list[bool]) -> Iterator[None]:
        with ExitStack() as stack:
            for rate in self._rates():
                stack.callback(vars(rate).__setitem__, "update", rate.update)
                vars(rate)["update"] = partial(_update, rate, rate.update, cycle(are_good))
            yield

    def _rates(self) -> list[Any]:
        return [each for each in self._module.modules() if is_named_instance(each, "WER", "BLEU")]

    @contextmanager
    def _as_stand_in(self) -> Iterator[None]:
        """Its entry in the module's outputs is about to be taken back."""
        sizes = list(map(len, self._outputs())) if self._rates() else []
        with self._updating([False]):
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


def _update(metric: Any, update: Any, are_good: Iterator[bool], *args: Any, **kwargs: Any) -> None:
    """A fused joint updates with a few rows at a time, in their order."""
    given = [*args, *kwargs.values()]
    rows = next(len(each) for each in (kwargs.get("targets"), *given) if isinstance(each, Tensor))
    keep = list(compress(range(rows), islice(are_good, rows)))

    def good(value: Any) -> Any:
        return value[keep] if keep and isinstance(value, Tensor) and len(value) == rows else value

    # With no good row the update still runs, since a step may read its hypotheses.
    update(*map(good, args), **{name: good(value) for name, value in kwargs.items()})
    for name in () if keep else metric._defaults:
        setattr(metric, name, getattr(metric, name) * 0)
