"""What must happen around the backward pass of one guarded loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from .. import compat
from . import call as calls
from . import patches

Undo = list[Callable[[], object]]


class BackwardPasses:
    def __init__(self) -> None:
        self._open: dict[object, Undo] = {}

    def around(self, losses: Iterable[Tensor], enter: Callable[[Undo], None]) -> None:
        """Call `enter` when a backward pass reaches these losses, and undo it when that ends.

        Nothing is attached before then, so a loss that is never used leaves nothing behind.
        """
        for loss in losses:
            if loss.requires_grad:
                loss.register_hook(partial(self._on_gradient, enter))

    @compat.eager
    def _on_gradient(self, enter: Callable[[Undo], None], gradient: Tensor) -> None:
        if enter not in self._open:
            self._open[enter] = []
            compat.after_backward(partial(self._leave, enter))
            enter(self._open[enter])

    def _leave(self, key: object) -> None:
        for undo in reversed(self._open.pop(key, ())):
            undo()

    def under_way(self) -> bool:
        return bool(self._open) and compat.in_backward()

    def unwind(self) -> None:
        """A backward pass that raised, say for want of memory, never said that it ended."""
        for key in list(self._open):
            self._leave(key)


def zero_gradients(leaves: Iterable[Tensor], undo: Undo) -> None:
    """The real backward pass still runs, so that DDP and GradScaler see what they expect."""
    undo += [leaf.register_hook(_zero).remove for leaf in leaves if leaf.requires_grad]


def stand_in_again(call: calls.Call, undo: Undo) -> None:
    patches.acquire()
    calls.in_backward.append(call)
    undo += [patches.release, partial(calls.in_backward.remove, call), call.forget]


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
