"""The report as one self-contained HTML page."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2

from ...incidents import dumps
from ...incidents.files import written_atomically
from ...incidents.record import UsageError
from ...incidents.text import printable, some
from . import plots
from .inspect import frames_of
from .listening import MOST_SHOWN
from .report import Report

# Each takes a tenth of a second to draw.
_MOST_ROWS = 60


def write_page(report: Report, path: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainguard.tools.report", "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    causes = report.causes
    page = environment.get_template("page.html").render(
        batches=_dumped_batches(report),
        report=report,
        suspects=[{**vars(each), **_clip(report, each.id)} for each in report.shown_suspects],
        unalignable=[_clip(report, name) for name in report.unalignable[:MOST_SHOWN]],
        learning=plots.gain_over_run(report.learning) if report.learning else None,
        loss=plots.loss_over_run(report.loss) if report.loss else None,
        timeline=plots.over_time({cause.code: cause.steps for cause in causes}) if causes else None,
        some=some,
    )
    try:
        with written_atomically(path) as file:
            file.write(page.encode())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from error


def _clip(report: Report, name: str) -> dict[str, Any]:
    listening = report.listening
    audio, remark = listening.audio_of(name) if listening else (None, "")
    text = listening.text_of(name) if listening else None
    return {"id": name, "audio": audio, "remark": remark, "text": text}


def _dumped_batches(report: Report) -> list[dict[str, Any]]:
    batches = []
    # The same bad cut comes up in every epoch, and is drawn once.
    drawn: set[tuple[Any, ...]] = set()
    for (run_dir, name), fixes in report.dumps.items():
        try:
            # Only the name: a journal must not be able to point outside the run folder.
            dump = dumps.load(run_dir / "dumps" / Path(name).name)
        except UsageError:
            report.warnings.append(f"The dump {name} is missing or unreadable, and left out.")
            continue
        rows, repeats = [], 0
        for index, utterance in enumerate(dump.utterances):
            codes = dump.codes_of(index)
            key = (utterance["id"], utterance["start"], *codes)
            repeats += key in drawn
            if codes and key not in drawn:
                drawn.add(key)
                frames = frames_of(dump, index) if len(drawn) <= _MOST_ROWS else None
                picture = None if frames is None else plots.spectrogram(frames)
                own_fixes = [fixes[code] for code in codes if code in fixes]
                rows.append({**utterance, "codes": codes, "picture": picture, "fixes": own_fixes})
        if rows or not repeats:
            batches.append({"name": name, "incidents": dump.incidents, "rows": rows})
    return batches
