"""Finishes a backward pass that ran out of memory.

It cannot start over, since some parameters have their gradient, and DDP may have sent it to the
other ranks. So the function is run again, and only the other parameters are given theirs.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat.autograd import free_saved_tensors
from ...failures import is_fatal, is_out_of_memory
from ...incidents.findings import Finding
from ...incidents.text import describe_error
from ...parallel import collectives, ddp
from ...randomness import RandomState
from ...watch.loss.call import Call
from ...watch.step.passes import graph_nodes
from ..rerun import CannotRetry, require_repeatable, trial
from . import memory

# These functions run a backward pass of their own, to parameters that are not in the graph.
_HIDES_PARAMETERS = re.compile("checkpoint|reversible", re.IGNORECASE)
_PARTLY = " The layers that backward had passed by then keep their gradient from all rows."


class LastCall:
    """The latest training call, until its backward pass. It holds no part of its graph."""

    def __init__(self, call: Call, losses: Sequence[Tensor], skipped: bool) -> None:
        self.call, self.skipped = call, skipped
        self.ddp_models = call.ddp_passes.models if call.ddp_passes else []
        # Under this key, a loss's node in the graph says which of its outputs is which loss.
        self.key = object()
        for index, loss in enumerate(losses):
            if loss.grad_fn is not None:
                metadata: Any = loss.grad_fn.metadata
                metadata.setdefault(self.key, {})[loss.output_nr] = index

    def is_loss(self, node: Any) -> bool:
        return node is not None and self.key in node.metadata


class _Seeds:
    """The gradient that reaches each loss from outside: the loss scale, and the user's weights."""

    def __init__(self, last: LastCall, roots: Sequence[Tensor], given: Sequence[Any]) -> None:
        self._key = last.key
        self.values: dict[int | None, Tensor] = {}
        # How many of the operations that feed a loss have not run backward yet.
        self.missing = 0
        self.handles = []
        for root, gradient in zip(roots, given):
            if last.is_loss(root.grad_fn):
                self._add(
                    root.grad_fn,
                    root.output_nr,
                    torch.ones_like(root) if gradient is None else gradient,
                )
        outer = list(graph_nodes((root.grad_fn for root in roots), last.is_loss))
        self.has_other_parts = any(hasattr(node, "variable") for node in outer)
        for node in outer:
            if not last.is_loss(node) and any(
                last.is_loss(each) for each, _ in node.next_functions
            ):
                self.missing += 1
                self.handles.append(node.register_hook(partial(self._note, node.next_functions)))

    def _note(self, edges: Any, gradients: Sequence[Tensor | None], received: object) -> None:
        self.missing -= 1
        for (node, output), gradient in zip(edges, gradients):
            if gradient is not None and node is not None and self._key in node.metadata:
                self._add(node, output, gradient)

    def _add(self, node: Any, output: int, gradient: Tensor) -> None:
        index = node.metadata[self._key].get(output)
        self.values[index] = self.values.get(index, 0) + gradient.detach()


class BackwardRetry:
    """Make it before the backward pass, and `close` it after."""

    def __init__(
        self,
        last: LastCall,
        roots: Sequence[Tensor],
        gradients: Sequence[Any],
        backward: Callable[..., None],
    ) -> None:
        self._last, self._backward = last, backward
        # Some layers, such as zipformer's, draw random numbers in their backward pass.
        self._devices = list(dict.fromkeys(root.device for root in roots))
        self._random_state = RandomState.capture(self._devices)
        self._roots = [root.grad_fn for root in roots]
        self._seeds = _Seeds(last, roots, gradients)
        # The leaves that have no gradient from this pass yet.
        self._unreached: dict[int, Tensor] = {}
        self._handles = self._seeds.handles
        for node in graph_nodes(self._roots):
            if hasattr(node, "variable"):
                key = id(node.variable)
                self._unreached[key] = node.variable
                self._handles.append(node.register_hook(partial(_reached, self._unreached, key)))
        self._owing = [each for each in last.ddp_models if ddp.owes_first_reduction(each)]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def require_safe(self) -> None:
        require_repeatable(self._last.call)
        if self._seeds.has_other_parts or None in self._seeds.values:
            raise CannotRetry("the loss has a part that the function's last call did not return")
        if self._seeds.missing or not self._seeds.values:
            raise CannotRetry("backward had not reached every loss")
        if any(_HIDES_PARAMETERS.search(node.name()) for node in graph_nodes(self._roots)):
            raise CannotRetry("reentrant checkpointing hides which parameters have their gradient")
        self._require_open_reduction()

    def finish(self, finding: Finding, advice: str) -> None:
        last = self._last
        for node in graph_nodes(self._roots):
            free_saved_tensors(node)
        rows = () if last.skipped else self._recompute(finding)
        # DDP waits for every parameter, so one that got nothing the second time is given zeros.
        rest = list(self._unreached.values())
        if rest:
            self._backward(rest, [each.new_zeros(()).expand_as(each) for each in rest])
        for model in self._owing:
            ddp.do_first_reduction(model)
        memory.report_repair(last.call, finding, rows, advice, _PARTLY)

    def _require_open_reduction(self) -> None:
        for model in self._last.ddp_models:
            if not any(id(parameter) in self._unreached for parameter in model.parameters()):
                raise CannotRetry("it came after the last parameter, where DDP cannot resume")

    def _recompute(self, finding: Finding) -> tuple[int, ...]:
        """Returns the rows that had to be dropped."""
        for smaller, rows in memory.smaller_calls(self._last.call, finding, may_drop=True):
            self._require_open_reduction()
            if not self._unreached or self._fits(smaller):
                return rows
        raise CannotRetry("even the least that it could run did not fit")

    def _fits(self, call: Call) -> bool:
        indexes: list[Any] = list(self._seeds.values)
        seeds = list(self._seeds.values.values())
        try:
            # torch keeps the gradients of a failed pass in its queue until the next one.
            with torch.enable_grad():
                self._backward(seeds[0].new_zeros((), requires_grad=True).exp())
            with trial(call, memory.activations_on_host()) as losses:
                self._random_state.restore()
                with collectives.refused(also_native=False):
                    ends = [losses[index] for index in indexes]
                    self._backward(ends, seeds, inputs=list(self._unreached.values()))
                # This backward pass takes the place of the first, so what it draws counts.
                drawn = RandomState.capture(self._devices)
            drawn.restore()
        except collectives.CollectiveRefused:
            why = "running it again would issue a collective, which no other rank would match"
        except Exception as error:
            if is_out_of_memory(error):
                return False
            if is_fatal(error):
                raise
            why = f"the next attempt raised {describe_error(error)}"
        else:
            return True
        raise CannotRetry(why)


def _reached(unreached: dict[int, Tensor], key: int, *gradients: object) -> None:
    unreached.pop(key, None)
