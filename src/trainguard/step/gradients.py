"""Measures and clears all gradients of an optimizer, in a fixed number of ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import compat
from ..verdicts import beside


class Gradients:
    def __init__(self, optimizer: Any) -> None:
        self._groups: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
        self._shard_groups: list[Any] = []
        key, parameters, gradients = None, [], []  # type: ignore[var-annotated]
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None:
                    continue
                if type(gradient) is not Tensor or gradient.is_sparse:
                    gradient = self._dense_and_local(gradient)
                if (gradient.device, gradient.dtype) != key:
                    key = (gradient.device, gradient.dtype)
                    parameters, gradients = self._groups.setdefault(key, ([], []))
                parameters.append(parameter)
                gradients.append(gradient)

    def __bool__(self) -> bool:
        return bool(self._groups)

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for parameters, _ in self._groups.values() for parameter in parameters]

    def norms(self) -> Tensor:
        """One float32 norm for each of `parameters`, the same on every rank."""
        parts = [
            torch.stack(compat.norms(gradients, dtype)).float()
            for (_, dtype), (_, gradients) in self._groups.items()
        ]
        norms = parts[0] if len(parts) == 1 else torch.cat([beside(p, parts[0]) for p in parts])
        if not self._shard_groups:
            return norms
        # The guard's only collective. Every rank steps a sharded model, so it is always matched.
        squares = norms.square()
        for group in self._shard_groups:
            dist.all_reduce(squares, group=group)
        return squares.sqrt()

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def zero(self, unless: Tensor, zeros: Zeros) -> None:
        for _, gradients in self._groups.values():
            keep = beside(unless, gradients[0])
            if compat.can_zero_at_once(gradients[0]) and (blank := zeros.like(gradients)):
                compat.zero_at_once(gradients, blank, keep)
            else:
                bad = ~keep
                for gradient in gradients:
                    gradient.masked_fill_(bad, 0)

    def _dense_and_local(self, gradient: Any) -> Any:
        if gradient.is_sparse:
            return compat.sparse_values(gradient)
        if not compat.is_sharded(gradient):
            return gradient
        for axis, placement in enumerate(gradient.placements):
            group = gradient.device_mesh.get_group(axis)
            if not placement.is_replicate() and group not in self._shard_groups:
                self._shard_groups.append(group)
        return gradient.to_local()


class Zeros:
    """Tensors shaped like the gradients that all share one block, as large as the largest."""

    def __init__(self) -> None:
        self._known: dict[Any, dict[Any, Tensor]] = {}

    def like(self, gradients: Sequence[Tensor]) -> list[Tensor] | None:
        """`None` if a gradient has gaps, which the fused kernel does not take."""
        kind = (gradients[0].device, gradients[0].dtype)
        forms = [(gradient.shape, gradient.stride()) for gradient in gradients]
        known = self._known.setdefault(kind, {})
        try:
            return [known[form] for form in forms]
        except KeyError:
            pass
        if not all(torch.empty_like(g, device="meta").stride() == g.stride() for g in gradients):
            return None
        # Sparse gradients bring a new shape at every step.
        known.clear()
        block = gradients[0].new_zeros(max(gradient.numel() for gradient in gradients))
        known.update({form: block.as_strided(*form) for form in set(forms)})
        return [known[form] for form in forms]
