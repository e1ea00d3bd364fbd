"""The one protocol of all monitors, and the list through which a guard calls them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..batch.utterances import Utterances
from ..incidents.findings import Finding, Utterance
from ..incidents.folder import RunFolder
from ..incidents.record import Incident
from ..layouts.view import BatchView
from ..losses.screened import LossRows
from ..watch.batch_info import BatchInfo

# It is a prime, so that a loop which takes turns between tasks is measured on all of them.
MEASURED_EVERY = 19


class Visits(NamedTuple):
    """The rows of one training call, as columns, with one entry for each utterance."""

    # It is empty without proof of which utterance the row is.
    names: Sequence[str]
    frames: Sequence[int]
    # In nats. Over several losses, or several copies of the row, it is their mean.
    losses: Sequence[float]
    # The rows were in the order of the batch, which is what leaving some out has counted on.
    in_order: bool
    # It is empty if the batch holds none.
    transcripts: Sequence[Any] = ()


class Trained(NamedTuple):
    """A training call whose loss is finite."""

    # The key of the loss function.
    function: int
    name: str
    info: BatchInfo
    # As in `Call`.
    extent: tuple[int, int]
    # The sum of the losses that it returned, or `None` if it returned none.
    total: float | None
    # Those of its CTC and RNN-T losses, and of its decoder if that was read and has proof.
    rows: Sequence[LossRows]
    decoder: LossRows | None
    # Matching rows to utterances takes work, which is done only for a monitor that asks.
    visits: Callable[[], Visits]
    # What monitors found `unwanted`, if a loss has left it out.
    left_out: Sequence[Utterance]


class Monitor:
    """Override what you need, since only that is called. Findings go through the policy."""

    # While it is set, only the last four methods are called.
    is_idle = False

    def on_batch(self, view: BatchView, info: BatchInfo, peak: float | None) -> Sequence[Finding]:
        """For each batch of a known layout and shape. `peak` needs all values in range."""
        return ()

    def unwanted(self, utterances: Utterances) -> Sequence[Utterance]:
        """Before a training call: sound utterances that are to be left out of its losses."""
        return ()

    def on_loss(self, call: Trained) -> Sequence[Finding]:
        """For each training call, once its numbers are on the host."""
        return ()

    def on_measured(self, call: Trained, gains: Sequence[Any], level: float) -> Sequence[Finding]:
        """For one call of `MEASURED_EVERY`, with the `gain.columns` of each of its losses.

        `level` is the mean loss since the last such call.
        """
        return ()

    def on_step(self, info: BatchInfo, optimizer: Any) -> Sequence[Finding]:
        """Before each optimizer step, while the gradients are there."""
        return ()

    def on_stage(self) -> None:
        """When another model or optimizer takes over, of which earlier losses say nothing."""

    def on_pass(self) -> None:
        """When a loader starts."""

    def on_incident(self, incident: Incident) -> None:
        """For each incident of this process."""

    def on_folder(self, folder: RunFolder | None) -> None:
        """Once training has begun in a run folder, and with `None` when that is closed."""


class Monitors:
    """For each method of `Monitor`, the monitors that override it."""

    def __init__(self) -> None:
        self.all: list[Monitor] = []
        self.on_batch: list[Monitor] = []
        self.unwanted: list[Monitor] = []
        self.on_loss: list[Monitor] = []
        self.on_measured: list[Monitor] = []
        self.on_step: list[Monitor] = []

    def add(self, *monitors: Monitor) -> None:
        self.all += monitors
        for name in ("on_batch", "unwanted", "on_loss", "on_measured", "on_step"):
            own = (m for m in monitors if getattr(type(m), name) is not getattr(Monitor, name))
            getattr(self, name).extend(own)

    def on_folder(self, folder: RunFolder | None) -> None:
        for monitor in self.all:
            monitor.on_folder(folder)

    def on_stage(self) -> None:
        for monitor in self.all:
            monitor.on_stage()

    def on_pass(self) -> None:
        for monitor in self.all:
            monitor.on_pass()

    def on_incident(self, incident: Incident) -> None:
        for monitor in self.all:
            monitor.on_incident(incident)
