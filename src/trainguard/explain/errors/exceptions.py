"""Explains an exception from the loss function or from its backward pass."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from ...failures import is_lost_process, is_out_of_memory
from ...incidents.findings import Utterance
from ...incidents.text import describe_module, some
from ...parallel import ddp
from .frames import innermost_module

_CTC_LENGTHS = re.compile(
    r"Expected input_lengths to have value at most (\d+), but got value (\d+)"
)
# No batch is likely to cause these.
_OF_THE_CODE = (NameError, AttributeError, ImportError, TypeError, NotImplementedError, SyntaxError)


class Cause(NamedTuple):
    """Why an error was raised, where that is known and is not the data."""

    found: str
    fix: str
    # The batch in hand has nothing to do with it, and so is neither named nor dumped.
    any_batch: bool = True
    details: dict[str, Any] = {}  # noqa: RUF012


class Where(NamedTuple):
    phrase: str
    module: str | None = None
    shapes: list[list[int]] | None = None


def where_raised(error: Exception, models: Iterable[nn.Module], otherwise: str) -> Where:
    place = innermost_module(error, models)
    if place is None:
        return Where(otherwise)
    phrase = (
        f"in {describe_module(place.name)} ({place.kind})"
        if place.name is not None
        else f"in {place.kind}"
    )
    phrase += f", called with shapes {some(place.shapes, 8)}" if place.shapes else ""
    return Where(phrase, place.name, [list(shape) for shape in place.shapes])


def known_cause(error: Exception, held: Sequence[Utterance], is_cut_short: bool) -> Cause | None:
    if ddp.is_own_error(error):
        names = ddp.without_gradient(error)
        if not names:
            return Cause("", "It is DDP's own error, about the model and not the data.")
        fix = "Use every parameter in every step, or pass find_unused_parameters=True to DDP."
        found = f"The last backward pass gave no gradient to {some(names)}."
        return Cause(found, fix, details={"parameters": names})
    if is_lost_process(error) and not is_out_of_memory(error):
        return Cause("", "Another process has failed or fallen behind. Look at its log.")
    match = _CTC_LENGTHS.search(str(error)) if isinstance(error, RuntimeError) else None
    # A collate function that cuts rows short gives only those too long a length.
    if match is None or is_cut_short:
        return None
    frames, given = map(int, match.groups())
    if given > 1.25 * frames and (not held or given in (each.length for each in held)):
        found = (
            f"CTC was given a length of {given} for {frames} output frames, so these lengths "
            "were not subsampled."
        )
        return Cause(found, "Pass the lengths of the model's output, not of its input.")
    found = f"CTC was given a length of {given}, and the output has {frames} frames."
    return Cause(found, "Check how the output lengths are computed.", any_batch=False)


def may_come_from_data(error: Exception) -> bool:
    return not isinstance(error, _OF_THE_CODE)
