"""The commands. Each imports its own libraries, and only when it runs."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import click

from . import __version__
from .incidents.record import GuardError, UsageError
from .incidents.text import printable
from .settings import Limits
from .tools.sources import FLAG

_PATH = click.Path(path_type=Path)
_allow_commands = click.option(
    FLAG, is_flag=True, help="Run the commands, and fetch the URLs, that a manifest holds."
)
_POSITIVE = click.IntRange(min=1)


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
    """Guard an unedited training script, or with -m a module."""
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
@click.option(
    "--columns",
    metavar="audio=NAME,text=NAME,id=NAME",
    help="For a manifest whose columns have other names than the usual ones.",
)
@click.option(
    "--tokens",
    metavar="chars|FILE",
    help="chars, a sentencepiece model, tokens.txt, vocab.json or tokenizer.json.",
)
@click.option(
    "--loss",
    type=click.Choice(["ctc", "rnnt"], case_sensitive=False),
    help="Only CTC needs a frame for each token.  [default: ctc]",
)
@click.option(
    "--prune-range",
    type=click.IntRange(min=0),
    help="That of k2's pruned RNN-T, or 0 for a loss that is not pruned.  [default: 5]",
)
@click.option(
    "--subsampling",
    help="conformer, zipformer, nemo-conformer, fastconformer, wav2vec2 or a number.  [default: 1]",
)
@click.option(
    "--frame-shift",
    type=click.FloatRange(min=0, min_open=True),
    help="Where no features are stored: seconds, or milliseconds if 1 or more.  [default: 0.01]",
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
@click.option(
    "--keep-empty", is_flag=True, help="A line with no transcript is silence, and is good."
)
@click.option("--read-data", is_flag=True, help="Also open the audio and the features.")
@_allow_commands
@click.option("--jobs", "-j", type=_POSITIVE, default=1, help="Processes to use.")
@click.option("--write-clean", type=_PATH, metavar="OUT", help="Write the good lines here.")
@click.option("--json", "as_json", is_flag=True, help="Print one incident a line, as the journal.")
def scan(
    manifests: tuple[Path, ...],
    columns: str | None,
    tokens: str | None,
    loss: str | None,
    prune_range: int | None,
    subsampling: str | None,
    frame_shift: float | None,
    max_unknown: float,
    keep_empty: bool,
    read_data: bool,
    allow_commands: bool,
    jobs: int,
    write_clean: Path | None,
    as_json: bool,
    **limits: Any,
) -> None:
    """Find the bad utterances in manifests.

    It reads those of lhotse, NeMo, WeNet, FunASR, Kaldi, Common Voice, SpeechBrain, Hugging Face
    and LJSpeech. Exits with 0 if they are clean, 1 on findings, and 2 if it could not run.
    """
    from .tools.scan.command import run_scan
    from .tools.scan.options import Options

    if subsampling is not None and tokens is None:
        raise UsageError("--subsampling checks alignability, which needs --tokens too.")
    if prune_range is not None and (loss != "rnnt" or prune_range == 1):
        raise UsageError("--prune-range goes with --loss rnnt, and is 0, or else 2 or more.")
    if frame_shift is not None and frame_shift >= 1:
        frame_shift /= 1000
    options = Options(
        tokens=tokens,
        loss=loss,
        prune_range=prune_range,
        subsampling=subsampling,
        frame_shift=frame_shift,
        max_unknown=max_unknown,
        keep_empty=keep_empty,
        read_data=read_data,
        allow_commands=allow_commands,
        limits=Limits(**limits),
    )
    sys.exit(1 if run_scan(manifests, options, columns, jobs, write_clean, as_json) else 0)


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
    from .tools.report.printing import print_report
    from .tools.report.report import Report
    from .tools.terminal import say

    merged = Report(*run_dirs, cuts=cuts, allow_commands=allow_commands)
    if not as_json:
        print_report(merged)
    if html is not None:
        from .tools.report.page import write_page

        write_page(merged, html)
    if as_json:
        print(json.dumps(merged.as_json()))
    elif html is not None:
        say(f"Wrote {html}.")


@cli.command()
@click.argument("run_dir", type=_PATH)
@click.argument("ids", nargs=-1)
@click.option("--release", is_flag=True, help="Take the IDS that follow out of the quarantine.")
@click.option("--release-all", is_flag=True, help="Take every id out.")
def quarantine(run_dir: Path, ids: tuple[str, ...], release: bool, release_all: bool) -> None:
    """List each quarantined id with its cause and its last sighting, or release some."""
    from .tools import quarantine

    if release != bool(ids) or (release and release_all):
        raise UsageError("To release ids, give either --release ID... or --release-all.")
    if release or release_all:
        quarantine.release(run_dir, None if release_all else ids)
    else:
        quarantine.show(run_dir)


@cli.command()
@click.argument("dump", type=_PATH)
def inspect(dump: Path) -> None:
    """Print the rows of a dumped batch, and mark the bad ones."""
    from .tools.report.inspect import show_dump

    show_dump(dump)
