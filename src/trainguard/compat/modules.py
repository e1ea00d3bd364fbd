"""The private tables of a module: its children, its buffers and its hooks."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from .versions import TORCH_2


def is_wrapper(kind: type) -> bool:
    wrappers = nn.parallel.DistributedDataParallel, nn.DataParallel
    return issubclass(kind, wrappers) or kind.__name__ == "DeepSpeedEngine"


def unwrap(model: nn.Module) -> nn.Module:
    while True:
        if is_wrapper(type(model)):
            model = model._modules["module"]  # type: ignore[assignment]
        elif "_orig_mod" in model._modules:
            model = model._modules["_orig_mod"]  # type: ignore[assignment]
        else:
            return model


def counts_batches(module: nn.Module) -> bool:
    """Whether it adds to `num_batches_tracked` each time that it updates its statistics."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def swaps_parameters(module: nn.Module) -> bool:
    """As FSDP and ZeRO 3 do. The parameters of FSDP2's root look plain until the backward pass."""
    # DeepSpeed gives each parameter that it shards a number.
    numbered = (hasattr(each, "ds_id") for each in own_parameters(module).values())
    return "_is_fsdp_managed_module" in vars(module) or any(numbered)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def pre_hooks_of(module: nn.Module) -> object:
    return module._forward_pre_hooks


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


class Hooks:
    """Hooks that are cheap to attach again, and that copies of a module leave out."""

    _keys = itertools.count(-1, -1)

    def __init__(self) -> None:
        self._entries: list[tuple[dict[int, Any], int, Any]] = []

    def add(self, module: nn.Module, function: Callable[..., Any], after: bool = False) -> None:
        """`function` takes `(module, args, kwargs)`, and the output too if `after`.

        On torch 1.13 `kwargs` is always empty.
        """
        name = "_forward_hooks" if after else "_forward_pre_hooks"
        # A hook keeps its key for good, because torch.compile recompiles when the keys change.
        key, table = next(self._keys), getattr(module, name)
        entries: list[tuple[Any, Any]]
        if TORCH_2:
            entries = [(table, function), (getattr(module, name + "_with_kwargs"), True)]
        else:
            entries = [(table, lambda m, a, *out: function(m, a, {}, *out))]
        for table, value in entries:
            self._entries.append((table, key, value))
            # This override is never removed. Without the guard's hooks it changes nothing.
            if "__reduce_ex__" in vars(table):
                continue
            table.__reduce_ex__ = functools.partial(_reduce_without_guard, table)
            if TORCH_2:
                # TorchScript finds hooks by `values()` and a call by `items()`, so this hides the
                # guard's hooks from TorchScript alone.
                table.values = functools.partial(_values_without_guard, table)

    def discard(self, modules: Sequence[nn.Module]) -> None:
        """Forget the hooks that run before these modules. They must be detached."""
        names = "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"
        tables = {id(vars(module).get(name)) for module in modules for name in names}
        self._entries = [entry for entry in self._entries if id(entry[0]) not in tables]

    def attach(self) -> None:
        for table, key, value in self._entries:
            table[key] = value

    def detach(self) -> None:
        for table, key, _ in self._entries:
            if key in table:
                del table[key]


def add_load_hook(module: nn.Module, function: Callable[..., None]) -> None:
    """`function` is called after each `load_state_dict`. Only the module refers to it."""
    table: Any = module._load_state_dict_post_hooks
    table[next(Hooks._keys)] = function
    # A reference to itself would keep the table, and so the function, until the next collection.
    proxy: Any = weakref.proxy(table)
    table.__reduce_ex__ = functools.partial(_reduce_without_guard, proxy)


def remove_load_hook(module: nn.Module, function: object) -> None:
    table = module._load_state_dict_post_hooks
    for key in [key for key, value in table.items() if value is function]:
        del table[key]


def _is_guards(key: object) -> bool:
    # torch numbers its hooks from zero upwards.
    return isinstance(key, int) and key < 0


def _values_without_guard(table: dict[Any, Any]) -> list[Any]:
    return [value for key, value in table.items() if not _is_guards(key)]


def _reduce_without_guard(table: dict[Any, Any], protocol: int) -> Any:
    return OrderedDict, (), None, None, (item for item in table.items() if not _is_guards(item[0]))


is_module_table = frozenset(vars(nn.Module())).__contains__


def hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def hook_tables(modules: Iterable[nn.Module], parameters: Iterable[Tensor]) -> list[Any]:
    """That of a parameter is `None` until it has had a hook."""
    names = "_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_post_accumulate_grad_hooks"
    return [getattr(each, name, None) for each in (*modules, *parameters) for name in names]
