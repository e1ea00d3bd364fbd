"""What must happen around the backward pass of one guarded loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack

import torch
from torch import Tensor

from .. import compat
from . import call as calls
from . import patches


class BackwardPasses:
    def __init__(self) -> None:
        self._open: list[ExitStack] = []

    def around(self, losses: Iterable[Tensor], enter: Callable[[ExitStack], None]) -> None:
        """Call `enter` when a backward pass reaches these losses, and unwind when it ends.

        Nothing is attached before then, so a loss that is never used leaves nothing behind.
        """
        scope = ExitStack()

        def leave() -> None:
            if scope in self._open:
                self._open.remove(scope)
                scope.close()

        @compat.eager
        def on_gradient(gradient: Tensor) -> None:
            if scope not in self._open:
                self._open.append(scope)
                compat.after_backward(leave)
                enter(scope)

        for loss in losses:
            if loss.requires_grad:
                loss.register_hook(on_gradient)

    def unwind(self) -> None:
        """A backward pass that raised, say for want of memory, never said that it ended."""
        while self._open:
            self._open.pop().close()


def zero_gradients(leaves: Iterable[Tensor], scope: ExitStack) -> None:
    """The real backward pass still runs, so that DDP and GradScaler see what they expect."""
    for leaf in leaves:
        if leaf.requires_grad:
            scope.enter_context(leaf.register_hook(_zero))


def stand_in_again(call: calls.Call, scope: ExitStack) -> None:
    patches.acquire()
    scope.callback(patches.release)
    calls.in_backward.append(call)
    scope.callback(calls.in_backward.remove, call)


def leaves_of(losses: Iterable[Tensor], known: Iterable[Tensor]) -> list[Tensor]:
    """All that the losses can train. Reentrant checkpointing hides `known` ones from the graph."""
    found = {id(tensor): tensor for tensor in known if tensor.requires_grad}
    todo = [loss.grad_fn for loss in losses]
    seen = set()
    while todo:
        node = todo.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            found[id(node.variable)] = node.variable
        todo += [following for following, _ in node.next_functions]
    return list(found.values())


def _zero(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
