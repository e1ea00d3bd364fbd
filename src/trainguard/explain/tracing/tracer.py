"""Watches one forward and backward pass, to see where the first non-finite value appears."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ... import tree
from ...compat.compiling import is_compiling
from ...compat.modules import Hooks
from ...watch.model import attention
from .reordering import Reordering, RowWatch
from .values import HUGE, BadValues, has_stray_minus_inf, highest, is_within


@dataclass(eq=False)
class Visit:
    """One call of a module."""

    name: str
    module: nn.Module
    arguments: dict[str, Any]
    parent: Visit | None
    # Whether any of its inputs held NaN or +inf on entry.
    bad_inputs: bool
    # How rows had been moved by the time that it was entered, and then by the time it returned.
    reordering: Reordering
    shapes: set[torch.Size] = field(default_factory=set)

    def lineage(self) -> Iterable[Visit]:
        visit: Visit | None = self
        while visit is not None:
            yield visit
            visit = visit.parent

    def masks(self) -> dict[str, Tensor]:
        return {
            name: value
            for name, value in self.arguments.items()
            if _is_plain(value) and ("mask" in name or value.dtype == torch.bool)
        }


@dataclass
class Sighting:
    # `None` is code outside the guarded models.
    visit: Visit | None
    values: BadValues
    # How rows had been moved before these values were made.
    reordering: Reordering
    # The values were already bad when they entered the model.
    arrived: bool = False
    # The autograd node that made them, if that was in the backward pass.
    operation: str | None = None
    # The first gradient of a module's input or output that they reached, which shows their rows.
    reached: BadValues | None = None


class Tracer:
    def __init__(self, models: Iterable[nn.Module], backward: bool, rows: RowWatch) -> None:
        self._rows = rows
        self.in_forward: Sighting | None = None
        self.in_backward: Sighting | None = None
        # This is the first sighting, even if a later module masked it away.
        self.first: Sighting | None = None
        self._minus_inf: Sighting | None = None
        self._visit: Visit | None = None
        self._backward = backward
        self._nodes: set[Any] = set()
        # The places in the graph of the modules' inputs and outputs.
        self._edges: set[tuple[Any, int]] = set()
        self._tainted: dict[Any, Sighting] = {}
        self._handles: list[Any] = []
        self._hooks = Hooks()
        for model in models:
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    self._hooks.add(module, self._on_entry(name))
                    self._hooks.add(module, self._on_exit, after=True)

    def __enter__(self) -> Tracer:
        self._hooks.attach()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop_forward([])
        for handle in self._handles:
            handle.remove()
        # The hooks and the tracer refer to each other, and that must not keep the graph alive.
        vars(self).clear()

    def stop_forward(self, losses: list[Tensor]) -> None:
        self._hooks.detach()
        self._claim(losses, None)

    def _on_entry(self, name: str) -> Any:
        def on_entry(module: nn.Module, args: Any, kwargs: Any) -> None:
            if is_compiling():
                return
            arguments = attention.by_name(attention.parameter_names(module), args, kwargs)
            inputs = _floats(arguments)
            self._claim(inputs, self._visit)
            bad = [tensor for tensor in inputs if _has_nan_or_plus_inf(tensor)]
            moved, shapes = self._rows.so_far, {tensor.shape for tensor in inputs}
            visit = Visit(name, module, arguments, self._visit, bool(bad), moved, shapes)
            if bad and visit.parent is None and self.in_forward is None:
                self._saw(Sighting(visit, BadValues.of(bad[0]), moved, arrived=True))
            self._visit = visit

        return on_entry

    def _on_exit(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        visit = self._visit
        if is_compiling() or visit is None:
            return
        # Checkpointing, or a module that catches an error, can leave calls unfinished.
        visit = next((each for each in visit.lineage() if each.module is module), visit)
        self._visit = visit.parent
        outputs, moved = _floats(output), self._rows.so_far
        visit.reordering = moved
        self._claim(outputs, visit)
        visit.shapes.update(tensor.shape for tensor in outputs)
        bad = next((tensor for tensor in outputs if _has_nan_or_plus_inf(tensor)), None)
        minus_inf = next((tensor for tensor in outputs if has_stray_minus_inf(tensor)), None)
        fed_minus_inf = any(map(has_stray_minus_inf, _floats(visit.arguments)))
        if bad is not None:
            if self.in_forward is None and not visit.bad_inputs:
                earlier = self._minus_inf if fed_minus_inf else None
                self._saw(earlier or Sighting(visit, BadValues.of(bad), moved))
        elif self.in_forward and self.in_forward.visit and visit in self.in_forward.visit.lineage():
            self.in_forward = None
        elif minus_inf is not None and not visit.masks():
            if self._minus_inf is None or not (fed_minus_inf or self._is_inside(visit)):
                arrived = fed_minus_inf and visit.parent is None
                self._minus_inf = Sighting(visit, BadValues.of(minus_inf), moved, arrived)
            if visit.parent is None and self.in_forward is None:
                self._saw(self._minus_inf)
        if self.in_forward is None:
            visit.arguments = visit.masks()

    def _is_inside(self, visit: Visit) -> bool:
        source = self._minus_inf.visit if self._minus_inf else None
        return source is not None and visit in source.lineage()

    def _saw(self, sighting: Sighting) -> None:
        self.in_forward = sighting
        self.first = self.first or sighting

    def _claim(self, tensors: list[Tensor], visit: Visit | None) -> None:
        """The autograd nodes behind these tensors that nobody owns yet belong to `visit`."""
        todo = [tensor.grad_fn for tensor in tensors if self._backward]
        if visit is not None and self._backward:
            self._edges.update((each.grad_fn, each.output_nr) for each in tensors)
        while todo:
            node = todo.pop()
            if node is None or node in self._nodes or hasattr(node, "variable"):
                continue
            self._nodes.add(node)
            self._handles.append(node.register_hook(self._on_gradient(node, visit)))
            todo += [following for following, _ in node.next_functions]

    def _on_gradient(self, node: Any, visit: Visit | None) -> Any:
        # A bad gradient may be masked further on, so each is followed until it meets a parameter.
        def on_gradient(produced: Any, received: Any) -> None:
            inherited = self._tainted.get(node) if any(map(_is_bad_gradient, received)) else None
            for gradient, (following, output) in zip(produced, node.next_functions):
                if following is not None and _is_bad_gradient(gradient):
                    moved = visit.reordering if visit else self._rows.so_far
                    source = inherited or Sighting(
                        visit, BadValues.of(gradient, HUGE), moved, operation=node.name()
                    )
                    if source.reached is None and (following, output) in self._edges:
                        source.reached = BadValues.of(gradient, HUGE)
                    self._tainted.setdefault(following, source)
                    if hasattr(following, "variable") and self.in_backward is None:
                        self.in_backward = source

        return on_gradient


def _is_plain(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and not (value.is_nested or value.is_sparse) and value.numel() > 0
    )


def _floats(values: Any) -> list[Tensor]:
    return [
        tensor
        for tensor in tree.tensors(values)
        if _is_plain(tensor) and tensor.is_floating_point()
    ]


def _has_nan_or_plus_inf(tensor: Tensor) -> bool:
    return not highest(tensor) < float("inf")


def _is_bad_gradient(gradient: Tensor | None) -> bool:
    return gradient is not None and _is_plain(gradient) and not is_within(gradient, HUGE)
