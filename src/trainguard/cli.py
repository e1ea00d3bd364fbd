"""The commands. Each imports its own libraries, and only when it runs."""

from __future__ import annotations

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

from . import __version__
from .incidents.record import GuardError, Incident, UsageError
from .incidents.text import count, printable
from .settings import Limits
from .tools.sources import FLAG

_PATH = click.Path(path_type=Path)
_allow_commands = click.option(
    FLAG, is_flag=True, help="Run the commands, and fetch the URLs, that a manifest holds."
)
_POSITIVE = click.IntRange(min=1)
_ROWS_FOR_EACH_CODE = 20


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except GuardError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            context.exit(2 if isinstance(error, UsageError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def cli() -> None:
    """Guards PyTorch speech training: before, during and after the run."""
    # A transcript may hold what the terminal's encoding does not.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


@cli.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(arguments: tuple[str, ...]) -> None:
    """Guard an unedited training script that follows icefall's conventions."""
    from .integrations.launcher import command

    command.run(list(arguments))


@cli.command()
@click.option(
    "--digits",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Train on a folder of {digit}_{speaker}_{index}.wav recordings instead.",
)
@click.option("--out", type=_PATH, help="Keep the corpus and the run folder here.")
@click.option("--epochs", type=_POSITIVE, default=20, show_default=True)
def demo(digits: Path | None, out: Path | None, epochs: int) -> None:
    """Train a small Conformer on faulty data, unguarded and then guarded."""
    from .tools.demo.show import run_demo

    run_demo(digits, out, epochs)


@cli.command()
@click.argument("manifests", nargs=-1, required=True, type=_PATH)
@click.option("--tokens", metavar="chars|FILE", help="chars, a sentencepiece model or tokens.txt.")
@click.option(
    "--loss",
    type=click.Choice(["ctc", "rnnt"], case_sensitive=False),
    default="ctc",
    show_default=True,
    help="Only CTC needs a frame for each token.",
)
@click.option("--subsampling", help="conformer, zipformer or a number.  [default: 1]")
@click.option(
    "--frame-shift",
    type=click.FloatRange(min=0, min_open=True),
    default=0.01,
    show_default=True,
    help="For cuts with no stored features: seconds, or milliseconds if 1 or more.",
)
@click.option("--min-frames", type=_POSITIVE, help="As in Limits.  [default: 9]")
@click.option("--max-frames", type=_POSITIVE, help="As in Limits.")
@click.option("--max-tokens", type=_POSITIVE, help="As in Limits.")
@click.option(
    "--max-unknown",
    type=click.FloatRange(0, 1),
    default=0.3,
    show_default=True,
    help="The share of a transcript's tokens that may be unknown.",
)
@click.option("--read-data", is_flag=True, help="Also open the audio and the features.")
@_allow_commands
@click.option("--jobs", "-j", type=_POSITIVE, default=1, help="Processes to use.")
@click.option("--write-clean", type=_PATH, metavar="OUT", help="Write the good cuts here.")
@click.option("--json", "as_json", is_flag=True, help="Print one incident a line, as the journal.")
def scan(
    manifests: tuple[Path, ...],
    tokens: str | None,
    loss: str,
    subsampling: str | None,
    frame_shift: float,
    max_unknown: float,
    read_data: bool,
    allow_commands: bool,
    jobs: int,
    write_clean: Path | None,
    as_json: bool,
    **limits: Any,
) -> None:
    """Find the bad cuts in lhotse cut manifests.

    Exits with 0 if they are clean, 1 on findings, and 2 if it could not run.
    """
    from .incidents.journal import to_line
    from .tools import terminal
    from .tools.scan.cut_checks import Options
    from .tools.scan.scan import Scan, require_other_file

    if subsampling is not None and tokens is None:
        raise UsageError("--subsampling checks alignability, which needs --tokens too.")
    if write_clean is not None:
        require_other_file(write_clean, manifests)
    seconds = frame_shift / 1000 if frame_shift >= 1 else frame_shift
    options = Options(
        tokens,
        subsampling or "1",
        seconds,
        read_data,
        max_unknown,
        Limits(**limits),
        loss,
        allow_commands,
    )
    result = Scan(manifests, options, jobs)
    codes: Counter[str] = Counter()
    shown: list[Incident] = []
    with terminal.progress() as bars:
        task = bars.add_task(
            "Scanning", total=sum(p.stat().st_size for p in manifests if p.exists())
        )
        result.advance = lambda size: bars.advance(task, size)
        for incident in result:
            codes[incident.code] += 1
            if as_json:
                print(to_line(incident))
            elif codes[incident.code] <= _ROWS_FOR_EACH_CODE:
                shown.append(incident)
    if not as_json:
        _show_scan(shown, codes, len(manifests) > 1)
        findings = count(sum(codes.values()), "finding")
        terminal.say(f"{count(result.cuts, 'cut')} scanned: {findings}, {result.bad} to leave out.")
    if result.unread:
        unread = f"The data of {count(result.unread, 'cut')} was not read, since that would run a"
        click.echo(f"{unread} command or fetch a URL. If you trust them, add {FLAG}.", err=True)
    if write_clean is not None:
        result.write_clean(write_clean)
        if not as_json:
            terminal.say(f"Wrote the others to {write_clean}.")
    sys.exit(1 if codes else 0)


def _show_scan(shown: list[Incident], codes: Counter[str], many_files: bool) -> None:
    from .tools.terminal import say, show_table

    if not shown:
        return
    rows = [
        (
            f"{i.details['manifest']}:{i.details['line']}" if many_files else i.details["line"],
            i.code,
            i.details["found"],
        )
        for i in shown
    ]
    show_table("Findings", ("line", "code", "found"), rows)
    if len(shown) < sum(codes.values()):
        say(f"These are the first {_ROWS_FOR_EACH_CODE} of each code. --json prints them all.")
    fixes = {incident.code: incident.details["fix"] for incident in shown}
    show_table(
        "Totals", ("code", "count", "fix"), [(c, n, fixes[c]) for c, n in codes.most_common()]
    )


@cli.command()
@click.argument("run_dirs", nargs=-1, required=True, type=_PATH)
@click.option("--html", type=_PATH, metavar="FILE", help="Also write one self-contained page.")
@click.option(
    "--cuts",
    multiple=True,
    type=_PATH,
    metavar="MANIFEST",
    help="For the suspects' texts and audio.",
)
@_allow_commands
@click.option("--json", "as_json", is_flag=True, help="Print everything as one JSON object.")
def report(
    run_dirs: tuple[Path, ...],
    html: Path | None,
    cuts: tuple[Path, ...],
    allow_commands: bool,
    as_json: bool,
) -> None:
    """Summarise what the guard did in a run, over all ranks. Each node may have a folder."""
    from .tools.report.report import Report
    from .tools.terminal import say

    merged = Report(*run_dirs, cuts=cuts, allow_commands=allow_commands)
    if not as_json:
        merged.show()
    if html is not None:
        from .tools.report.page import write_page

        write_page(merged, html)
    if as_json:
        print(json.dumps(merged.as_json()))
    elif html is not None:
        say(f"Wrote {html}.")


@cli.command()
@click.argument("dump", type=_PATH)
def inspect(dump: Path) -> None:
    """Print the rows of a dumped batch, and mark the bad ones."""
    from .tools.report.inspect import show_dump

    show_dump(dump)
