"""Looks at the quarantined utterances of a loaded batch, and leaves out those still at fault."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...batch.items.contents import Item
from ...device import as_array
from ...incidents.evidence import Evidence, digest_of
from ...layouts.view import BatchView, span_of
from ...policy import Policy
from ...watch.loader.screen import extremes_of
from .checks import check
from .rules import Rules
from .truncation import is_cut_short


class Recheck:
    def __init__(
        self,
        batch: Any,
        view: BatchView,
        policy: Policy,
        setup: Mapping[str, str],
        items: Sequence[Item],
    ) -> None:
        self._view, self._setup = view, setup
        rules = Rules(policy.limits, view.kind, is_cut_short(view, items, policy))
        extremes = extremes_of(view.inputs)
        self._faults = {
            (finding.code, id(culprit))
            for finding in check(batch, view, rules, "", False, extremes)
            if not policy.ignores(finding.code)
            for culprit in finding.culprits
        }

    def holds(self, row: int, evidence: Evidence) -> bool:
        utterance = self._view.utterances[row]
        if (evidence.code, id(utterance)) in self._faults:
            return True
        if not evidence.fits(utterance, self._setup):
            return False
        return evidence.values is None or evidence.values == values_digest(self._view, row)


def values_digest(view: BatchView, row: int) -> str:
    frames = span_of(view.by_row_and_time(view.inputs), view.utterances[row])
    return digest_of(as_array(frames).tobytes())
