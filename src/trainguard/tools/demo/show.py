"""Runs the demo and tells its story."""

from __future__ import annotations

import logging
import shlex
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ...guard import Guard
from ...incidents.log import logger
from ...incidents.record import Incident, UsageError
from ...incidents.suspects import judge
from ...incidents.text import some
from ..terminal import progress, say, show_table
from . import corpus
from .training import Outcome, train


def run_demo(digits: Path | None, out: Path | None, epochs: int) -> None:
    if out is not None and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"--out {out} is not empty. Give a new folder, or remove that one.")
    incidents: list[Incident] = []
    with ExitStack() as stack:
        folder = out.absolute() if out else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # The incidents are shown together at the end, not across the progress bar.
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        bars = stack.enter_context(progress())
        reading = partial(bars.advance, bars.add_task("Features", total=1))
        if digits is None:
            training, held_out = corpus.generate(folder, advance=reading)
        else:
            training, held_out = corpus.digits(digits, folder, reading)
        plain = train(
            training,
            held_out,
            epochs,
            None,
            partial(bars.advance, bars.add_task("Unguarded", total=1)),
        )
        guard = stack.enter_context(Guard(run_dir=folder / "run", on_incident=incidents.append))
        guarded = train(
            training,
            held_out,
            epochs,
            guard,
            partial(bars.advance, bars.add_task("Guarded", total=1)),
        )
        verdict = judge([folder / "run"])

    what = "recordings of spoken digits" if digits else "generated recordings, with faults in them"
    say(f"{len(training) + len(held_out)} {what}: {len(held_out)} held out, {epochs} epochs.")
    say("")
    _tell("Unguarded", plain)
    _tell("Guarded", guarded)
    _show_incidents(incidents)
    texts = {cut.id: cut.supervisions[0].text for cut in training}
    worst = some(f'{each.id} ("{texts[each.id]}")' for each in verdict.suspects)
    say(verdict.why_not or f"Transcripts that are probably wrong: {worst or 'none'}.")
    say(str(guard.summary()).splitlines()[-1])
    if out is not None:
        manifest = out / "cuts.jsonl.gz"
        paths = shlex.join([str(out / "run"), "--cuts", str(manifest)])
        say(f"Next: trainguard report {paths} --html report.html")


def _tell(name: str, outcome: Outcome) -> None:
    story = outcome.broke or f"{outcome.steps} steps, and the weights are finite"
    say(f"{name}: {story}.", "bold red" if outcome.broke else "bold green")
    if outcome.word_error_rate is not None:
        say(f"Held-out word error rate: {outcome.word_error_rate:.1%}")
    say("")


def _show_incidents(incidents: list[Incident]) -> None:
    kinds: dict[tuple[str, str], list[Incident]] = {}
    for incident in incidents:
        kinds.setdefault((incident.code, incident.action), []).append(incident)
    rows = []
    for (code, action), same in kinds.items():
        ids = sorted({name for incident in same for name in incident.ids})
        rows.append((code, action, len(ids), some(ids, 4)))
    if rows:
        show_table("What the guard did", ("code", "action", "cuts", "ids"), rows)
        say("The first of each kind, as the log has it", "bold")
    for same in kinds.values():
        say(same[0].message)
    say("")
