"""Runs a scan, and shows its findings as tables or as the lines of a journal."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ...incidents.journal import to_line
from ...incidents.record import Incident
from ...incidents.text import count, printable
from ..terminal import progress, say, show_table
from .formats.choose import open_manifests, require_output
from .formats.columns import parse_columns
from .options import Options
from .scan import Scan

_ROWS_FOR_EACH_CODE = 20


def run_scan(
    paths: Sequence[Path],
    options: Options,
    columns: str | None,
    jobs: int,
    out: Path | None,
    as_json: bool,
) -> bool:
    """Whether there was a finding."""
    manifests = open_manifests(paths, parse_columns(columns))
    if out is not None:
        require_output(out, manifests, options.tokens)
    scan = Scan(manifests, options, jobs)
    codes: Counter[str] = Counter()
    shown: list[Incident] = []
    with progress() as bars:
        task = bars.add_task(
            "Scanning", total=sum(m.path.stat().st_size for m in manifests if m.path.exists())
        )
        scan.advance = lambda size: bars.advance(task, size)
        for incident in scan:
            codes[incident.code] += 1
            if as_json:
                print(to_line(incident))
            elif codes[incident.code] <= _ROWS_FOR_EACH_CODE:
                shown.append(incident)
    if shown:
        _show(shown, codes, any(each.details["manifest"] != str(paths[0]) for each in shown))
    tell = _to_stderr if as_json else say
    for remark in scan.remarks():
        tell(remark)
    if not as_json:
        findings = count(sum(codes.values()), "finding")
        say(f"{count(scan.utterances, scan.noun)} scanned: {findings}, {scan.bad} to leave out.")
    if out is not None:
        advice = scan.write_clean(out)
        if not as_json:
            say(f"Wrote {'the others' if scan.bad else 'them'} to {out}.")
        if advice:
            tell(advice)
    return bool(codes)


def _to_stderr(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _show(shown: list[Incident], codes: Counter[str], with_files: bool) -> None:
    rows = [
        (
            f"{i.details['manifest']}:{i.details['line']}" if with_files else i.details["line"],
            i.code,
            "leave out" if i.details["leaves_out"] else "advice",
            i.details["found"],
        )
        for i in shown
    ]
    show_table("Findings", ("line", "code", "verdict", "found"), rows)
    if len(shown) < sum(codes.values()):
        say(f"These are the first {_ROWS_FOR_EACH_CODE} of each code. --json prints them all.")
    fixes = {incident.code: incident.details["fix"] for incident in shown}
    show_table(
        "Totals", ("code", "count", "fix"), [(c, n, fixes[c]) for c, n in codes.most_common()]
    )
