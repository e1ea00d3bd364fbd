"""`trainguard scan`: finds the bad cuts of lhotse manifests before training does."""

from __future__ import annotations

import itertools
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from ...incidents.findings import Finding, Utterance, to_incident
from ...incidents.record import Incident, UsageError
from . import manifest
from .cut_checks import Options, check_records, checker_for, without_supervision
from .records import Checked

# A file that starts with this many lines that are no cuts is no cut manifest.
_PATIENCE = 100
_Chunk = list[manifest.Record]


class Scan:
    """Iterate it once for the incidents; then `cuts`, `bad` and `write_clean` are ready."""

    def __init__(self, paths: Sequence[Path], options: Options, jobs: int = 1) -> None:
        checker_for.cache_clear()
        checker_for(options)
        self._paths, self._options, self._jobs = paths, options, jobs
        self.advance: Callable[[int], object] = lambda size: None
        self.cuts = self.unread = 0
        # One entry for each record, as small as can be: a manifest may have millions.
        self._ids: list[str | None] = []
        self._lines = array("Q")
        self._rates, self._features = array("I"), array("I")
        self._bad = bytearray()
        self._ends: list[int] = []

    @property
    def bad(self) -> int:
        return sum(self._bad)

    def __iter__(self) -> Iterator[Incident]:
        seen: set[str] = set()
        many = self._jobs > 1
        pool = ProcessPoolExecutor(self._jobs, initializer=_one_thread) if many else nullcontext()
        with pool as executor:
            for path in self._paths:
                yield from self._scan(path, executor, seen)
                self._ends.append(len(self._ids))
        yield from self._minorities("mixed-sampling-rate", self._rates, "a sampling rate of {} Hz")
        yield from self._minorities("bad-shape", self._features, "{} features")

    def write_clean(self, out: Path) -> None:
        """Cuts that training would only log, such as silence, stay."""
        if all(self._bad):
            raise UsageError(
                f"Every cut has a finding, so {out} would be empty, and was not written. A fault "
                "of all cuts usually lies in how the manifest was made, as when the text is under "
                '"custom" and not under "text".'
            )
        records = itertools.chain.from_iterable(map(manifest.read, self._paths))

        def good() -> Iterator[manifest.Record]:
            for record, bad in itertools.zip_longest(records, self._bad):
                if record is None or bad is None:
                    raise UsageError("A manifest changed during the scan. Nothing was written.")
                if not bad:
                    yield record

        try:
            manifest.write(out, good())
        except OSError as error:
            raise UsageError(f"Cannot write {out}: {error.strerror or error}.") from error

    def _scan(self, path: Path, executor: Executor | None, seen: set[str]) -> Iterator[Incident]:
        # Findings wait until one cut shows that this is a cut manifest at all.
        waiting: list[Incident] = []
        before, kind = self.cuts, None
        # A manifest of noise has no supervision at all, so a cut without one is a finding only
        # once another has one. Until then, these are the places of such cuts.
        unsupervised, is_speech = array("Q"), False
        for record, checked in self._check(path, executor):
            findings = checked.findings
            is_speech |= bool(checked.supervisions)
            if checked.id is not None:
                self.cuts += 1
                self.unread += checked.is_unread
                if checked.id in seen:
                    found = f"cut {checked.id} has the id of an earlier cut."
                    named = (Utterance(checked.id),)
                    findings = [
                        *findings,
                        Finding("duplicate-id", found, "dropped", named=named),
                    ]
                seen.add(checked.id)
            self._ids.append(checked.id)
            self._lines.append(record.line)
            self._rates.append(_small(checked.sampling_rate))
            self._features.append(_small(checked.features))
            self._bad.append(bool(findings) and any(f.remedy != "logged" for f in findings))
            for finding in findings:
                waiting.append(_incident(finding, path, record.line))
            if checked.supervisions == 0:
                unsupervised.append(len(self._ids) - 1)
            if is_speech and unsupervised:
                yield from (self._unsupervised(path, index) for index in unsupervised)
                del unsupervised[:]
            if self.cuts > before:
                yield from waiting
                waiting.clear()
            else:
                kind = kind or checked.other_kind
                if len(waiting) >= _PATIENCE:
                    break
        if self.cuts == before:
            first = f" {waiting[0].message.partition(' Changed nothing.')[0]}" if waiting else ""
            what = f"{kind}, not cuts." if kind else f"no cuts.{first}"
            raise UsageError(
                f"{path} holds {what} Give a cut manifest; CutSet.from_manifests makes one."
            )

    def _unsupervised(self, path: Path, index: int) -> Incident:
        self._bad[index] = True
        return _incident(without_supervision(str(self._ids[index])), path, self._lines[index])

    def _check(
        self, path: Path, executor: Executor | None
    ) -> Iterator[tuple[manifest.Record, Checked]]:
        records = manifest.read(path, self.advance)
        chunks = manifest.in_chunks(records, 16 if self._options.read_data else 256)
        if executor is None:
            for chunk in chunks:
                yield from zip(chunk, check_records([r.text for r in chunk], self._options))
            return
        # Not `executor.map`, which would read the whole manifest first.
        running: deque[tuple[_Chunk, Future[list[Checked]]]] = deque()
        try:
            for chunk in itertools.chain(chunks, [[]]):
                if chunk:
                    texts = [record.text for record in chunk]
                    running.append((chunk, executor.submit(check_records, texts, self._options)))
                while len(running) > (2 * self._jobs if chunk else 0):
                    yield from zip(running[0][0], running[0][1].result())
                    running.popleft()
        except BrokenProcessPool as error:
            line = running[0][0][0].line if running else 1
            raise UsageError(
                f"A worker died at or after line {line} of {path}. Try --jobs 1 to see why."
            ) from error

    def _minorities(self, code: str, values: Sequence[int], phrase: str) -> Iterator[Incident]:
        counts = Counter(values)
        counts.pop(0, None)
        if len(counts) < 2:
            return
        usual, number = counts.most_common(1)[0]
        for path, start, end in zip(self._paths, [0, *self._ends], self._ends):
            for index in range(start, end):
                if values[index] not in (0, usual):
                    self._bad[index] = True
                    name = str(self._ids[index])
                    found = (
                        f"cut {name} has {phrase.format(values[index])}, and {number} of "
                        f"{self.cuts} cuts have {phrase.format(usual)}."
                    )
                    finding = Finding(code, found, "dropped", named=(Utterance(name),))
                    yield _incident(finding, path, self._lines[index])


def require_other_file(out: Path, inputs: Sequence[Path]) -> None:
    if not out.name.removesuffix(".gz").endswith((".jsonl", ".json")):
        raise UsageError(
            f"--write-clean {out}: end the name in .jsonl or .json, with or without .gz."
        )
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise UsageError(f"--write-clean {out} is one of the inputs. Give another name.")


def _incident(finding: Finding, path: Path, line: int) -> Incident:
    where: dict[str, Any] = {"manifest": str(path), "line": line, "found": finding.found}
    return to_incident(finding, f"{path} line {line}", **where)


def _small(number: int | None) -> int:
    return number if number is not None and 0 < number < 2**32 else 0


def _one_thread() -> None:
    torch.set_num_threads(1)
