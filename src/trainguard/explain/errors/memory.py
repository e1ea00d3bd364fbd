"""What the forward and the backward pass share when they run out of memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...incidents.findings import Finding, ids_of
from ...incidents.text import some
from ...policy import as_unavoidable
from ...watch.loss.call import Call
from ...watch.loss.sizes import text_size
from ..loss.kept import can_drop_rows, has_one_batch, with_rows
from ..rows.slicing import UnknownOrder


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
    call: Call, error: Finding, may_drop: bool
) -> Iterator[tuple[Call, tuple[int, ...]]]:
    """The whole call, and then without its longest 1, 2, 4... rows, each with those rows."""
    yield call, ()
    if not (may_drop and has_one_batch(call) and can_drop_rows(call)):
        return
    utterances = call.batches[0].utterances
    size = text_size if error.details.get("longest") == "text" else attrgetter("length")
    by_length = sorted(range(len(utterances)), key=lambda row: -size(utterances[row]))
    dropped = 0
    with suppress(UnknownOrder):
        while dropped < len(utterances) - 1:
            dropped = min(max(2 * dropped, 1), len(utterances) - 1)
            yield with_rows(call, sorted(by_length[dropped:])), tuple(by_length[:dropped])


def report_repair(
    call: Call, error: Finding, rows: Sequence[int], advice: str, remark: str = ""
) -> None:
    """`error` is the finding that would have been raised, and `rows` were dropped."""
    dropped = tuple(call.batches[0].utterances[row] for row in sorted(rows))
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
    call.plan.reporter.record([batch.info for batch in call.batches], as_unavoidable(finding))
