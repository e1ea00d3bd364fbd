"""Undoes whatever a forward pass does to its models."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.modules import buffers_of, unwrap
from ..effects.kinds import LARGEST
from ..watch.model.candidates import is_plain


class ModelState:
    """Every buffer, and every plain attribute: some modules count their calls."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self.models: list[nn.Module] = []
        self._attributes: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._buffers: dict[tuple[int, str], tuple[dict[str, Any], str, Tensor, Tensor]] = {}
        self._empty: list[tuple[dict[str, Any], str]] = []
        # DDP's own attributes follow its collectives, which cannot be undone.
        for model in dict.fromkeys(map(unwrap, models)):
            self.save(model)

    def save(self, model: nn.Module) -> None:
        """Take the state that this model has now as the one to go back to."""
        self.models += [] if model in self.models else [model]
        for module in model.modules():
            self._attributes[id(module)] = vars(module), dict(vars(module))
            for name, buffer in (buffers := buffers_of(module)).items():
                if buffer is None:
                    self._empty.append((buffers, name))
                elif not isinstance(buffer, nn.UninitializedBuffer):
                    self._buffers[id(module), name] = buffers, name, buffer, buffer.detach().clone()

    def lend_copies(self) -> None:
        """Until `restore`. A write in place would make a graph that holds the buffer raise."""
        copies: dict[int, Tensor] = {}
        for buffers, name, buffer, _ in self._buffers.values():
            if is_plain(buffer) and buffer.numel() <= LARGEST and buffers[name] is buffer:
                buffers[name] = copies.setdefault(id(buffer), buffer.clone())

    def restore(self, with_buffers: bool = True) -> None:
        for attributes, saved in self._attributes.values():
            for name in attributes.keys() - saved.keys():
                del attributes[name]
            attributes.update(saved)
        for buffers, name in self._empty:
            buffers[name] = None
        for buffers, name, buffer, content in self._buffers.values() if with_buffers else ():
            buffers[name] = buffer
            if buffer.shape != content.shape:
                buffer.data = content.clone()
            elif not _is_expanded(buffer):
                # Through `.data`, since a graph that is still to run backward may hold the buffer.
                buffer.data.copy_(content)


def _is_expanded(buffer: Tensor) -> bool:
    """Its values share their memory, so torch lets nobody write to it."""
    steps = buffer.stride() if buffer.layout == torch.strided else ()
    return any(size > 1 and not step for size, step in zip(buffer.shape, steps))
