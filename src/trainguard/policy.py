"""Chooses every action. No other module looks at the mode or the overrides."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from .incidents.codes import CODES
from .incidents.findings import Action, Finding
from .settings import Settings


class Policy:
    def __init__(self, settings: Settings) -> None:
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.limits = settings.limits
        modes = {settings.mode, *settings.overrides.values()}
        # These two are for the launcher, which shows the one and adds to the other.
        self.mode_name, self.given_overrides = settings.mode, settings.overrides
        self.active = settings.mode != "off"
        # Whether the guard may leave data out, and so may zero a gradient.
        self.repairs = not modes.isdisjoint(("repair", "skip"))
        self.may_raise = "strict" in modes
        # Strict mode must raise before a weight changes, so it cannot read the device later.
        self.sync = settings.sync or self.may_raise
        modes_of = {code: self._mode(code) for code in CODES}
        # Every step asks these three several times, so each is a plain look-up in a set.
        self.ignores = _codes_in(modes_of, "ignore", "off")
        # Whether a fault of this kind is kept from reaching the weights.
        self.intervenes = _codes_in(modes_of, "repair", "skip", "strict")
        # Whether a fault of this kind costs only its own rows, or else its whole batch.
        self.mends = _codes_in(modes_of, "repair")
        self.skips = _codes_in(modes_of, "skip")
        # Whether rows that cause a fault of this kind are looked for, by running the call again.
        by_default = (
            code for code, mode in modes_of.items() if mode == "repair" and settings.locate
        )
        self.drops_rows = frozenset(
            [*by_default, *["exception"] * self.drops_on_request("exception")]
        ).__contains__
        # On request, an exception is survived even where no row can be shown to cause it.
        self.retries_exceptions = self.drops_on_request("exception")
        self.retries_out_of_memory = self.drops_on_request("out-of-memory")
        self.retries = self.retries_exceptions or self.retries_out_of_memory

    def is_requested(self, code: str) -> bool:
        """Whether the user has asked, by its code, for a remedy that is not the default."""
        return code in self.settings.overrides and self.intervenes(code)

    def drops_on_request(self, code: str) -> bool:
        return self.settings.overrides.get(code) in ("repair", "skip")

    def decide(self, findings: Iterable[Finding], can_skip: bool = True) -> list[Finding]:
        """The findings with their actions set, without those that the user ignores.

        Where a batch cannot be skipped, skip mode does what repair mode does.
        """
        return [
            replace(finding, action=self._action(finding, can_skip))
            for finding in findings
            if not self.ignores(finding.code)
        ]

    def decide_for_gather(self, findings: Iterable[Finding]) -> list[Finding]:
        """For evaluation on many ranks, where a batch must keep its number of rows.

        A row that is dropped there gets a copy of a good row in its place. A non-finite row runs
        without that, and must not be given another's score, so it stays unless the user asks.
        """
        code, decided = "non-finite-input", self.decide(findings, can_skip=False)
        dropped = any(
            each.code == code and each.action in ("dropped", "skipped") for each in decided
        )
        if not dropped or code in self.settings.overrides:
            return decided
        return [replace(each, action="logged") if each.code == code else each for each in decided]

    def _mode(self, code: str) -> str:
        return self.settings.overrides.get(code, self.settings.mode)

    def _action(self, finding: Finding, can_skip: bool) -> Action:
        mode, remedy = self._mode(finding.code), finding.remedy
        overridden = finding.code in self.settings.overrides
        if mode == "log":
            return "raised" if finding.fatal else "logged"
        if remedy == "logged":
            # Legitimate set-ups cause these findings, so only an override makes the guard act.
            if not overridden or (mode != "strict" and finding.on_request is None):
                return "logged"
            remedy = finding.on_request or remedy
        if mode == "strict":
            return remedy if finding.handled and not overridden else "raised"
        return "skipped" if mode == "skip" and can_skip and remedy != "raised" else remedy


def _codes_in(modes_of: Mapping[str, str], *modes: str) -> Callable[[str], bool]:
    return frozenset(code for code, mode in modes_of.items() if mode in modes).__contains__


def as_skipped(findings: Iterable[Finding]) -> list[Finding]:
    """For a batch of which the chosen actions leave nothing that can run."""
    return [
        each if each.action == "logged" else replace(each, action="skipped") for each in findings
    ]


def as_logged(findings: Iterable[Finding]) -> list[Finding]:
    """For findings whose actions cannot be carried out, so that nothing is changed."""
    return [replace(each, action="logged") for each in findings]


def as_unavoidable(finding: Finding) -> list[Finding]:
    """For what follows from an earlier action, and so happens whatever the mode."""
    return [replace(finding, action=finding.remedy)]
