"""The options of `trainguard run`, and how they reach the processes that a script starts."""

from __future__ import annotations

import argparse
import json
import os
import sys
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

LOOP, LOSS = "train_one_epoch", "compute_loss"
LIBRARIES = "Hugging Face, Lightning, NeMo, SpeechBrain or ESPnet"
_VARIABLE = "_TRAINGUARD_RUN"


@dataclass(frozen=True)
class Options:
    # As the user typed it, and absolute. A module that was named with -m has no path yet.
    script: str
    path: str | None
    run_dir: str | None
    mode: str | None
    overrides: dict[str, str]
    limits: dict[str, Any]
    exclude_quarantined: bool
    # The names that were given with --loss.
    losses: list[str]

    def pass_on(self) -> None:
        os.environ[_VARIABLE] = json.dumps(asdict(self))

    @classmethod
    def inherited(cls) -> Options:
        return cls(**json.loads(os.environ[_VARIABLE]))


def parse(arguments: list[str]) -> tuple[Options, list[str]]:
    """Also returns the script's own `sys.argv`."""
    parser = argparse.ArgumentParser(
        "trainguard run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]",
        description=f"Guard an unedited training script. It may start a {LIBRARIES} trainer, or "
        f"define {LOOP} or {LOSS}.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--run-dir", metavar="DIR", help="by default, trainguard in the script's output folder")
    add("--mode", help="repair (the default), skip, log, strict or off")
    add("--override", metavar="CODE=MODE", type=_pair, action="append", help="a mode for one code")
    add("--limit", metavar="NAME=VALUE", type=_limit, action="append", help="a field of Limits")
    add("--exclude-quarantined", action="store_true", help="leave out what is still at fault")
    add("--loss", metavar="NAME", action="append", help=f"the function to guard, if not {LOSS}")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("command", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER)
    given = parser.parse_args(arguments)
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not command:
        parser.error("give the training script, as in: trainguard run zipformer/train.py")
    options = Options(
        command[0],
        None if given.is_module else os.path.join(os.getcwd(), command[0]),
        given.run_dir and os.path.abspath(os.path.expanduser(given.run_dir)),
        given.mode,
        dict(given.override or ()),
        dict(given.limit or ()),
        given.exclude_quarantined,
        given.loss or [],
    )
    return options, command


def stop(why: object) -> NoReturn:
    print(f"trainguard run: {why}", file=sys.stderr)
    sys.exit(2)


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"{text!r} needs a name, an equals sign and a value")
    return name.strip(), value.strip()


def _limit(text: str) -> tuple[str, float | None]:
    name, value = _pair(text)
    try:
        number = None if value.lower() == "none" else float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{value!r} is no number") from None
    return name.replace("-", "_"), int(
        number
    ) if number is not None and number.is_integer() else number
