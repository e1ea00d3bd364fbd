"""The report as it is printed on a terminal."""

from __future__ import annotations

from ...incidents.text import some
from ..terminal import say, show_table
from .report import MOST_LISTED, Report


def print_report(report: Report) -> None:
    say(f"{some(report.run_dirs)}: {report.headline}", "bold")
    if report.about_latest:
        say(report.about_latest)
    for warning in report.warnings[:5]:
        say(warning, "yellow")
    if report.stops.are_telling:
        say("")
        show_table("Where each rank stopped", ("rank", "state", "last seen"), report.stops.rows)
        say(report.stops.verdict)
    if report.incidents:
        _show_incidents(report)
    if report.learning:
        say("")
        say(report.about_learning)
    if report.has_scores:
        say("")
        say(report.about_suspects, "bold")
    if report.shown_suspects:
        _show_suspects(report)


def _show_suspects(report: Report) -> None:
    rows = [(each.id, f"{each.score:.2f}", each.visits) for each in report.shown_suspects]
    title = "The worst suspects" if report.suspects else "The highest scores"
    if report.listening is None:
        show_table(title, ("id", "score", "visits"), rows)
        every = " --json lists them all." if report.suspects else ""
        say(f"To listen to them, add --cuts MANIFEST --html FILE.{every}")
    else:
        with_texts = [(*row, report.listening.text_of(row[0]) or "") for row in rows]
        show_table(title, ("id", "score", "visits", "transcript"), with_texts)
    for line in report.about_gatherings:
        say(line)


def _show_incidents(report: Report) -> None:
    say("")
    causes = [(c.code, c.lost, c.done, c.first[1], c.last[1], c.fix) for c in report.causes]
    show_table(
        "What was lost, and why", ("code", "lost", "incidents", "first", "last", "fix"), causes
    )
    files = [(file, now, len(ids), some(ids, 3)) for file, now, ids in report.files[:MOST_LISTED]]
    if files:
        show_table("Files that failed to load", ("file", "now", "utterances", "ids"), files)
    worst = [(r.name, r.incidents, ", ".join(r.codes), some(r.cuts, 3)) for r in report.worst]
    if worst:
        show_table("The worst recordings", ("recording", "incidents", "codes", "cuts"), worst)
