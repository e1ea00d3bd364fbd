"""The `trainguard` command. Its libraries are extras, so a missing one gets a plain message."""

from __future__ import annotations

import sys

_EXTRAS = {
    **dict.fromkeys(("click", "rich", "jinja2", "matplotlib"), "cli"),
    **dict.fromkeys(("lhotse", "urllib3", "sentencepiece"), "scan"),
    "torchaudio": "demo",
}


def main() -> None:
    # This one command must work in a training environment that has none of the extras.
    if sys.argv[1:2] == ["run"]:
        from .integrations.launcher.command import run

        return run(sys.argv[2:])
    try:
        from .cli import cli

        cli(prog_name="trainguard")
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in _EXTRAS:
            raise
        extra = next((name for name in ("demo", "scan") if name in sys.argv[1:2]), _EXTRAS[missing])
        print(
            f"Error: this command needs {missing}. Install trainguard with its [{extra}] extra.",
            file=sys.stderr,
        )
        sys.exit(2)


if __name__ == "__main__":
    main()
