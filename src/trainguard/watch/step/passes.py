"""One backward pass: what the guard attaches for it, and takes off however it ends."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat.autograd import after_backward, backward_id, in_backward
from ...compat.compiling import eager
from ...compat.tensors import base_of
from ...device import Flag
from ..batch_info import CallBatch
from ..model.statistics import Snapshot

next_order = itertools.count().__next__
# Under this key, the node of each guarded loss has its micro-batch.
LOSS_OF = "trainguard"


class Attachments:
    """Hooks and patches that last until `end`."""

    active = True
    _undo: tuple[Callable[[], object], ...] = ()
    # A backward pass uses these two, and they refer back to it until it has ended.
    _on_success: tuple[Callable[[], object], ...] = ()
    _queued: object = None

    def at_end(self, undo: Callable[[], object]) -> None:
        self._undo += (undo,)

    def end(self, *_: object) -> None:
        self.active, self._queued, self._on_success = False, None, ()
        while self._undo:
            undo, self._undo = self._undo[-1], self._undo[:-1]
            undo()

    def zero_gradients(self, leaves: Iterable[Tensor]) -> None:
        """The real backward pass still runs, so that DDP and GradScaler see what they expect."""
        handles: list[Any] = []
        self.at_end(lambda: [handle.remove() for handle in handles])
        for leaf in leaves:
            if leaf.requires_grad:
                handles.append(leaf.register_hook(self._zero))

    def _zero(self, gradient: Tensor | None) -> Tensor | None:
        # An interrupt can lose a hook's handle, so a hook that is left behind must do nothing.
        return torch.zeros_like(gradient) if self.active and gradient is not None else None


class MicroBatch:
    """What one loss call adds to a step, or one forward pass where no loss is guarded.

    It lives as long as the user's loss, so it refers to no batch's tensors and to no model.
    """

    # The guard zeroed some or all of its gradient, or all because its loss is bad.
    grad_masked: Flag = False
    is_bad = False
    # What a backward pass must do when it gets here.
    prepare: tuple[Callable[[BackwardPass], object], ...] = ()

    def __init__(
        self,
        batches: Sequence[CallBatch],
        order: int,
        statistics: Snapshot,
        function: int | None = None,
    ) -> None:
        # `order` tells which of two ran first, and `statistics` are those from before it.
        self.batches, self.order, self.statistics = batches, order, statistics
        # The key of its loss function. If there is none, nothing has checked the statistics.
        self.function = function


class BackwardPass(Attachments):
    def __init__(self, at_end: Callable[[], object]) -> None:
        self.id, self._undo = backward_id(), (at_end,)
        self.reached: list[MicroBatch] = []

        def queue_last() -> None:
            # DDP writes the averaged gradients in a callback too, and this one must follow it.
            after_backward(self._finish)

        # A backward pass that raises calls no callback, but it frees them, and that ends it here.
        self._queued = weakref.ref(queue_last, self.end)
        after_backward(queue_last)

    def after_success(self, callback: Callable[[], object]) -> None:
        self._on_success += (callback,)

    def _finish(self) -> None:
        callbacks = self._on_success
        self.end()
        for callback in callbacks:
            callback()


class BackwardPasses:
    def __init__(
        self, on_reached: Callable[[MicroBatch, bool], None], at_end: Callable[[], None]
    ) -> None:
        """`on_reached` is called once for each micro-batch, in each pass that reaches it."""
        self._on_reached, self._at_end = on_reached, at_end
        self.latest: BackwardPass | None = None
        # What `backward` was called on, while that call lasts.
        self.roots: Any = ()

    def on_backward(self, tensors: Iterable[Tensor], micro_batch: MicroBatch) -> bool:
        """Returns whether a backward pass can reach any of these tensors.

        Nothing else is attached before then, so a loss that is never used leaves nothing behind.
        """
        is_reachable = False
        for tensor in tensors:
            if tensor.requires_grad:
                tensor.register_hook(partial(self._on_gradient, micro_batch))
                # After `loss /= n`, as in ESPnet, the backward pass of a view goes round its node.
                base = base_of(tensor)
                if base is not None and base.grad_fn is not None and base.numel() == 1:
                    base.register_hook(partial(self._on_gradient, micro_batch))
                is_reachable = True
                if (node := tensor.grad_fn) is not None:
                    node.metadata[LOSS_OF] = micro_batch  # type: ignore[index]
        return is_reachable

    def under_way(self) -> bool:
        """If none is, this ends what an interrupt has left of the last."""
        if self.latest is not None and self.latest.active:
            if in_backward():
                return True
            self.latest.end()
        self.latest = None
        return False

    def end(self) -> None:
        if self.latest is not None and self.latest.active:
            self.latest.end()
        self.latest = None

    @eager
    def _on_gradient(self, micro_batch: MicroBatch, gradient: Tensor) -> None:
        running = self.latest
        if running is None or not running.active or running.id != backward_id():
            if running is not None:
                running.end()
            running = self.latest = BackwardPass(self._at_end)
        if micro_batch not in running.reached:
            running.reached.append(micro_batch)
            self._on_reached(micro_batch, True)
            for prepare in micro_batch.prepare:
                prepare(running)


def leaves_of(losses: Iterable[Tensor], known: Iterable[Tensor]) -> list[Tensor]:
    """All that the losses can train. Reentrant checkpointing hides `known` ones from the graph."""
    found = {id(tensor): tensor for tensor in known if tensor.requires_grad}
    for node in graph_nodes(loss.grad_fn for loss in losses):
        if hasattr(node, "variable"):
            found[id(node.variable)] = node.variable
    return list(found.values())


def runs_own_backward(node: Any) -> bool:
    """Reentrant checkpointing does, in torch and in the libraries that copied it from there."""
    return hasattr(node, "run_function")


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
