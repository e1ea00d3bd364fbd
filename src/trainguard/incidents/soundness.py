"""Knows whether the run is diverging and when it was last sound, which other advice must heed."""

from __future__ import annotations

from dataclasses import replace

from ..watch.batch_info import BatchInfo
from .findings import Finding

_NON_FINITE = ("non-finite-loss", "non-finite-grad", "non-finite-buffer")
# A few batches in a row may have a high loss only because each holds a wrong transcript.
CALLS_TO_DIVERGE = 6


class Soundness:
    def __init__(self) -> None:
        # The last two batches with a usual loss. The gradients of the later may yet prove bad.
        self._earlier: BatchInfo | None = None
        self._latest: BatchInfo | None = None
        # How many of the latest calls have had far too high a loss, and the step of the first.
        self.high_calls = self._high_since = 0

    def note(self, info: BatchInfo, is_usual: bool, high_calls: int) -> None:
        self.high_calls = high_calls
        if high_calls == 1:
            self._high_since = info.step
        if is_usual:
            if self._latest is not None and self._latest.skipped_for is None:
                self._earlier = self._latest
            self._latest = info

    def follows_explosion(self, code: str, action: str, step: int) -> bool:
        """Whether a loss that was far too high in the batches before explains this fault."""
        is_of_the_model = code in _NON_FINITE and action != "dropped"
        return is_of_the_model and self.high_calls > 0 and self._high_since < step

    def explained(self, finding: Finding, step: int) -> Finding:
        if self.follows_explosion(finding.code, finding.action, step) and not finding.culprits:
            fix = "The loss had exploded before this, so lower the learning rate, or warm it up."
            return replace(finding, fix=fix)
        latest = self._latest
        sound = latest if latest is not None and latest.skipped_for is None else self._earlier
        if finding.code not in ("budget", "non-finite-state") or sound is None:
            return finding
        found = f"{finding.found} The run was last sound at {sound.where}, so take a checkpoint "
        details = {**finding.details, "last_sound": sound.step}
        return replace(finding, found=found + "from before that.", details=details)
