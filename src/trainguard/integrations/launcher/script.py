"""Compiles the script with a call after each top-level statement, which wraps its functions."""

from __future__ import annotations

import ast
import builtins
import importlib.util
import os
import symtable
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any

from . import trainers, unguarded
from .functions import Functions
from .options import LOOP, LOSS, Options, stop

_HOOK = "__trainguard__"


def run(options: Options, namespace: dict[str, Any], is_first: bool) -> None:
    trainers.watch()
    # Python puts the folder of what it was started with first, unless it is told not to.
    if namespace["__name__"] == "__main__" and not (
        getattr(sys.flags, "safe_path", 0) or sys.flags.isolated
    ):
        sys.path[0] = (
            os.path.dirname(os.path.realpath(options.path)) if options.path else os.getcwd()
        )
    if options.path is None:
        path, package = _find_module(options.script)
        # A relative import warns unless `__spec__` agrees with `__package__`.
        namespace["__spec__"] = _ChildSpec(namespace["__spec__"], package)
    else:
        path, package = options.path, None
    sys.argv[0] = options.script if options.path else path
    module, has_functions = _parse(path, options)
    unguarded.check_at_first_backward(options, has_functions)
    namespace.update(
        {_HOOK: Functions(options, namespace).wrap_new},
        __file__=path,
        __doc__=None,
        __package__=package,
        __cached__=None,
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", path),
    )
    exec(_compile(module, path), namespace)
    if is_first:
        unguarded.check_at_end(options)


def run_again(namespace: dict[str, Any]) -> None:
    run(Options.inherited(), namespace, is_first=False)


class _ChildSpec(ModuleSpec):
    """It names the launcher's module to whatever starts a process, and the script's package."""

    def __init__(self, child: ModuleSpec, package: str) -> None:
        super().__init__(child.name, child.loader, origin=child.origin)
        self._package = package

    @property
    def parent(self) -> str:
        return self._package


def _find_module(name: str) -> tuple[str, str]:
    """The file that `python -m` would run, and its package."""
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except ModuleNotFoundError as error:
        # A package on the way may lack a library of its own, and that is the script's error.
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None or not str(spec.origin).endswith(".py"):
        stop(f"found no module {name} to run. Give -m a name that python -m takes.")
    return str(spec.origin), spec.parent or ""


def _parse(path: str, options: Options) -> tuple[ast.Module, bool]:
    """Also says whether the script may have a function to guard."""
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        stop(f"cannot open {options.script}: {error.strerror}. Give the path of a Python file.")
    module = ast.parse(source, path)
    if any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(module)):
        return module, True
    symbols = symtable.symtable(importlib.util.decode_source(source), path, "exec").get_symbols()
    names = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    for loss in options.losses:
        if loss.partition(".")[0] not in names:
            stop(f"--loss {loss}: {options.script} has no such name at its top level.")
    return module, bool(options.losses) or not names.isdisjoint((LOOP, LOSS))


def _compile(module: ast.Module, path: str) -> CodeType:
    statements, module.body = module.body, []
    for statement in statements:
        module.body.append(statement)
        # Nothing may stand between the docstring and an import from `__future__`.
        is_future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
        if not is_future and not isinstance(statement, ast.Expr):
            call = ast.Expr(ast.Call(ast.Name(_HOOK, ast.Load()), [], []))
            module.body.append(ast.copy_location(call, statement))
    return compile(ast.fix_missing_locations(module), path, "exec", dont_inherit=True)
