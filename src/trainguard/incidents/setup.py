"""Digests of what judges an utterance: the models, and the loss functions with their vocabularies.

A verdict such as `unalignable` is about the utterance under one model and one tokenizer. After a
change to either, it proves nothing.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..reach import within_reach
from .evidence import digest_of

# icefall's lexicon is at `graph_compiler.lexicon.word_table._sym2id`.
_DEEPEST = 4
_FEWEST_TOKENS, _MOST_PARTS = 8, 200
# Numbers with such names differ from one start of a run to the next, and judge no utterance.
_PROGRESS = (
    *("epoch", "step", "batch", "iteration", "count", "seen", "flos", "best", "training"),
    *("rank", "world", "process", "port", "seed"),
)


class NoEvidence:
    """An integration's wrapper may lead to the guard, whose counters judge no utterance."""


_PASSED_OVER = (Tensor, nn.Module, str, list, type, ModuleType, NoEvidence)


class Setup:
    def __init__(self) -> None:
        self._models: Callable[[], Sequence[nn.Module]] = tuple
        self._of_models: dict[tuple[int, ...], str] = {}
        self._of_functions: dict[str, str] = {}

    def follow(self, models: Callable[[], Sequence[nn.Module]]) -> None:
        self._models = models

    def note_collate(self, function: Any) -> None:
        """It may tokenize, or number the classes."""
        given = getattr(function, "keywords", {}) if isinstance(function, partial) else {}
        function = function.func if isinstance(function, partial) else function
        self.note_call(function, [given, vars(type(function)).get("__call__")], "collate ")

    def note_call(self, function: Any, arguments: Iterable[Any], kind: str = "") -> None:
        """For a function's first call, before which nothing that it counts has changed."""
        name = kind + getattr(function, "__qualname__", type(function).__name__)
        if name not in self._of_functions:
            seen: set[int] = set()
            parts = [each for root in (function, *arguments) for each in _parts(root, seen)]
            self._of_functions[name] = digest_of(ascii(parts).encode())

    def digests(self) -> dict[str, str]:
        """It lacks what has not been guarded or called yet."""
        models = self._models()
        key = tuple(map(id, models))
        if models and key not in self._of_models:
            seen: set[int] = set()
            parts = [_of_module(module, seen) for model in models for module in model.modules()]
            self._of_models[key] = digest_of(ascii(parts).encode())
        return {**self._of_functions, **({"model": self._of_models[key]} if models else {})}


def _of_module(module: nn.Module, seen: set[int]) -> list[Any]:
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    parts: list[Any] = [() if nn.parameter.is_lazy(each) else tuple(each.shape) for each in own]
    parts += _settings(vars(module))
    for name, value in vars(module).items():
        if not name.startswith("_"):
            parts += _parts(value, seen, _DEEPEST - 2)
    if not type(module).__module__.startswith("torch."):
        methods = (each for each in vars(type(module)).values() if inspect.isfunction(each))
        parts += [part for method in methods for part in _parts(method, seen, 0)]
    return parts


def _parts(value: Any, seen: set[int], depth: int = _DEEPEST) -> Iterator[Any]:
    """The code, the settings and the vocabularies that `value` leads to."""
    if id(value) in seen or isinstance(value, _PASSED_OVER):
        return
    seen.add(id(value))
    inside: Iterable[Any] = ()
    if isinstance(value, FunctionType):
        yield _of_code(value.__code__)
        names = filter(str.isupper, value.__code__.co_names)
        yield from _settings({name: value.__globals__.get(name) for name in names})
        inside = within_reach(value)
    elif hasattr(type(value), "serialized_model_proto"):
        yield digest_of(value.serialized_model_proto())
    elif hasattr(type(value), "get_vocab"):
        inside = [value.get_vocab()]
    elif isinstance(value, dict):
        if _is_vocabulary(value):
            yield digest_of(ascii(sorted(value.items())).encode())
        else:
            yield from _settings(value)
        inside = dict.values(value)
    else:
        yield from _settings(getattr(value, "__dict__", {}))
        inside = getattr(value, "__dict__", {}).values()
    for each in list(islice(inside, _MOST_PARTS if depth else 0)):
        yield from _parts(each, seen, depth - 1)


def _settings(table: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Flags, whole numbers and factors, such as a stride, `subsampling_factor` or `lower`."""
    for name, value in islice(table.items(), _MOST_PARTS):
        if type(name) is str and name[:1] != "_" and not any(word in name for word in _PROGRESS):
            kinds = {int, bool, float} if name.endswith("factor") else {int, bool}
            if set(map(type, value if type(value) is tuple else [value])) <= kinds:
                yield name, value


def _of_code(code: CodeType) -> list[Any]:
    """It holds no line number and no path, so a moved or commented function is the same."""
    plain = [each for each in code.co_consts if isinstance(each, (str, int, float))]
    inner = [_of_code(each) for each in code.co_consts if isinstance(each, CodeType)]
    return [code.co_code, code.co_names, plain, inner]


def _is_vocabulary(table: dict[Any, Any]) -> bool:
    is_typed = all(type(k) is str and type(v) is int for k, v in dict.items(table))
    return is_typed and len(set(table.values())) == len(table) >= _FEWEST_TOKENS
