"""Takes a batch that is not clear through the full checks, the policy and its repair."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from ... import tree
from ...batch.gaps import more_gaps, nearest_rows, places_left
from ...batch.items.contents import fields_of
from ...batch.utterances import Utterances
from ...failures import unless_fatal
from ...incidents.dumps import Dump
from ...incidents.findings import Action, Finding, Utterance, ids_of, sentence_for
from ...incidents.reporter import Reporter
from ...incidents.text import some
from ...layouts import read_view
from ...layouts.view import BatchView
from ...policy import as_logged, as_skipped
from ...randomness import RandomState
from ...watch.batch_info import BatchInfo
from ...watch.loader.checked import NOTHING, Checked, Collates, Options, Origin
from ...watch.loader.plan import BatchPlan
from ...watch.loader.screen import extremes_of, has_nan
from ..rows.slicing import UnknownOrder
from ..rows.ways import Way, placed_like, ways_for
from .checks import UNLABELLED, check
from .repair import Repair, plan_repair, rebuild
from .rules import Rules
from .shape import check_shape
from .spread import confirmed, traced
from .truncation import advice_on, is_cut_short, lengths_past_width

FILLED = "A copy of a good row holds the place of each, and a guarded loss leaves that out."
_OF_SIZES = "bad-shape", "bad-length", "too-short", "span-mismatch"
_COLLATED_AGAIN: dict[Action, str] = {"dropped": "Dropped it, and collated the others again."}


class Checker:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._policy = reporter, reporter.policy
        # A loss is in use that rejects a batch with no token at all.
        self.loss_needs_tokens = False

    def check(
        self,
        given: Checked,
        view: BatchView | None,
        extremes: tuple[float, float] | None,
        info: BatchInfo,
        plan: BatchPlan,
        options: Options,
        advice: list[Finding],
    ) -> Checked:
        """With no `view`, the screen has seen a NaN. `advice` is what the monitors have found."""
        checked, findings, remade = given, list[Finding](), None
        with self._reporter.log.survives("check a batch"):
            if view is None:
                checked, findings = self._without_nan(given, info, plan, options)
            elif found := self._find(given.batch, view, extremes, info, plan, options) + advice:
                found, spread, sources = traced(found, view, options)
                if spread and (remade := self._without_sources(view, sources, options)):
                    alone = replace(spread, drops=(), lost=len(sources), wording=_COLLATED_AGAIN)
                    findings = self._decide([alone], info, options)
                else:
                    decided = self._decide(found, info, options)
                    # After the loader, the loop may have changed the batch.
                    collator = info.collator if options.origin else None
                    checked, findings = self._apply(given, view, decided, plan, options, collator)
            findings = [confirmed(each, options) for each in findings]
        if any(each.action == "repaired" for each in findings):
            # A batch that was collated again would lack this repair.
            self._reporter.tracker.note_collator(info, None)
        if checked.gaps:
            self._reporter.tracker.note_remade(info)
        self._reporter.report([info], findings, lambda _: dump_of(given.batch, view))
        if remade is None:
            return checked
        # The new batch may have other faults, and has drawn anew.
        batch, view, origin = remade
        self._reporter.tracker.note_remade(info)
        view.utterances = self._reporter.tracker.identify(info, view.utterances)
        given = Checked(placed_like(batch, given.batch), view.utterances)
        options = options._replace(origin=lambda: origin)
        checked = self.check(given, view, extremes_of(view.inputs), info, plan, options, [])
        return checked._replace(gaps=more_gaps(sources, checked.gaps))

    def rebuilt(
        self,
        batch: Any,
        view: BatchView,
        repair: Repair,
        plan: BatchPlan,
        collator: Collates | None = None,
    ) -> Checked:
        only_drops = not (repair.clamp or repair.crop) and repair.keep != [*range(view.row_count)]
        made = collator.rows(batch, view, repair.keep) if collator and only_drops else None
        # An augmentation has drawn anew, and may have spoilt another row.
        if made and not has_nan(tree.get(made.batch, view.fields.inputs), or_inf=True):
            return made
        repaired = rebuild(batch, view, repair, plan)
        after = read_view(repaired, self._policy.settings.layout)
        if after is None or after.malformed or len(after.utterances) != len(repair.keep):
            raise ValueError("the repaired batch does not fit its own layout")
        names = (view.utterances[index] for index in repair.keep)
        renamed = map(Utterance.named_as, after.utterances, names)
        return Checked(repaired, Utterances.of(renamed, after.utterances.columns))

    def _without_sources(
        self, view: BatchView, sources: tuple[int, ...], options: Options
    ) -> tuple[Any, BatchView, Origin] | None:
        """The rows that have taken in another's NaN are sound in a batch without that one."""
        code, policy = "non-finite-input", self._policy
        may_drop = options.can_drop and not options.gathers and policy.mends(code)
        origin = options.origin() if options.origin and may_drop else None
        if origin is None or not len(sources) < len(origin.items) == len(view.utterances):
            return None
        return unless_fatal(origin.without, sources)

    def _without_nan(
        self, given: Checked, info: BatchInfo, plan: BatchPlan, options: Options
    ) -> tuple[Checked, list[Finding]]:
        """For an unknown layout. Rows that hold NaN alone are dropped, if the rest holds none."""
        if options.origin and info.items is None:
            # Its layout had seemed to be known.
            self._reporter.tracker.note_items(info, options.origin().to_collate_again())
        ways = ways_for(given.batch, info, given.utterances, plan.fields)
        for way in ways if options.can_drop else ():
            # A dataset may open its files only in a worker, and a collator may refuse one item.
            split = unless_fatal(_split_by_nan, way)
            if split is None:
                continue
            bad, rest, what = split
            named = tuple(way.names[row] for row in bad)
            found = f"{some(each.id for each in named)} holds {what}{_in_fields(given.batch)}."
            finding = Finding(
                "non-finite-input", found, "dropped", named=named, culprits=named, drops=named
            )
            decided = self._decide([finding], info, options)
            self._reporter.tracker.resize(info, len(way.names))
            if [each.action for each in decided] != ["dropped"]:
                return self._apply(given, None, decided, plan, options)
            if options.gathers:
                places = places_left(bad, len(way.names) - len(bad))
                rest = way.pick([places[row] for row in nearest_rows(bad, len(places))])
            return rest._replace(gaps=tuple(bad)), decided
        return self._apply(
            given, None, self._decide([_holds_nan(info, options)], info, options), plan, options
        )

    def _of_data(self, found: list[Finding], info: BatchInfo, options: Options) -> list[Finding]:
        """A loop may compute features or stack frames, and only its loss knows the sizes then."""
        if not (options.was_sound and info.utterances.columns.lengths):
            return found
        return [f for f in found if f.code not in _OF_SIZES or self._policy.is_requested(f.code)]

    def _find(
        self,
        batch: Any,
        view: BatchView,
        extremes: tuple[float, float] | None,
        info: BatchInfo,
        plan: BatchPlan,
        options: Options,
    ) -> list[Finding]:
        bad_shape = check_shape(view, plan)
        if bad_shape is not None:
            return self._of_data([bad_shape], info, options)
        # A loss function checks a moved batch again, and must take it as its loader did.
        of_loader = info.source.plan if info.source else plan
        advice = self._note_cutting(view, of_loader, options)
        doubts_unit = view.by_position and not of_loader.lengths.are_believed(view)
        rules = Rules(self._policy.limits, view.kind, of_loader.cuts_short, doubts_unit)
        if of_loader.cuts_short and lengths_past_width(view):
            self._reporter.tracker.note_cut_short(info)
        findings = check(batch, view, rules, info.name, self.loss_needs_tokens, extremes)
        # Lengths that do not fit may mean that this batch's axes are the wrong way round.
        if sum(len(f.rows) for f in findings if f.code == "bad-length") * 2 <= len(view.utterances):
            plan.learn(batch, view)
        return self._of_data(findings, info, options) + advice

    def _note_cutting(self, view: BatchView, plan: BatchPlan, options: Options) -> list[Finding]:
        if plan.cuts_short or not (options.origin and lengths_past_width(view)):
            return []
        plan.cuts_short = is_cut_short(view, options.origin().items, self._policy)
        return self._reporter.news([advice_on(view)]) if plan.cuts_short else []

    def _decide(self, findings: list[Finding], info: BatchInfo, options: Options) -> list[Finding]:
        if options.gathers and not options.strips:
            decided = self._policy.decide_for_gather(findings)
        else:
            decided = self._policy.decide(findings, options.can_skip)
        return [finding for finding in decided if not self._was_logged(finding, info)]

    def _was_logged(self, finding: Finding, info: BatchInfo) -> bool:
        if finding.action != "logged":
            return False
        if finding.code != "span-mismatch" and finding.topic != UNLABELLED:
            return any(code == finding.code for code, _ in info.reported)
        return not self._reporter.news([finding])

    def _apply(
        self,
        given: Checked,
        view: BatchView | None,
        findings: list[Finding],
        plan: BatchPlan,
        options: Options,
        collator: Collates | None = None,
    ) -> tuple[Checked, list[Finding]]:
        """The result, and the findings with the actions that were really taken."""
        actions = {finding.action for finding in findings}
        if "raised" in actions or actions <= {"logged"}:
            return given, findings
        if view is not None and "skipped" not in actions:
            repair = plan_repair(view, findings, self._policy.limits.max_abs, options.gathers)
            if repair.keep and (options.can_drop or "dropped" not in actions):
                with suppress(UnknownOrder):
                    repaired = self.rebuilt(given.batch, view, repair, plan, collator)
                    dropped = (row for row in range(len(view.utterances)) if row not in repair.keep)
                    repaired = repaired._replace(gaps=tuple(dropped))
                    note = FILLED if options.gathers else ""
                    return repaired, [_also(f, note) if f.drops else f for f in findings]
        if not options.can_skip:
            return given, as_logged(findings)
        return Checked(NOTHING), [_also(f, options.replacement) for f in as_skipped(findings)]


def _also(finding: Finding, sentence: str) -> Finding:
    if not sentence or finding.action not in ("dropped", "skipped"):
        return finding
    return replace(finding, wording={finding.action: f"{sentence_for(finding)} {sentence}"})


def _split_by_nan(way: Way) -> tuple[list[int], Checked, str] | None:
    every = range(len(way.names))
    # A collate function that pairs each row with another refuses a single one.
    alone = (unless_fatal(way.pick, [row]) or unless_fatal(way.pick, [row, row]) for row in every)
    # An item of text alone may make no batch by itself. The rest then has to show it sound.
    batches = {row: each.batch for row, each in enumerate(alone) if each is not None}
    # Mixing makes a NaN of an inf, and takes it to other rows. An inf in every row is a mask.
    for or_inf in (True, False):
        bad = [row for row, batch in batches.items() if has_nan(batch, or_inf)]
        if 0 < len(bad) < len(every):
            rest = way.pick([row for row in every if row not in bad])
            what = "NaN" if all(has_nan(batches[row]) for row in bad) else "NaN or inf"
            return None if has_nan(rest.batch) else (bad, rest, what)
    # Alone, a row that ends in NaN looks padded with that. Most other rows would then be so too.
    bad = [row for row, batch in batches.items() if has_nan(batch, or_padding=True)]
    if 0 < len(bad) <= len(every) / 2:
        rest = way.pick([row for row in every if row not in bad])
        return None if has_nan(rest.batch, or_padding=True) else (bad, rest, "NaN")
    return None


def _in_fields(batch: Any) -> str:
    """An item may hold several recordings, and goes by the name of only one."""
    fields = {
        key: has_nan([value])
        for key, value in (fields_of(batch) if isinstance(batch, dict) else ())
        if isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1
    }
    bad = [repr(key) for key, is_bad in fields.items() if is_bad]
    return f", in {some(bad)}" if 0 < len(bad) < len(fields) else ""


def _holds_nan(info: BatchInfo, options: Options) -> Finding:
    named = tuple(options.origin().with_nan() if options.origin else ())
    found = f"{info.name} holds NaN{f', from {some(ids_of(named))}' if named else ''}."
    return Finding("non-finite-input", found, "skipped", named=named, culprits=named)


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
