"""`trainguard scan`: finds the bad utterances of manifests before training does."""

from __future__ import annotations

import bisect
import itertools
import pickle
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...incidents.findings import Action, Finding, Utterance, to_incident
from ...incidents.record import Incident, UsageError
from ...incidents.text import count
from .checked import Checked
from .cut_checks import without_supervision
from .formats.base import Manifest, Verdicts
from .ledger import Ledger
from .manifest import Advance
from .notes import Note, Notes
from .options import Options
from .workers import Workers

# A file that starts with this many lines that are no cuts is no cut manifest.
_PATIENCE = 100
# So large a share of so many transcripts cannot all be wrong.
_NEARLY_ALL, _FEWEST_TO_BLAME = 0.9, 5
_TOKEN_CODES = ("unknown-tokens", "unalignable")
# The advice of training names the arguments of `Limits`.
_FIXES = {"too-short": "Filter out such clips, or lower --min-frames."}


class Scan:
    """Iterate it once for the incidents; then the counts, `remarks` and `write_clean` are ready."""

    def __init__(self, manifests: Sequence[Manifest], options: Options, jobs: int = 1) -> None:
        self._manifests, self._options, self._jobs = manifests, options, jobs
        self.noun = "cut" if all(each.holds_cuts for each in manifests) else "utterance"
        self.advance: Advance | None = None
        self.utterances = 0
        self._notes = Notes()
        # For each of `_TOKEN_CODES`, the transcripts that have it first.
        self._misfits = dict.fromkeys(_TOKEN_CODES, 0)
        # The codes for which records are left out.
        self._reasons: Counter[str] = Counter()
        # Which of the ledger's records are those of each manifest.
        self._places: list[range] = []

    @property
    def bad(self) -> int:
        return sum(self._ledger.bad)

    def __iter__(self) -> Iterator[Incident]:
        with tempfile.TemporaryFile() as names, tempfile.TemporaryFile() as held:
            self._ledger = Ledger(names)
            if self._options.tokens is None:
                yield from self._incidents()
                return
            # Only the whole scan shows whether the tokenizer is at fault, so findings wait.
            total = 0
            for incident in self._incidents():
                pickle.dump(incident, held)
                total += 1
            transcripts = self._notes.counts[Note.TOKENIZED]
            if sum(self._misfits.values()) >= max(_NEARLY_ALL * transcripts, _FEWEST_TO_BLAME):
                raise self._blame_tokenizer()
            held.seek(0)
            yield from (pickle.load(held) for _ in range(total))

    def remarks(self) -> list[str]:
        """How the manifests were read, what was assumed and what was not checked."""
        read = dict.fromkeys(each.describe(self._options) for each in self._manifests)
        return [*filter(None, read), *self._notes.sentences(self._options, self.noun)]

    def write_clean(self, out: Path) -> str | None:
        """What training would only log, such as silence, stays. Gives advice on the copy."""
        first = self._manifests[0]
        if all(self._ledger.bad):
            code = self._reasons.most_common(1)[0][0]
            causes = {
                "empty-text": f", as when {first.text_elsewhere}",
                "load-error": ", or in the folder at which its relative paths start",
            }
            raise UsageError(
                f"Every {self.noun} has a finding, most often {code}, so {out} would be empty, "
                "and was not written. A fault of them all usually lies in how the manifest was "
                f"made{causes.get(code, '')}."
            )
        parts = [(m, self._verdicts(m, at)) for m, at in zip(self._manifests, self._places)]
        try:
            return first.write(out, parts)
        except OSError as error:
            raise UsageError(f"Cannot write {out}: {error.strerror or error}.") from error

    def _verdicts(self, manifest: Manifest, places: range) -> Verdicts:
        for record, index in itertools.zip_longest(manifest.records(), places):
            if record is None or index is None or record.line != self._ledger.lines[index]:
                raise UsageError(f"{manifest.path} changed during the scan. Nothing was written.")
            yield record, not self._ledger.bad[index]

    def _incidents(self) -> Iterator[Incident]:
        ledger = self._ledger
        with closing(Workers(self._options, self._jobs)) as workers:
            for manifest in self._manifests:
                start = len(ledger.bad)
                yield from self._scan(manifest, workers)
                self._places.append(range(start, len(ledger.bad)))
        cuts = [at for each, at in zip(self._manifests, self._places) if each.holds_cuts]
        # A user who gives a limit has said how long is too long.
        outliers = ledger.outliers() if self._options.limits.max_frames is None else ()
        ends = [each.stop for each in self._places]
        channels = ledger.other_channels() if self._manifests[0].keeps_channels else ()
        late = itertools.chain(ledger.other_rates(cuts), ledger.other_shapes(), channels, outliers)
        for index, finding in late:
            yield self._late(finding, self._manifests[bisect.bisect(ends, index)], index)

    def _scan(self, manifest: Manifest, workers: Workers) -> Iterator[Incident]:
        ledger, path = self._ledger, manifest.path
        # Findings wait until one cut shows that this is a cut manifest at all.
        waiting: list[Incident] = []
        before, kind, first = self.utterances, None, ""
        # A manifest of noise has no supervision at all, so a cut without one is a finding only
        # once another has one. Until then, these are the places of such cuts.
        unsupervised, is_speech = array("Q"), False
        records = manifest.records(self.advance, self._options.read_data)
        for record, checked in workers.check(records, path):
            findings = checked.findings if checked.id is None else self._count(manifest, checked)
            is_bad = bool(findings) and any(each.remedy != "logged" for each in findings)
            ledger.add(checked, record.line, is_bad)
            for finding in findings:
                waiting.append(self._incident(finding, record.path or path, record.line))
            is_speech |= bool(checked.supervisions)
            if checked.supervisions == 0:
                unsupervised.append(len(ledger.bad) - 1)
            if is_speech and unsupervised:
                for index in unsupervised:
                    yield self._late(without_supervision(ledger.name(index)), manifest, index)
                del unsupervised[:]
            if waiting and not first:
                first = f" {waiting[0].message.partition(' Changed nothing.')[0]}"
            if self.utterances > before or not manifest.holds_cuts:
                yield from waiting
                waiting.clear()
            else:
                kind = kind or checked.other_kind
                if len(waiting) >= _PATIENCE:
                    break
        if self.utterances > before:
            return
        if kind:
            raise UsageError(
                f"{path} holds {kind}, not cuts. Give a cut manifest; CutSet.from_manifests "
                "makes one."
            )
        raise UsageError(f"{path} holds no {self.noun}s.{first}")

    def _count(self, manifest: Manifest, checked: Checked) -> Sequence[Finding]:
        """Gives the findings of an utterance, with that of a repeated id."""
        name, findings = str(checked.id), checked.findings
        self.utterances += 1
        if checked.notes:
            self._notes.add(checked.notes, name)
        if findings and (code := next((f.code for f in findings if f.code in _TOKEN_CODES), None)):
            self._misfits[code] += 1
        if manifest.may_repeat or self._ledger.is_new(
            f"{manifest.namespace}\n{name}{checked.part}"
        ):
            return findings
        remedy: Action = "dropped" if manifest.needs_unique_ids else "logged"
        if manifest.holds_cuts:
            found, fix = f"cut {name} has the id of an earlier cut.", None
        else:
            found, fix = f"{name}{checked.part} is listed already.", "Remove or rename the copy."
        named = (Utterance(name),)
        return [*findings, Finding("duplicate-id", found, remedy, fix=fix, named=named)]

    def _late(self, finding: Finding, manifest: Manifest, index: int) -> Incident:
        """For a record that the ledger has already."""
        self._ledger.bad[index] |= finding.remedy != "logged"
        return self._incident(finding, manifest.path, self._ledger.lines[index])

    def _incident(self, finding: Finding, path: Path, line: int) -> Incident:
        where: dict[str, Any] = {"manifest": str(path), "line": line, "found": finding.found}
        leaves_out = finding.remedy != "logged"
        finding = replace(finding, fix=finding.fix or _FIXES.get(finding.code))
        self._reasons[finding.code] += leaves_out
        return to_incident(finding, f"{path} line {line}", **where, leaves_out=leaves_out)

    def _blame_tokenizer(self) -> UsageError:
        unknown, too_many = self._misfits.values()
        if unknown >= too_many:
            cause = (
                "It does not know their text. Check that it is the tokenizer of this corpus, and "
                "that the text is normalised as in training: letter case, punctuation and script. "
                "A byte-level BPE model, such as icefall's bbpe.model, knows text only after the "
                "recipe has turned it into bytes, so scan without --tokens."
            )
        else:
            cause = (
                "It gives them more tokens than their frames can hold. Check that it is the "
                "tokenizer of training, and check --subsampling, --frame-shift and --loss."
            )
        total = count(self._notes.counts[Note.TOKENIZED], "transcript")
        return UsageError(
            f"The tokenizer (--tokens {self._options.tokens}) fails {unknown + too_many} of "
            f"{total}, so the fault is not in the {self.noun}s, and nothing was written. {cause}"
        )
