"""Counts batches, and takes each ruling to the log, the callback, the run folder and the budget."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .. import compat
from ..settings import Settings
from .budget import Budget
from .dumps import Dump
from .folder import RunFolder
from .journal import require_version
from .log import Log
from .record import GuardError, Incident, Ruling, UsageError, to_incident
from .summary import Summary
from .ticket import Account, Ticket

STATE_VERSION = 1


class Reporter:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.log = Log()
        self.recent: deque[Incident] = deque(maxlen=settings.limits.max_incidents)
        # The batch being worked on, as far as the guard can tell.
        self.current: Ticket | None = None
        # While a loss function runs: how to dump its batch.
        self.dump_current: Callable[[], Dump] | None = None
        self.step = 0
        self._evaluated = 0
        self._seen = 0
        self._lost = 0
        self._counts: dict[str, dict[str, int]] = {}
        self._budget = Budget()
        self._folder: RunFolder | None = None
        self._rank = 0

    @property
    def active(self) -> bool:
        return self.settings.mode != "off"

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.recent = deque(self.recent, maxlen=settings.limits.max_incidents)

    def folder(self) -> RunFolder | None:
        """The run folder. It is opened late, since a Guard is made before its rank is known."""
        path = self.settings.run_dir
        if path is None or not self.active:
            return None
        self._rank = compat.rank(self._rank)
        if self._folder is None or self._folder.place != (path, self._rank, os.getpid()):
            self.close_folder()
            self._folder = RunFolder(path, self._rank, self.log)
            for finding, step, rank in self._folder.crashes(compat.world_size()):
                if self.settings.action(finding):
                    ruling = Ruling(finding, "logged")
                    self._publish(to_incident(ruling, f"step {step}", step, rank))
        return self._folder

    def close_folder(self) -> None:
        if self._folder is not None:
            self._folder.close()
            self._folder = None

    def open(self, seen: int, training: bool) -> Ticket:
        """Count a new batch."""
        account = Account(self.step, False, max(seen, 1))
        self._seen += account.seen
        if training:
            self.set_training(account, True)
            return Ticket(account, f"batch {self.step}")
        self._evaluated += 1
        return Ticket(account, f"evaluation batch {self._evaluated}")

    def upcoming(self, training: bool) -> Account:
        """For a batch that never arrived, and so is not counted."""
        return Account(self.step + training, training, 0)

    def current_or_upcoming(self) -> Ticket:
        ticket = self.current
        return ticket if ticket and not ticket.stepped else Ticket(self.upcoming(True), "")

    def set_training(self, account: Account, training: bool) -> None:
        """Only the loss can tell for sure, so the first guess may need correcting."""
        if training and not account.training:
            self.step += 1
            account.step, account.training = self.step, True
            self._budget.open(account, self.settings.limits)
        elif account.training and not training and account.step == self.step:
            self._budget.cancel(account)
            self.step -= 1
            account.step, account.training = self.step, False

    def resize(self, account: Account, seen: int) -> None:
        """A batch of unknown layout counts as one utterance until a loss shows its rows."""
        if seen > account.seen and not account.lost:
            more, account.seen = seen - account.seen, seen
            self._seen += more
            if account.training:
                self._budget.adjust(account, more, 0, self.settings.limits)

    def begin(self, ticket: Ticket) -> None:
        self.current = ticket
        folder = self.folder()
        if folder is not None:
            folder.note_in_flight(ticket)

    def report(
        self,
        ticket: Ticket,
        rulings: Sequence[Ruling],
        dump: Callable[[], Dump] | None = None,
        together: Sequence[Ticket] = (),
    ) -> None:
        """Record the rulings, and raise if one says so."""
        for incident in self.record(ticket, rulings, dump, together):
            if incident.action == "raised":
                raise GuardError(incident.message, incident)

    def record(
        self,
        ticket: Ticket,
        rulings: Sequence[Ruling],
        dump: Callable[[], Dump] | None = None,
        together: Sequence[Ticket] = (),
    ) -> list[Incident]:
        """A skip also loses the batches that were to be stepped `together` with this one."""
        if not rulings:
            return []
        folder = self.folder()
        self._rank = compat.rank(self._rank)
        if any(action == "raised" for _, action in rulings):
            # The run stops here, so no other remedy is carried out.
            rulings = [ruling for ruling in rulings if ruling.action in ("raised", "logged")]
        incidents = []
        for ruling in rulings:
            lost = sum(self._lose(each.account, ruling) for each in (ticket, *together))
            step = ticket.account.step
            incidents.append(to_incident(ruling, ticket.where, step, self._rank, lost=lost))
            ticket.reported.add(ruling.finding.code)
        serious = [
            incident
            for incident, (finding, action) in zip(incidents, rulings)
            if finding.remedy != "logged" or action != "logged"
        ]
        if folder and dump and serious:
            path = folder.dump(dump, serious, self.settings.limits)
            if path is not None:
                incidents = [replace(i, details={**i.details, "dump": path}) for i in incidents]
        for incident in incidents:
            self._publish(incident)
        return incidents

    def enforce_budget(self, ticket: Ticket) -> None:
        finding = self._budget.overrun(self.settings.limits)
        if finding is not None:
            self.report(ticket, self.settings.rule([finding]))

    def _lose(self, account: Account, ruling: Ruling) -> int:
        finding, action = ruling
        left = account.seen - account.lost
        lost = left if action == "skipped" else min(finding.lost, left) * (action == "dropped")
        if lost:
            account.lost += lost
            account.causes[finding.code] = account.causes.get(finding.code, 0) + lost
            self._lost += lost
            if account.training:
                self._budget.adjust(account, 0, lost, self.settings.limits)
        return lost

    def _publish(self, incident: Incident) -> None:
        self.recent.append(incident)
        actions = self._counts.setdefault(incident.code, {})
        actions[incident.action] = actions.get(incident.action, 0) + 1
        if self._folder is not None and self.settings.run_dir is not None:
            self._folder.append(incident)
        self.log.incident(incident, self.settings.limits)
        if self.settings.on_incident is not None:
            with self.log.survives("call on_incident"):
                self.settings.on_incident(incident)

    def summary(self) -> Summary:
        counts = {code: dict(actions) for code, actions in self._counts.items()}
        return Summary(self.step, self._seen, self._lost, counts)

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, **vars(self.summary()), "budget": self._budget.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        budget = Budget()
        try:
            require_version(state["version"], STATE_VERSION, "This state_dict")
            totals = int(state["steps"]), int(state["seen"]), int(state["lost"])
            counts = {code: dict(actions) for code, actions in state["counts"].items()}
            budget.load(state["budget"]["batches"], state["budget"]["seen"], self.settings.limits)
        except (KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"This is not a guard's state ({error!r}). Pass what guard.state_dict() returned."
            ) from error
        self.step, self._seen, self._lost = totals
        self._counts, self._budget = counts, budget
