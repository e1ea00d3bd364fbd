"""Compiles the script with a call after each top-level statement, which wraps its functions."""

from __future__ import annotations

import ast
import builtins
import importlib.util
import os
import symtable
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from .functions import Functions
from .options import LOOP, LOSS, Options, stop

_HOOK = "__trainguard__"


def run(options: Options, namespace: dict[str, Any], is_first: bool) -> None:
    code = _compile(options)
    # Python puts the folder of what it was started with first, unless it is told not to.
    if namespace["__name__"] == "__main__" and not (
        getattr(sys.flags, "safe_path", 0) or sys.flags.isolated
    ):
        sys.path[0] = os.path.dirname(os.path.realpath(options.path))
    functions = Functions(options, namespace)
    namespace.update(
        {_HOOK: functions.wrap_new},
        __file__=options.path,
        __doc__=None,
        __package__=None,
        __cached__=None,
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", options.path),
    )
    exec(code, namespace)
    # A script that starts other processes leaves the training to them.
    if is_first and not any(name.startswith("multiprocessing.popen_") for name in sys.modules):
        functions.require_use()


def run_again(namespace: dict[str, Any]) -> None:
    options = Options.inherited()
    sys.argv[0] = options.script
    run(options, namespace, is_first=False)


def _compile(options: Options) -> CodeType:
    try:
        with open(options.path, "rb") as file:
            source = file.read()
    except OSError as error:
        stop(f"cannot open {options.script}: {error.strerror}. Give the path of a Python file.")
    module = ast.parse(source, options.path)
    _require_functions(module, importlib.util.decode_source(source), options)
    statements, module.body = module.body, []
    for statement in statements:
        module.body.append(statement)
        # Nothing may stand between the docstring and an import from `__future__`.
        is_future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
        if not is_future and not isinstance(statement, ast.Expr):
            call = ast.Expr(ast.Call(ast.Name(_HOOK, ast.Load()), [], []))
            module.body.append(ast.copy_location(call, statement))
    return compile(ast.fix_missing_locations(module), options.path, "exec", dont_inherit=True)


def _require_functions(module: ast.Module, source: str, options: Options) -> None:
    if any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(module)):
        return
    symbols = symtable.symtable(source, options.path, "exec").get_symbols()
    names = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    for loss in options.losses:
        if loss.partition(".")[0] not in names:
            stop(f"--loss {loss}: {options.script} has no such name at its top level.")
    if options.exclude_quarantined and LOOP not in names:
        stop(f"--exclude-quarantined needs the loaders, and {options.script} has no {LOOP}.")
    if not options.losses and names.isdisjoint((LOOP, LOSS)):
        stop(
            f"{options.script} has neither {LOOP} nor {LOSS}, so nothing would be guarded. Name "
            "its loss function with --loss, or add the lines from the README to the script."
        )
