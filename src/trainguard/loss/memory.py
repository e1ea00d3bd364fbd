"""What the forward and the backward pass share when they run out of memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batch.expected import ExpectedShape
from ..incidents.findings import Finding, Utterance, ids_of
from ..incidents.text import count, some
from ..policy import as_unavoidable
from ..tracker import CallBatch
from .saved import SavedCall


class BatchSizes:
    """Remembers the largest training batch that fitted, to compare one that does not with."""

    def __init__(self) -> None:
        # Each is a number of rows, and the length of the longest.
        self._largest = self._latest = (0, 0)
        self._failures = 0

    def note_call(self, batches: Sequence[CallBatch]) -> None:
        """The call before this one has got through its backward pass by now."""
        self._largest = max(self._largest, self._latest, key=lambda size: size[0] * size[1])
        lengths = [each.length for batch in batches for each in batch.utterances]
        self._latest = len(lengths), max(lengths, default=0)

    def note_failure(self, held: Sequence[Utterance]) -> str:
        """Returns the sizes, in sentences to be appended to another."""
        self._latest, self._failures = (0, 0), self._failures + 1
        if not held:
            return ""
        longest, (rows, length) = max(held, key=lambda each: each.length), self._largest
        passed = f"The largest batch that passed had {count(rows, 'row')} of up to {length}."
        return (
            f" The longest of its {count(len(held), 'row')} is {longest.id}, with a length of "
            f"{longest.length}. {passed if rows else 'No batch has passed yet.'}"
        )

    def advice(self) -> str:
        if self._failures < 2:
            return ""
        return f"Memory has run out {self._failures} times, so lower the batch's duration."


class _OnHost(NamedTuple):
    values: Tensor
    device: torch.device
    shape: torch.Size
    strides: tuple[int, ...]


def activations_on_host() -> Any:
    """As `save_on_cpu`, but it keeps the strides, so that backward gives the same bits."""
    return torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host)


def _to_host(tensor: Tensor) -> Any:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not plain or tensor.is_cpu or not tensor.numel():
        # A parameter is no plain tensor, and stays on the device in any case.
        return tensor.detach()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    values = tensor.detach().as_strided((span,), (1,)).cpu()
    return _OnHost(values, tensor.device, tensor.shape, tensor.stride())


def _from_host(saved: Any) -> Tensor:
    if not isinstance(saved, _OnHost):
        return saved  # type: ignore[no-any-return]
    return saved.values.to(saved.device).as_strided(saved.shape, saved.strides)


def smaller_calls(
    saved: SavedCall, expected: ExpectedShape, may_drop: bool
) -> Iterator[tuple[SavedCall, tuple[int, ...]]]:
    """The whole call, and then without its longest 1, 2, 4... rows. Each comes with those rows."""
    yield saved, ()
    if not may_drop or not saved.can_drop_rows():
        return
    utterances = saved.batches[0].utterances
    by_length = sorted(range(len(utterances)), key=lambda row: -utterances[row].length)
    dropped = 0
    while dropped < len(utterances) - 1:
        dropped = min(max(2 * dropped, 1), len(utterances) - 1)
        yield saved.with_rows(sorted(by_length[dropped:]), expected), tuple(by_length[:dropped])


def report_repair(
    saved: SavedCall, error: Finding, rows: Sequence[int], advice: str, remark: str = ""
) -> None:
    """`error` is the finding that would have been raised, and `rows` were dropped."""
    dropped = tuple(saved.batches[0].utterances[row] for row in sorted(rows))
    again = "Ran it again with its activations on the host"
    finding = replace(
        error,
        code="out-of-memory",
        remedy="dropped" if rows else "repaired",
        wording={
            "repaired": f"{again}.",
            "dropped": f"{again}, and without {some(ids_of(dropped))}.{remark}",
        },
        fix=advice,
        named=dropped,
        drops=dropped,
        rows=tuple(sorted(rows)),
        fatal=False,
    )
    saved.context.reporter.record([batch.info for batch in saved.batches], as_unavoidable(finding))
