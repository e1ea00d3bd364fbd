"""Takes each decided finding to the tracker, the log, the callback and the run folder."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..batch.utterances import Utterances
from ..compat.devices import process_rank, world_size
from ..policy import Policy
from ..progress import Progress
from ..watch.batch_info import BatchInfo, Source
from ..watch.loader_passes import LoaderPasses
from ..watch.tracker import BatchTracker
from . import totals
from .dumps import Dump
from .evidence import evidence_for
from .findings import Finding, Utterance, fix_of, to_incident, to_quarantine
from .folder import RunFolder
from .journal import require_version
from .log import Log
from .position import Place
from .record import GuardError, Incident, UsageError
from .setup import Setup
from .soundness import Soundness
from .summary import Summary
from .text import some

STATE_VERSION = 1
# It makes the dump of one of the batches that a report is about.
Dumper = Callable[[BatchInfo], Dump]


class Counters(NamedTuple):
    """Those of an experiment that the process has left, and may come back to."""

    state: dict[str, Any]
    loaded: Summary


class Reporter:
    def __init__(
        self,
        policy: Policy,
        tracker: BatchTracker,
        on_folder: Callable[[RunFolder | None], None],
        on_incident: Callable[[Incident], None],
    ) -> None:
        """`on_folder` gets the run folder once training has begun, and `None` at its close."""
        self.policy, self.tracker = policy, tracker
        self.passes = LoaderPasses(tracker)
        self.log = Log()
        self.recent: deque[Incident] = deque(maxlen=policy.limits.max_incidents)
        self._counts: dict[str, dict[str, int]] = {}
        self._folder: RunFolder | None = None
        self._rank = 0
        self._advised: set[str] = set()
        self.has_advised = self._advised.__contains__
        # How many NaNs have been traced by a rerun, and the step of the last.
        self._traced = self._last_traced = 0
        self.progress = Progress()
        self.setup, self.soundness = Setup(), Soundness()
        self._on_folder, self._on_incident = on_folder, on_incident
        self._announced: RunFolder | None = None
        # The totals that came from a checkpoint, which every rank may have loaded.
        self._loaded = self.summary()

    def follow_settings(self) -> None:
        self.recent = deque(self.recent, maxlen=self.policy.limits.max_incidents)
        if self.policy.settings.run_dir is None:
            self.close_folder()

    def counters(self) -> Counters:
        return Counters(self.state_dict(), self._loaded)

    def change_experiment(self, counters: Counters) -> None:
        self.load_state_dict(counters.state)
        self._loaded = counters.loaded
        self._advised.clear()
        self.log.restart()
        self.begin_stage()
        self.tracker.forget_position()

    def begin_stage(self) -> None:
        self.soundness = Soundness()

    def folder(self) -> RunFolder | None:
        """The run folder. It is opened late, since a Guard is made before its rank is known."""
        path = self.policy.settings.run_dir
        if path is None or not self.policy.active:
            return None
        self._rank = process_rank(self._rank)
        if self._folder is None or self._folder.place != (path, self._rank, os.getpid()):
            self.close_folder()
            self._folder = RunFolder(path, self._rank, self.log)
            for finding, place, rank in self._folder.crashes(world_size()):
                if not self.policy.ignores(finding.code):
                    self._publish(to_incident(finding, place, place.step, rank))
        return self._folder

    def close_folder(self) -> None:
        if self._folder is not None:
            self._announce(None)
            self._folder.close()
            self._folder = None

    def start_training(self) -> RunFolder | None:
        """The run folder, of which the monitors learn only now: a script may never train."""
        folder = self.folder()
        if folder is not self._announced:
            self._announce(folder)
        return folder

    def _announce(self, folder: RunFolder | None) -> None:
        if folder is not self._announced:
            self.write_totals()
            self._announced = folder
            self.write_totals()
            self._on_folder(folder)

    def write_totals(self) -> None:
        # A forked worker has a copy of this object, and the totals are its parent's.
        if self._announced is not None and self._announced.place[2] == os.getpid():
            self._announced.write_totals(totals.since(self._loaded, self.summary()))

    def tell_summary(self) -> None:
        """Ranks that share a run folder give one summary, which the last of them tells."""
        summary, folder = self.summary(), self._announced
        ranks = folder.end_totals(totals.since(self._loaded, summary)) if folder else None
        if ranks is not None and len(ranks) > 1:
            whose = f"{len(ranks)} ranks{', since the resume' if self._loaded.steps else ''}"
            self.log.tell(str(totals.merged([each.summary for each in ranks])), 0, whose)
        # A rank that has stopped the run cannot wait for the others, which will be killed.
        elif ranks != [] or any("raised" in actions for actions in summary.counts.values()):
            self.log.tell(str(summary), self._rank if folder else process_rank(self._rank))

    def tell_scored(self, only: Source | None = None) -> None:
        """For evaluation that is over, or for one loader whose pass is."""
        for each in self.passes.close(only):
            if each.lost or each.excluded:
                lost, zeroed = each.lost - each.zeroed, (each.zeroed, "with a loss of zero")
                causes = [(lost, "lost"), (each.excluded, "excluded"), zeroed]
                why = ", ".join(f"{number} {word}" for number, word in causes if number)
                scored, every = each.seen - lost, each.seen + each.excluded
                self.log.warn(f"this evaluation scored {scored} of {every} utterances: {why}.")

    def advise(self, finding: Finding, step: int) -> None:
        """For a monitor, on any thread. It is only ever logged, and belongs to no batch."""
        if not self.policy.ignores(finding.code):
            position = self.tracker.position
            place = Place(step, position and position._replace(is_past=False))
            self._publish(to_incident(self._worded(finding, step), place, step, self._rank))

    def note_in_flight(self, info: BatchInfo, utterances: Utterances) -> None:
        if (folder := self.start_training()) is not None:
            folder.note_in_flight(info.where, info.name, utterances)

    def report(
        self, batches: Sequence[BatchInfo], findings: Sequence[Finding], dump: Dumper | None = None
    ) -> None:
        """Record the findings, and raise if that is the action of one."""
        if findings:
            self.raise_any(self.record(batches, findings, dump))

    def raise_any(self, incidents: Sequence[Incident]) -> None:
        for incident in incidents:
            if incident.action == "raised":
                raise GuardError(incident.message, incident)

    def record(
        self, batches: Sequence[BatchInfo], findings: Sequence[Finding], dump: Dumper | None = None
    ) -> list[Incident]:
        """`batches` are those of one call or one optimizer step, and a skip loses them all."""
        if not findings:
            return []
        folder = self.folder()
        self._rank = process_rank(self._rank)
        if any(finding.action == "raised" for finding in findings):
            # The run stops here, so no other remedy is carried out.
            findings = [each for each in findings if each.action in ("raised", "logged")]
        by_batch: dict[BatchInfo, list[Finding]] = {}
        for finding in findings:
            by_batch.setdefault(_owner(finding, batches), []).append(finding)
        recorded = []
        for info, own in by_batch.items():
            incidents = [self._incident(finding, info, batches) for finding in own]
            serious = [i for i, f in zip(incidents, own) if not f.remedy == f.action == "logged"]
            if folder and dump and serious:
                path = folder.dump(partial(dump, info), serious, self.policy.limits)
                if path is not None:
                    incidents = [replace(i, details={**i.details, "dump": path}) for i in incidents]
            recorded += incidents
        for incident in recorded:
            self._publish(incident)
        return recorded

    def news(self, findings: Iterable[Finding]) -> list[Finding]:
        """Advice is given once. These are the findings whose topic is new."""
        new = []
        for finding in findings:
            new += [] if self.has_advised(finding.topic or finding.code) else [finding]
            self._advised.add(finding.topic or finding.code)
        return new

    def take_turn_to_trace(self) -> bool:
        """Tracing is slow, so it is rate-limited as the log is."""
        limits, step = self.policy.limits, self.tracker.step
        if self._traced >= limits.locate_burst and step - self._last_traced < limits.locate_every:
            return False
        self._traced, self._last_traced = self._traced + 1, step
        return True

    def enforce_budget(self, info: BatchInfo) -> None:
        """A clean step asks `tracker.budget.is_unchecked` first."""
        finding = self.tracker.budget.overrun(self.policy.limits)
        if finding is not None:
            self.report([info], self.policy.decide([finding]))

    def _incident(
        self, finding: Finding, info: BatchInfo, batches: Sequence[BatchInfo]
    ) -> Incident:
        lost = self.tracker.charge(finding, info, batches)
        if info.source is not None:
            with self.log.survives("look an utterance up in its manifest or dataset"):
                finding = _with_own_names(finding, info.source.look_up)
        more: dict[str, Any] = {"lost": lost}
        if to_quarantine(finding):
            with self.log.survives("note the evidence against an utterance"):
                more["evidence"] = evidence_for(finding, info.utterances, self.setup.digests)
        if finding.code == "non-finite-grad" and finding.action == "skipped" and finding.rows:
            steady = tuple(u._replace(id=u.unrepeated or u.id) for u in finding.named)
            affected = replace(finding, culprits=steady, needs_model=True)
            more["affected"] = evidence_for(affected, info.utterances, dict)
        return to_incident(
            self._worded(finding, info.step), info.where, info.step, self._rank, **more
        )

    def _worded(self, finding: Finding, step: int) -> Finding:
        finding = self.soundness.explained(finding, step)
        return replace(finding, fix=self.log.advice(fix_of(finding)))

    def _publish(self, incident: Incident) -> None:
        settings = self.policy.settings
        self.recent.append(incident)
        actions = self._counts.setdefault(incident.code, {})
        actions[incident.action] = actions.get(incident.action, 0) + 1
        if self._folder is not None:
            self._folder.append(incident)
        self.log.incident(incident, settings.limits)
        self._on_incident(incident)
        if settings.on_incident is not None:
            with self.log.survives("call on_incident"):
                settings.on_incident(incident)

    def summary(self) -> Summary:
        counts = {code: dict(actions) for code, actions in self._counts.items()}
        tracker = self.tracker
        is_known = tracker.due_steps or tracker.has_had_gradients
        return Summary(
            tracker.step,
            tracker.seen,
            tracker.lost,
            counts,
            tracker.excluded,
            tracker.skipped_steps,
            tracker.due_steps - tracker.skipped_steps if is_known else None,
        )

    def state_dict(self, without: Sequence[BatchInfo] = ()) -> dict[str, Any]:
        """`without` are batches that a resumed run will load, and count, again."""
        budget = self.tracker.budget_state()
        state = {"version": STATE_VERSION, **vars(self.summary()), "budget": budget}
        for name in ("excluded", "skipped_steps", "updates"):
            # A state with none of these reads as one of 0.2.0 does.
            if not state[name]:
                del state[name]
        for info in without:
            for name, number in (("steps", 1), ("seen", info.size), ("lost", info.lost)):
                state[name] -= number
            for code, action in info.reported:
                actions = Counter(state["counts"].pop(code, {})) - Counter([action])
                state["counts"].update({code: dict(actions)} if actions else {})
            budget["batches"] = [each for each in budget["batches"] if each[0] != info.step]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            require_version(state["version"], STATE_VERSION, "This state_dict")
            counts = {code: dict(actions) for code, actions in state["counts"].items()}
            self.tracker.load_state(state)
        except (KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"This is not a guard's state ({error!r}). Pass what guard.state_dict() returned."
            ) from error
        self._counts = counts
        self._loaded = self.summary()


def _owner(finding: Finding, batches: Sequence[BatchInfo]) -> BatchInfo:
    """The batch whose utterances the finding is about, or else the latest."""
    serials = {each.key[0] for each in (*finding.drops, *finding.named) if each.key is not None}
    return next((info for info in batches if info.serial in serials), batches[-1])


def _with_own_names(
    finding: Finding, look_up: Callable[[Sequence[Utterance]], list[Utterance]]
) -> Finding:
    """Looking up is slow, so it is not done for bystanders, nor for what is only advice."""
    acted_on = finding.named if finding.rows and finding.action != "logged" else ()
    wanted = [each for each in finding.culprits if each.traces or each.among]
    wanted = list({each.id: each for each in (*(u for u in acted_on if u.among), *wanted)}.values())
    if not wanted:
        return finding
    found = dict(zip((each.id for each in wanted), look_up(wanted)))
    told = [f"{u.id} is {found[u.id].id}" for u in wanted if u.among and found[u.id].id != u.id]
    return replace(
        finding,
        found=f"{finding.found} In the dataset, {some(told)}." if told else finding.found,
        named=tuple(found.get(each.id, each) for each in finding.named),
        culprits=tuple(found.get(each.id, each) for each in finding.culprits),
    )
