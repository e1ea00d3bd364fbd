"""Checks the arguments of attention, and of modules that take a padding mask. Shapes only."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

_PADDING_MASK = re.compile(r"(^|_)pad(ding)?_mask$")


def parameter_names(module: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call, in the order of the signature."""
    named = {names[i] if i < len(names) else f"argument {i + 1}": a for i, a in enumerate(args)}
    return {**named, **{name: kwargs[name] for name in names if name in kwargs}, **kwargs}


def is_torch_attention(module: nn.Module) -> bool:
    return type(module).forward is nn.MultiheadAttention.forward


def is_padding_mask(name: str) -> bool:
    return _PADDING_MASK.search(name) is not None


def check_attention(
    module: Any,
    query: Any = None,
    key: Any = None,
    value: Any = None,
    key_padding_mask: Any = None,
    need_weights: Any = True,
    attn_mask: Any = None,
    average_attn_weights: Any = True,
    is_causal: Any = False,
    **others: Any,
) -> str | None:
    """What is wrong with a call of `nn.MultiheadAttention`, if anything."""
    # Every layer calls this at every step, so plain self-attention is cleared by a shorter way.
    if query is key is value and attn_mask is None and _is_dense(query):
        shape = query.shape
        if len(shape) == 3 and shape[2] == module.embed_dim == module.kdim == module.vdim:
            rows_by_time = (shape[0], shape[1]) if module.batch_first else (shape[1], shape[0])
            if key_padding_mask is None or key_padding_mask.shape == rows_by_time:
                return None
    if not (_is_dense(query) and _is_dense(key) and _is_dense(value)):
        return None
    q, k, v = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    if len(q) not in (2, 3) or not len(q) == len(k) == len(v):
        return f"query {q}, key {k} and value {v} must all have 3 axes, or all 2"
    batched, padded = len(q) == 3, _is_dense(key_padding_mask)
    time = int(batched and module.batch_first)
    batch: tuple[int, ...] = (q[1 - time],) if batched else ()
    if batched and batch[0] != k[1 - time]:
        mask = f", key_padding_mask {tuple(key_padding_mask.shape)}" if padded else ""
        return (
            f"query {q} has batch size {batch[0]} but key {k} has {k[1 - time]} "
            f"(batch_first={module.batch_first}{mask})"
        )
    if k[:-1] != v[:-1]:
        return f"key {k} and value {v} differ in batch size or length"
    expected = (module.embed_dim, module.kdim, module.vdim)
    if (q[-1], k[-1], v[-1]) != expected:
        return f"query {q}, key {k} and value {v} should have {expected} features"
    if padded and key_padding_mask.shape != (*batch, k[time]):
        return (
            f"key_padding_mask is {tuple(key_padding_mask.shape)}, but key {k} needs "
            f"{(*batch, k[time])} (batch_first={module.batch_first})"
        )
    # With `is_causal` and nothing else to compute, torch never looks at `attn_mask`.
    unused = is_causal and key_padding_mask is None and not need_weights
    if _is_dense(attn_mask) and not unused:
        plane = (q[time], k[time])
        valid = [plane, (module.num_heads * (batch[0] if batched else 1), *plane)]
        # The fast path of evaluation also takes one mask for each row.
        if attn_mask.shape not in valid and (module.training or attn_mask.shape != batch + plane):
            return (
                f"attn_mask is {tuple(attn_mask.shape)}, but query {q} and key {k} need "
                f"{valid[0]} or {valid[1]}"
            )
    return None


def plainly_fits(inputs: Any, mask: Any) -> bool:
    if type(inputs) is not Tensor or type(mask) is not Tensor or inputs.is_nested:
        return False
    return not mask.is_nested and len(shape := mask.shape) == 2 and shape[0] in inputs.shape[:2]


def check_padding_masks(
    arguments: Mapping[str, Any], masks: Sequence[str], rows: int
) -> str | None:
    """Checks only the batch axis, since a mask's time axis may run at another frame rate."""
    for name in masks:
        mask: Any = arguments.get(name)
        if not _is_dense(mask) or mask.dim() != 2 or mask.shape[0] == 1:
            continue
        size, other = mask.shape
        inputs = {n: t for n, t in arguments.items() if "mask" not in n and _is_dense(t)}
        if "query" in inputs:
            inputs = {"query": inputs["query"]}
        sequences = [(n, t) for n, t in inputs.items() if t.dim() >= 3]
        if sequences and not any(_fits(t.shape, size, other, rows) for t in inputs.values()):
            first, tensor = sequences[0]
            return (
                f"{name} {(size, other)} has batch size {size}, which is neither of the first two "
                f"axes of {first} {tuple(tensor.shape)}"
            )
    return None


def _fits(shape: Sequence[int], size: int, other: int, rows: int) -> bool:
    if len(shape) < 2:
        return False
    time_first = other == rows and len(shape) >= 3 and shape[1] == rows
    heads_folded_in = len(shape) == 3 and shape[2] == other and size > 0 and shape[0] % size == 0
    return size in shape[:2] or time_first or heads_folded_in


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_nested
