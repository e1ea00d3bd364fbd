"""Runs the script as `python` would: its `__main__`, arguments, exit status and errors."""

from __future__ import annotations

import importlib.util
import sys
import types

from . import script, tracebacks
from .options import parse

# The functions that are running belong to the first `__main__`, so it must not be freed.
_replaced: list[types.ModuleType] = []


def run(arguments: list[str]) -> None:
    options, sys.argv = parse(arguments)
    options.pass_on()
    main = types.ModuleType("__main__")
    # multiprocessing imports the module that `__spec__` names in each process that it spawns.
    main.__spec__ = importlib.util.find_spec(f"{__package__}.child")
    _replaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    try:
        script.run(options, vars(main), is_first=True)
    except BaseException:
        # The error goes on to Python, which alone can exit as it does after Ctrl-C.
        tracebacks.hide_launcher()
        raise
