"""Takes one batch through reading, checking, deciding and repair."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from .. import compat, tree
from ..incidents.dumps import Dump
from ..incidents.findings import Finding, Utterance, ids_of, sentence_for
from ..incidents.record import UsageError
from ..incidents.reporter import Reporter
from ..incidents.text import some
from ..policy import as_logged, as_skipped
from ..randomness import RandomState
from ..tracker import BatchInfo
from .checks import check, extremes_of, has_nan
from .cuts.names import Provenance
from .expected import ExpectedShape
from .layouts import read_view
from .repair import Plan, make_plan, rebuild
from .rules import Rules
from .view import BatchView

# It stands for a batch of which nothing is left, since `None` could be a user's batch.
NOTHING: Any = object()
FILLED = "A copy of a good row takes the place of each, so that the shapes stay."


class Checked(NamedTuple):
    # The batch itself, a repaired one, or `NOTHING`.
    batch: Any
    utterances: tuple[Utterance, ...]


class Options(NamedTuple):
    """What the caller can do with a faulty batch."""

    # If not, a batch of which nothing would be left runs as it is.
    can_skip: bool = True
    # If not, other arguments have a row for each of its rows, so it runs whole or not at all.
    can_drop: bool = True
    # This is evaluation on many ranks, which may gather a result for each row.
    gathers: bool = False
    # A sentence on what runs in place of a skipped batch.
    replacement: str = ""
    # For a batch in an unknown layout: finds the utterances that hold NaN when loaded alone.
    with_nan: Callable[[], Sequence[Utterance]] = tuple


class BatchGuard:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._policy = reporter, reporter.policy
        self._loss_needs_tokens = False
        self._keeps_evaluation_rows = False
        # Each gets every batch of a known layout, with its highest value if all are in range.
        self.listeners: list[Callable[[BatchView, BatchInfo, float | None], list[Finding]]] = []

    def require_tokens(self) -> None:
        """A loss is in use that rejects a batch with no token at all."""
        self._loss_needs_tokens = True

    def keep_evaluation_rows(self) -> None:
        """For a trainer that pairs each row's result with an item of its dataset."""
        self._keeps_evaluation_rows = True

    def gathers(self, training: bool) -> bool:
        """Whether a batch must keep its number of rows, as in evaluation on many ranks."""
        return not training and (self._keeps_evaluation_rows or compat.world_size() > 1)

    def read(
        self, batch: Any, expected: ExpectedShape, provenance: Provenance | None = None
    ) -> BatchView | None:
        """`None` unless the layout is certain. Raises `UsageError` if a `Layout` does not fit."""
        try:
            view = read_view(batch, self._policy.settings.layout, provenance)
        except UsageError:
            raise
        except Exception as error:
            self._reporter.log.trouble("read a batch", error)
            return None
        return view if view is None or not view.ambiguous or expected.settles(view) else None

    def may_read(self, batch: Any, warn: bool = True) -> bool:
        """Checking a batch that is on a device means waiting for the device."""
        if self._policy.sync or not off_host(batch):
            return True
        if warn:
            self._reporter.log.once(
                "device",
                "trainguard does not check batches that are already on a device when sync=False. "
                "Wrap a loader that yields them on the host.",
            )
        return False

    def check(
        self,
        batch: Any,
        view: BatchView | None,
        info: BatchInfo,
        expected: ExpectedShape,
        options: Options,
    ) -> Checked:
        """The utterances of `view` must have their names already."""
        checked = Checked(batch, view.utterances if view else ())
        findings: list[Finding] = []
        with self._reporter.log.survives("check a batch"):
            if view is None:
                findings_so_far = self._find_without_layout(batch, info, options)
            else:
                findings_so_far = self._find(batch, view, info, expected)
            if findings_so_far:
                decided = self._decide(findings_so_far, info, options)
                checked, findings = self._apply(checked, view, decided, expected, options)
        if findings:
            self._reporter.report([info], findings, lambda _: dump_of(batch, view))
        return checked

    def rebuilt(self, batch: Any, view: BatchView, plan: Plan, expected: ExpectedShape) -> Checked:
        repaired = rebuild(batch, view, plan, expected)
        after = read_view(repaired, self._policy.settings.layout)
        if after is None or after.malformed or len(after.utterances) != len(plan.keep):
            raise ValueError("the repaired batch does not fit its own layout")
        names = (view.utterances[index] for index in plan.keep)
        return Checked(repaired, tuple(map(Utterance.named_as, after.utterances, names)))

    def _find_without_layout(self, batch: Any, info: BatchInfo, options: Options) -> list[Finding]:
        self._reporter.log.once(
            "layout",
            f"trainguard does not know the layout of this {type(batch).__name__} batch, and "
            "checks it only for NaN. Describe it with Guard(layout=trainguard.Layout(...)).",
        )
        if not has_nan(tree.tensors(batch)):
            return []
        named = tuple(options.with_nan())
        found = f"{info.name} holds NaN{f', from {some(ids_of(named))}' if named else ''}."
        return [Finding("non-finite-input", found, "skipped", named=named, culprits=named)]

    def _find(
        self, batch: Any, view: BatchView, info: BatchInfo, expected: ExpectedShape
    ) -> list[Finding]:
        bad_shape = expected.check(view)
        if bad_shape is not None:
            return [bad_shape]
        if not view.utterances and not view.row_count:
            return [Finding("bad-shape", "the batch has no rows.", "skipped")]
        rules = Rules(self._policy.limits, view.kind)
        extremes = extremes_of(view)
        findings = check(view, rules, info.name, self._loss_needs_tokens, extremes)
        peak = extremes[1] if extremes and rules.in_range(*extremes) else None
        for listen in self.listeners:
            findings += listen(view, info, peak)
        # Lengths that do not fit may mean that this batch's axes are the wrong way round.
        if sum(len(f.rows) for f in findings if f.code == "bad-length") * 2 <= len(view.utterances):
            expected.learn(batch, view)
        return findings

    def _decide(self, findings: list[Finding], info: BatchInfo, options: Options) -> list[Finding]:
        if options.gathers:
            decided = self._policy.decide_for_gather(findings)
        else:
            decided = self._policy.decide(findings, options.can_skip)
        return [finding for finding in decided if not self._was_logged(finding, info)]

    def _was_logged(self, finding: Finding, info: BatchInfo) -> bool:
        if finding.action != "logged":
            return False
        if finding.code != "span-mismatch":
            return any(code == finding.code for code, _ in info.reported)
        return not self._reporter.news([finding])

    def _apply(
        self,
        given: Checked,
        view: BatchView | None,
        findings: list[Finding],
        expected: ExpectedShape,
        options: Options,
    ) -> tuple[Checked, list[Finding]]:
        """The result, and the findings with the actions that were really taken."""
        actions = {finding.action for finding in findings}
        if "raised" in actions or actions <= {"logged"}:
            return given, findings
        if view is not None and "skipped" not in actions:
            plan = make_plan(view, findings, self._policy.limits.max_abs, options.gathers)
            if plan.keep and (options.can_drop or "dropped" not in actions):
                repaired = self.rebuilt(given.batch, view, plan, expected)
                note = FILLED if options.gathers else ""
                return repaired, [_also(f, note) if f.drops else f for f in findings]
        if not options.can_skip:
            return given, as_logged(findings)
        return Checked(NOTHING, ()), [_also(f, options.replacement) for f in as_skipped(findings)]


def _also(finding: Finding, sentence: str) -> Finding:
    if not sentence or finding.action not in ("dropped", "skipped"):
        return finding
    return replace(finding, wording={finding.action: f"{sentence_for(finding)} {sentence}"})


def off_host(batch: Any) -> list[Tensor]:
    return [tensor for _, tensor in tree.find_tensors(batch) if not tensor.is_cpu]


def with_utterances(view: BatchView, utterances: Sequence[Utterance]) -> BatchView:
    return view._replace(utterances=tuple(utterances))


def dump_of(batch: Any, view: BatchView | None, random_state: RandomState | None = None) -> Dump:
    random_state = random_state or RandomState.capture()
    if view is None or view.malformed:
        return Dump(batch, random_state)
    inputs = {
        "path": list(view.fields.inputs),
        "batch_axis": view.batch_axis,
        "time_axis": view.time_axis,
    }
    utterances = [
        {"id": u.id, "row": u.row, "start": u.start, "length": u.length, "text": _text(view, u)}
        for u in view.utterances
    ]
    return Dump(batch, random_state, utterances, inputs)


def _text(view: BatchView, utterance: Utterance) -> Any:
    transcript = utterance.transcript
    return transcript if view.has_texts or transcript is None else " ".join(map(str, transcript))
