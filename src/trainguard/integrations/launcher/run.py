"""The one guard of a process under `trainguard run`: its options, its folder and its first line."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from ...compat.devices import process_rank
from ...guard import Guard, internals_of, latest_guard
from ...incidents.locating import DEFAULT_NAME
from ...incidents.quarantine import quarantined
from ...incidents.record import UsageError
from ...incidents.reporter import Counters
from ...incidents.text import count
from ...settings import Limits, Settings, choose, resolve
from ...watch.loader.exclusion import Excluded
from .options import Options, stop


class Run:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.has_begun = self.has_trainer = False
        self._told: set[str] = set()
        # The run folder that was chosen for want of any other.
        self._default: Path | None = None
        self._left: dict[Path | None, Counters] = {}
        try:
            resolve({**vars(Settings()), **self._arguments({}, Limits())})
        except UsageError as error:
            stop(error)

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that a trainer spawns has a run of its own."""
        return this_run, ()

    @functools.cached_property
    def guard(self) -> Guard:
        """It is chosen this late so that a script that has its own gets no second one."""
        own = latest_guard()
        guard = own or Guard()
        reporter = internals_of(guard).reporter
        reporter.log.names_flags = own is None
        guard.configure(**self._arguments(reporter.policy.given_overrides, reporter.policy.limits))
        self._fresh = reporter.counters()
        return guard

    def begin(self, output: object, name: str = DEFAULT_NAME) -> Guard:
        """`output` is the script's own folder, in which the run folder is to have this `name`."""
        internals = internals_of(self.guard)
        policy = internals.reporter.policy
        folder = Path(output, name).absolute() if isinstance(output, (str, os.PathLike)) else None
        moves = folder not in (None, self._default) and policy.settings.run_dir == self._default
        if moves:
            if self._default is not None:
                # Another output folder is another experiment, with a record of its own.
                internals.tell_summary(again=False)
                self.guard.configure(run_dir=None)
                self._left[self._default] = internals.reporter.counters()
                internals.change_experiment(self._left.get(folder, self._fresh))
            self.guard.configure(run_dir=folder)
            self._default = policy.settings.run_dir
        if self.options.exclude_quarantined and (moves or not self.has_begun):
            if policy.settings.run_dir is None:
                stop("--exclude-quarantined needs --run-dir, since the script shows no folder.")
            ids = quarantined(policy.settings.run_dir, missing_ok=True)
            internals.batches.excluded = Excluded.of(ids)
        if not self.has_begun:
            self.has_begun = True
            # Unlike atexit, this also runs when a multiprocessing child ends.
            Finalize(None, internals.tell_summary, (False,), exitpriority=3)
        return self.guard

    def begin_trainer(self, what: str, output: object, name: str = DEFAULT_NAME) -> Guard:
        guard, self.has_trainer = self.begin(output, name), True
        self.tell(what)
        return guard

    def tell(self, what: str, remarks: str = "") -> None:
        internals = internals_of(self.guard)
        policy = internals.reporter.policy
        run_dir = policy.settings.run_dir
        line = f"guarding {what} in {policy.mode_name} mode, "
        line += f"with the run folder {run_dir}." if run_dir else "with no run folder."
        if self.options.exclude_quarantined:
            ids = count(len(internals.batches.excluded.ids), "quarantined id")
            line += f" Excluding {ids} while at fault."
        line = line + remarks if policy.active else "the mode is off."
        if line not in self._told:
            self._told.add(line)
            internals.reporter.log.tell(line, process_rank(0))

    def _arguments(self, overrides: Mapping[str, str], limits: Limits) -> dict[str, Any]:
        options = self.options
        for name in options.limits:
            choose(name, [spec.name for spec in fields(Limits)], "--limit")
        changes = {name.lower(): value for name, value in options.limits.items()}
        given = {"mode": options.mode, "run_dir": options.run_dir}
        return {
            **{name: value for name, value in given.items() if value is not None},
            "overrides": {**overrides, **options.overrides},
            "limits": replace(limits, **changes),
        }


@functools.cache
def this_run() -> Run:
    return Run(Options.inherited())
