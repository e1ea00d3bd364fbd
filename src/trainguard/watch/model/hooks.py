"""Chooses which modules of a model get a shape check, and attaches the checks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ...compat.compiling import is_compiling
from ...compat.modules import Hooks, pre_hooks_of
from ...incidents.findings import Finding
from ...incidents.log import Log
from ...incidents.text import describe_module
from . import attention
from .repeats import Repeats
from .shapes import Declaration

Check = Callable[..., "str | None"]


class ShapeHooks:
    def __init__(
        self,
        model: nn.Module,
        declared: Mapping[str, list[Declaration]],
        log: Log,
        batch_size: Callable[[], int],
        report: Callable[[Finding], None],
        learns: bool,
    ) -> None:
        """With `learns`, `after_call` must follow each loss call, when the hooks are detached."""
        self._learns = learns
        self._log, self._batch_size, self._report = log, batch_size, report
        self._plain = Hooks()
        # Any hook inside torch's encoder layer turns its fast path off, and that changes the
        # numbers in evaluation. So those hooks are there only while the layer is in training.
        self._in_layers: dict[str, tuple[dict[str, Any], Hooks]] = {}
        self._repeats = Repeats()
        # The modules whose checks the user has not asked for by name.
        self._optional: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        # Which modules are checked. Each goes by the `id` of its table of hooks, kept alive here.
        self.places: list[tuple[str, int]] = []
        self._tables: list[object] = []
        signatures: dict[object, list[str]] = {}
        layer = None
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            if layer is not None and layer and not name.startswith(layer + "."):
                layer = None
            if layer is None and isinstance(module, nn.TransformerEncoderLayer):
                layer = name
                self._in_layers[name] = (vars(module), Hooks())
                self._in_layers[name][1].add(module, self._leave(name))
            kind = vars(module).get("forward", type(module))
            if kind not in signatures:
                signatures[kind] = attention.parameter_names(module)
            hooks = self._plain if layer is None else self._in_layers[layer][1]
            for check, after in self._checks(module, signatures[kind], declared.get(name, [])):
                hooks.add(module, self._hook(name, check), after)
                self._tables.append(pre_hooks_of(module))
                self.places.append((name, id(self._tables[-1])))
                if name not in declared:
                    self._optional[name] = module

    def attach(self) -> None:
        self._plain.attach()
        if self._in_layers:
            self.attach_in_layers()

    def attach_in_layers(self) -> None:
        for attributes, hooks in self._in_layers.values():
            if attributes["training"]:
                hooks.attach()

    def detach(self) -> None:
        self._plain.detach()
        for _, hooks in self._in_layers.values():
            hooks.detach()

    def after_call(self) -> None:
        """A hook makes torch take a slower way into its module, so those that repeat come off."""
        names = self._repeats.is_learning and self._repeats.end_call()
        if names:
            modules = [module for name, module in self._optional.items() if name in names]
            for hooks in (self._plain, *(hooks for _, hooks in self._in_layers.values())):
                hooks.discard(
                    [each for each in modules if not isinstance(each, nn.TransformerEncoderLayer)]
                )

    def _leave(self, layer: str) -> Callable[..., None]:
        def leave_in_evaluation(module: nn.Module, args: Any, kwargs: Any = None) -> None:
            if not is_compiling() and not module.training:
                self._in_layers[layer][1].detach()

        return leave_in_evaluation

    def _checks(
        self, module: nn.Module, names: list[str], declared: list[Declaration]
    ) -> list[tuple[Check, bool]]:
        """The checks of one module, each with whether it runs after the module."""
        masks = [each for each in names if attention.is_padding_mask(each)]
        position = names.index(masks[0]) if len(masks) == 1 else 0

        def torch_attention(module: nn.Module, args: Any, kwargs: Any) -> str | None:
            return attention.check_attention(module, *args[:8], **kwargs)

        def padding_masks(module: nn.Module, args: Any, kwargs: Any) -> str | None:
            # Naming the arguments is slow, so the usual call is checked by their positions.
            if position and args:
                mask = args[position] if position < len(args) else kwargs.get(masks[0])
                if mask is None or attention.plainly_fits(args[0], mask):
                    return None
            arguments = attention.by_name(names, args, kwargs)
            return attention.check_padding_masks(arguments, masks, self._batch_size())

        def declarations(module: nn.Module, args: Any, kwargs: Any, *output: Any) -> str | None:
            arguments = attention.by_name(names, args, kwargs)
            return next(filter(None, (each.check(arguments, *output) for each in declared)), None)

        checks: list[tuple[Check, bool]] = []
        if declared:
            checks += [(declarations, False), (declarations, True)]
        if attention.is_torch_attention(module):
            checks.append((torch_attention, False))
        elif masks:
            checks.append((padding_masks, False))
        return checks

    def _hook(self, name: str, check: Check) -> Callable[..., None]:
        def hook(module: nn.Module, args: Any, kwargs: Any = None, *output: Any) -> None:
            # torch passes no `kwargs` to a hook that was removed after the call had begun.
            if is_compiling() or kwargs is None:
                return
            try:
                problem = check(module, args, kwargs, *output)
                if self._learns and self._repeats.is_learning and module.training:
                    self._repeats.note(name, module, args, kwargs)
            except Exception as error:
                self._log.trouble(f"check the shapes of {describe_module(name)}", error)
                return
            if problem is not None:
                found = f"in {describe_module(name)} ({type(module).__name__}), {problem}."
                self._report(Finding("shape-mismatch", found, "raised", module=name))

        return hook
