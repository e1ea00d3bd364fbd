"""One backward pass: what the guard attaches for it, and takes off however it ends."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import compat


class Attachments:
    """Hooks and patches that last until `end`."""

    def __init__(self) -> None:
        self.active = True
        self._undo: list[Callable[[], object]] = []

    def at_end(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def end(self) -> None:
        self.active = False
        while self._undo:
            self._undo.pop()()

    def zero_gradients(self, leaves: Iterable[Tensor]) -> None:
        """The real backward pass still runs, so that DDP and GradScaler see what they expect."""
        for leaf in leaves:
            if leaf.requires_grad:
                self.at_end(leaf.register_hook(self._zero).remove)

    def _zero(self, gradient: Tensor | None) -> Tensor | None:
        # An interrupt can lose a hook's handle, so a hook that is left behind must do nothing.
        return torch.zeros_like(gradient) if self.active and gradient is not None else None


class BackwardPass(Attachments):
    def __init__(self) -> None:
        super().__init__()
        self.id = compat.backward_id()
        # The keys of the losses that it has reached.
        self.reached: set[object] = set()
        self._on_success: list[Callable[[], object]] = []

    def after_success(self, callback: Callable[[], object]) -> None:
        self._on_success.append(callback)

    def finish(self) -> None:
        callbacks = list(self._on_success)
        self.end()
        for callback in callbacks:
            callback()

    def end(self) -> None:
        self._on_success.clear()
        super().end()


class BackwardPasses:
    def __init__(self) -> None:
        self._latest: BackwardPass | None = None

    def on_backward(self, tensors: Iterable[Tensor], enter: Callable[[BackwardPass], None]) -> None:
        """Call `enter` once in each backward pass that reaches any of these tensors.

        Nothing else is attached before then, so a loss that is never used leaves nothing behind.
        """
        for tensor in tensors:
            if tensor.requires_grad:
                tensor.register_hook(partial(self._on_gradient, enter))

    def under_way(self) -> bool:
        return self._latest is not None and self._latest.active and compat.in_backward()

    def end(self) -> None:
        if self._latest is not None:
            self._latest.end()
            self._latest = None

    @compat.eager
    def _on_gradient(self, enter: Callable[[BackwardPass], None], gradient: Tensor) -> None:
        running = self._latest
        if running is None or not running.active or running.id != compat.backward_id():
            self.end()
            running = self._latest = BackwardPass()
            _finish_with_backward(running)
        if enter not in running.reached:
            running.reached.add(enter)
            running.at_end(running.reached.clear)
            enter(running)


def _finish_with_backward(running: BackwardPass) -> None:
    def queue_last() -> None:
        # DDP writes the averaged gradients in a callback too, and this one must follow it.
        compat.after_backward(running.finish)

    # A backward pass that raises calls no callback, but it frees them, and that ends it here.
    weakref.finalize(queue_last, running.end).atexit = False
    compat.after_backward(queue_last)


def leaves_of(losses: Iterable[Tensor], known: Iterable[Tensor]) -> list[Tensor]:
    """All that the losses can train. Reentrant checkpointing hides `known` ones from the graph."""
    found = {id(tensor): tensor for tensor in known if tensor.requires_grad}
    for node in graph_nodes(loss.grad_fn for loss in losses):
        if hasattr(node, "variable"):
            found[id(node.variable)] = node.variable
    return list(found.values())


def graph_nodes(
    roots: Iterable[Any], is_end: Callable[[Any], bool] = lambda node: False
) -> Iterator[Any]:
    todo, seen = list(roots), {None}
    while todo:
        node = todo.pop()
        if node not in seen:
            seen.add(node)
            yield node
            todo += [] if is_end(node) else [each for each, _ in node.next_functions]
