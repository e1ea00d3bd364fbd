"""Says so if nothing is guarded: at the script's first backward pass, and else at its end."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

from . import trainers
from .imports import after_import
from .options import LIBRARIES, LOOP, LOSS, Options, stop

_FIX = (
    "Name its loss function with --loss, or add the lines from the README and run it with python."
)
_has_trained = False


def check_at_first_backward(options: Options, has_functions: bool) -> None:
    def stand_in(torch: ModuleType) -> None:
        plain = torch.autograd.backward

        @functools.wraps(plain)
        def backward(*args: Any, **kwargs: Any) -> Any:
            global _has_trained
            if torch.autograd.backward is backward:
                torch.autograd.backward = plain
            if not (_has_trained or _has_begun()):
                # A script that has something to guard may be measuring a gradient before that.
                if not (has_functions or trainers.are_imported()):
                    stop(f"{options.script} trains without {_needs(options)}. {_FIX}")
                print(
                    f"trainguard run: nothing is guarded so far. {options.script} has begun a "
                    f"backward pass without {_needs(options)}. If that is its training: {_FIX}",
                    file=sys.stderr,
                    flush=True,
                )
            _has_trained = True
            return plain(*args, **kwargs)

        torch.autograd.backward = backward

    after_import("torch", stand_in)


def check_at_end(options: Options) -> None:
    # A script that starts other processes leaves the training to them.
    if _has_begun() or any(name.startswith("multiprocessing.popen_") for name in sys.modules):
        return
    found = f"{options.script} ended without {_needs(options)}, so nothing was guarded."
    # A trainer's script has other stages too, such as ESPnet's `--collect_stats`.
    if _has_trained or not trainers.are_imported():
        stop(found)
    print(f"trainguard run: {found}", file=sys.stderr, flush=True)


def _needs(options: Options) -> str:
    names = " or ".join([*(options.losses or [LOSS]), LOOP])
    return f"calling {names}, or starting a {LIBRARIES} trainer"


def _has_begun() -> bool:
    # Importing that module would import torch.
    run = sys.modules.get(f"{__package__}.run")
    return run is not None and run.this_run().has_begun
