"""Undoes whatever a forward pass does to its models."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from .. import compat


class ModelState:
    """Every buffer, and every plain attribute: some modules count their calls."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        modules = {id(module): module for model in models for module in model.modules()}.values()
        self._attributes = [(vars(module), dict(vars(module))) for module in modules]
        self._buffers = [
            (buffers, name, buffer, buffer.detach().clone())
            for buffers in map(compat.buffers_of, modules)
            for name, buffer in buffers.items()
            if buffer is not None and not isinstance(buffer, nn.UninitializedBuffer)
        ]

    def restore(self) -> None:
        for attributes, saved in self._attributes:
            for name in attributes.keys() - saved.keys():
                del attributes[name]
            attributes.update(saved)
        for buffers, name, buffer, content in self._buffers:
            buffers[name] = buffer
            if buffer.shape == content.shape:
                # Through `.data`, since a graph that is still to run backward may hold the buffer.
                buffer.data.copy_(content)
            else:
                buffer.data = content.clone()
