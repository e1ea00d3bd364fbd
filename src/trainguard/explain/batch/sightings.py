"""Keeps the run folder's quarantine up to date with what the loaders find when they check it."""

from __future__ import annotations

from collections.abc import Iterable

from ...incidents import ledger
from ...incidents.reporter import Reporter
from ...watch.batch_info import Source

# A quarantined id, and the code of its fault.
Case = tuple[str, str]


class Sightings:
    """Two utterances may share an id. Then the id stays for as long as one of them is at fault."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        # The loader that last excluded each, and in which of its passes.
        self._held: dict[Case, tuple[Source, int]] = {}
        # The loader that last released each, or `None` if it was last excluded. A later loader
        # releases it anew, since a fault may have put it back in between.
        self._written: dict[Case, Source | None] = {}

    def note_held(self, cases: Iterable[Case], source: Source) -> None:
        for case in cases:
            self._held[case] = source, source.passes
            self._write(case, None)

    def is_held(self, case: Case) -> bool:
        source, passes = self._held.get(case, (None, 0))
        return source is not None and source.passes == passes and source.exists()

    def note_sound(self, cases: Iterable[Case], source: Source) -> None:
        for case in cases:
            if not self.is_held(case):
                self._write(case, source)

    def _write(self, case: Case, releaser: Source | None) -> None:
        is_new = case not in self._written or self._written[case] is not releaser
        if is_new and (folder := self._reporter.folder()) is not None:
            self._written[case] = releaser
            event: ledger.Event = "excluded" if releaser is None else "released"
            run_dir, rank, _ = folder.place
            with self._reporter.log.survives(f"update the quarantine in {run_dir}"):
                ledger.append(run_dir, rank, event, case[:1], case[1])
