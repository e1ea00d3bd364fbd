"""The one record of a call of a guarded loss function, and the plan that its calls share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from operator import ne
from typing import Any

import torch
from torch import Tensor, nn

from ... import tree
from ...compat.tensors import write_counts
from ...device import Values
from ...effects.habits import Before, Habits
from ...effects.kinds import has_rows, is_dense
from ...explain.loss.naming import RowNames
from ...explain.model_state import ModelState
from ...incidents.findings import Finding, Utterance
from ...incidents.reporter import Reporter
from ...losses.screened import RowLosses
from ...parallel.ddp import DdpPasses
from ...progress import Activity
from ...randomness import RandomState
from ..batch_info import BatchInfo, CallBatch, candidate_ids
from ..loader.batches import BatchGuard
from ..loader.fields import RowFields
from ..loader.plan import BatchPlan
from ..model.models import ModelGuard
from ..model.statistics import Snapshot
from ..step.passes import Attachments
from ..training import Expectation
from .arguments import Arguments
from .decoder import Decoded, DecoderRows

_NO_ARGUMENTS, _NO_VALUES = Arguments((), {}), torch.empty(0)
_SUMMED = torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.int16


class CallPlan:
    """What is known of one loss function. A loss keeps it alive, so it holds no model."""

    def __init__(
        self, reporter: Reporter, models: ModelGuard, batches: BatchGuard, name: str
    ) -> None:
        self.reporter, self.policy = reporter, reporter.policy
        self.models, self.batches = models, batches
        # The function's name is the same after a restart, and its key is not.
        self.key, self.name = id(self), name
        # Its training losses since the last measured call, and the tokens or calls they are for.
        self.summed = self.units = 0.0
        # By the place of a batch among the arguments.
        self.batch_plans: dict[tree.Path, BatchPlan] = defaultdict(BatchPlan)
        self.names, self.decoder = RowNames(), DecoderRows()
        # Whether the function changes its batch in place. It is `None` until the first call shows.
        self.mutates: bool | None = None
        self.has_trained_in_eval_mode = False
        # Which of its arguments have an entry for each row, if it is given no whole batch.
        self.fields = RowFields()
        self.habits = Habits()
        # How often it has been called in training (True) and in evaluation (False).
        self.calls = {True: 0, False: 0}
        # Whether it has returned in training (True) and in evaluation (False).
        self.has_worked: set[bool] = set()
        # For the same two: the shapes of the totals in its first result, which may look like rows.
        self.totals: dict[bool, Mapping[tree.Path, torch.Size]] = {}
        # Whether it has returned a loss that trains.
        self.gives_losses = False
        # It may gather inside, so it must be given as many rows as on the other ranks.
        self.issues_collectives = False
        # The sum and the number of its evaluation losses, and the loader's pass that they are of.
        self._scored: tuple[float, int, object] = 0.0, 0, None

    def note_score(self, info: BatchInfo, loss: float) -> None:
        total, count, own = self._scored
        now = _pass_of(info)
        self._scored = (total + loss, count + 1, now) if own == now else (loss, 1, now)

    def mean_score(self, info: BatchInfo) -> float | None:
        total, count, own = self._scored
        return total / count if own == _pass_of(info) else None


def _pass_of(info: BatchInfo) -> object:
    """Without a loader, only the training that lies between two passes tells them apart."""
    return (info.source, info.source.passes) if info.source else info.step


class Call:
    """It keeps references, and lets go of the call's graph as soon as the function has returned."""

    # A batch was lost, so the call runs only so that the caller gets a result.
    dummy = False
    # The user's own arguments, if the last good batch has taken the place of a lost one.
    requested: Arguments | None = None
    # Sound utterances that are to be left out of the losses: for a monitor, or as mere copies.
    unwanted: Sequence[Utterance] = ()
    # In evaluation, the places that the result must keep for lost rows, and its number of rows.
    gaps: tuple[int, ...] = ()
    rows = 0
    # The arguments and batches with copies in those places, if the function runs without them.
    filled: tuple[Arguments, tuple[CallBatch, ...]] | None = None
    # The function has run with the copies.
    is_filled = False
    # The rows of the caller's batch that the function did not get, and how many rows that has.
    places: tuple[tuple[int, ...], int] | None = None
    # The shapes in the result of the first run, whose longest row may have been dropped since.
    shapes: Mapping[tree.Path, torch.Size] = {}
    # The same for what that run has left on objects.
    shapes_left: Mapping[tree.Path, torch.Size] = {}
    # In evaluation, the whole numbers in the result of that run, such as labels and predictions.
    answers: Sequence[tuple[tree.Path, Tensor]] = ()
    # Its batch is the loader's own, and nothing has written to it.
    is_intact = False
    # Among its arguments is a NaN or an inf that no loader gave. It is known only after a fault.
    is_spoilt_by_loop = False
    # The guard has taken rows out of one of its batches, or has put copies in their places.
    is_remade = False
    # Its losses measure their audio gain, and a cross entropy in it is scored for each row.
    is_measured = reads_decoder = False
    # The values in its largest tensor and in one row of that, with which a sound loss may grow.
    extent = 1, 1

    # What it takes to run it again, and to dump its batches. None of it holds a graph.
    # There is no `function` if it was given the model's outputs, so that a rerun could not help.
    function: Callable[..., Any] | None = None
    kept = _NO_ARGUMENTS
    random_state: RandomState | None = None
    autocast: Sequence[tuple[str, torch.dtype]] = ()
    grad_enabled = True
    # Whether each guarded model was in `train()` mode.
    modes: Sequence[bool] = ()
    statistics: Snapshot = {}  # noqa: RUF012
    # What the function is known to change, and whether all else in its reach was saved too.
    before: Before | None = None
    looks = False
    # It tells which of two calls ran first.
    order = 0
    # The parts of `kept` that are copies: its batches, or all that may be one.
    copied: Sequence[tree.Path] = ()
    # The copies have tensors of their own.
    is_cloned = False
    # What the function has written to, of which `kept` has no copy. It follows "has changed".
    overwritten = ""
    # The `host_sum` of each of its tensors before it ran, if it `looks`.
    sums: Sequence[str] = ()
    # How often it has been run again without some rows.
    repairs = 0
    # These two are kept from the start only if the user has asked for retries.
    model_state: ModelState | None = None
    ddp_passes: DdpPasses | None = None

    # A second run protects as the first did, and reports nothing.
    is_silent = False
    # A trial must not train. It is stopped where the function calls `backward` or anything steps.
    is_trial = False
    # This trial lacks the rows that a loss left out, and its numbers replace the first run's.
    is_rescoring = False
    # The function has returned, and the backward pass that follows is the trial's own.
    may_run_backward = False

    # What happens while the function runs.
    outer_activity: Activity = None
    attached: Attachments | None = None
    model_inputs: Sequence[Tensor] = ()
    # Those of each row of its first loss.
    frames: Sequence[int] = ()
    # Checkpointing may compute one of its losses again in the backward pass.
    may_recur = False
    losses: Sequence[Tensor] = ()
    has_bad_index = False
    ran_backward = False
    stepped = False
    has_left_out_unwanted = False
    # For a late report: each model ran on the very tensor that the function was given.
    has_same_inputs = False
    # Whether it trains, once it has returned. It stays `None` if the result does not tell.
    training: bool | None = None

    def __init__(
        self,
        plan: CallPlan,
        arguments: Arguments,
        located: Sequence[tuple[tree.Path, Tensor]],
        batches: tuple[CallBatch, ...],
        expected: Expectation,
    ) -> None:
        self.plan, self.arguments, self.batches, self.expected = plan, arguments, batches, expected
        # The tensors among the arguments, and how often each had been written to before the call.
        self.paths: Sequence[tree.Path]
        self.tensors: Sequence[Tensor]
        self.paths, self.tensors = zip(*located) if located else ((), ())
        self.writes: list[int] = []
        self.row_losses: list[RowLosses] = []
        # Numbers that a loss wants on the host, each group with what turns it into advice.
        self.probes: list[tuple[list[Tensor], Callable[[Values], list[Finding]]]] = []
        self.decoded: list[Decoded] = []
        # For each loss of a measured call, the `gain.columns`.
        self.measured: list[Tensor] = []
        # For losses that work in two stages.
        self.scratch: dict[str, Any] = {}
        # The hooks that mask the gradients of bad rows.
        self.masks: list[Any] = []
        # On a device, for each embedding and cross entropy: whether an index was out of range.
        self.bad_indexes: list[Tensor] = []

    def release(self) -> None:
        """Let go of all that may hold a graph."""
        self.arguments, self.requested, self.filled = _NO_ARGUMENTS, None, None
        self.tensors = self.model_inputs = self.losses = ()
        self.bad_indexes, self.decoded, self.measured = [], [], []
        self.row_losses, self.probes, self.scratch, self.masks = [], [], {}, []

    def again(self, is_silent: bool = True) -> Call:
        """The record for another run of the function, with nothing of what this one computed."""
        other = object.__new__(Call)
        vars(other).update(vars(self))
        other.release()
        other.is_silent, other.attached, other.has_bad_index = is_silent, None, False
        other.may_recur = other.ran_backward = other.stepped = other.has_left_out_unwanted = False
        return other

    def without_arguments(self) -> Call:
        """For what lasts as long as the user's loss, or until a late report, and keeps no batch."""
        other = self.again()
        other.function, other.kept = None, _NO_ARGUMENTS
        other.random_state = other.model_state = other.ddp_passes = other.before = None
        other.bad_indexes = [_NO_VALUES] * len(self.bad_indexes)
        other.ran_backward, other.has_left_out_unwanted = (
            self.ran_backward,
            self.has_left_out_unwanted,
        )
        return other

    def possible_batches(self) -> list[tree.Path]:
        """For a batch that the loop has moved or taken apart: the arguments that may hold rows."""
        located = list(zip(self.paths, self.tensors))
        trained = {path[:2] for path, tensor in located if tensor.requires_grad}
        sizes = self._row_counts()
        with_rows = (path[:2] for path, tensor in located if has_rows(tensor, sizes))
        return [path for path in with_rows if path not in trained]

    def _row_counts(self) -> set[int]:
        """The loop may have split its batch, or put time first."""
        largest = max(self.tensors, key=Tensor.numel, default=_NO_VALUES)
        loaded = (len(each.utterances) for each in self.batches)
        return {*loaded, *(() if largest.is_nested else largest.shape[:2])} - {0}

    def has_copy_of(self, path: tree.Path) -> bool:
        return any(path[: len(outer)] == outer for outer in self.copied)

    def written(self) -> list[tuple[tree.Path, Tensor]]:
        """For when the function has ended, and the call still has its tensors."""
        changed = map(ne, write_counts(self.tensors), self.writes)
        return list(compress(zip(self.paths, self.tensors), changed))

    def note_writes(self) -> None:
        """State is put back before a rerun. A tensor with rows is not, since a rerun slices it."""
        saved = {id(each.holder) for each in self.before.saved.values()} if self.before else ()
        for path, tensor in self.written():
            if not self.has_copy_of(path):
                if id(tensor) not in saved or has_rows(tensor, self._row_counts()):
                    self.overwritten = "an argument that is no batch"
            elif not self.is_cloned:
                self.overwritten = "its batch in place, and no copy was kept"

    def roots(self, function: Any, arguments: Arguments) -> dict[Any, Any]:
        """Where its state can be. A batch is no state, and each rerun gets a copy."""
        batches = [path[:2] for path in self.copied]
        given = {path: value for path, value in arguments.each() if path not in batches}
        return {**dict(enumerate(self.models())), "function": function, **given}

    def modules(self) -> list[nn.Module]:
        own = [self.function] if isinstance(self.function, nn.Module) else []
        return [*own, *self.kept.modules()]

    def models(self) -> list[nn.Module]:
        """The guarded models that it may have run. Other threads may be training the rest."""
        guarded = self.plan.models.alive()
        if not self.plan.models.has_other_threads():
            return guarded
        given = {part for module in self.modules() for part in module.modules()}
        return [model for model in guarded if model in given]

    def all_modules(self) -> list[nn.Module]:
        """Its models, the modules that it is given, and those that it may only name."""
        models = self.plan.models
        named = () if models.has_other_threads() else models.guests()
        return list(dict.fromkeys([*self.models(), *self.modules(), *named]))

    def ids(self) -> list[str]:
        return candidate_ids(self.batches)


def host_sum(tensor: Tensor) -> str:
    """A write through `.data` or NumPy shows only in the values. As text, NaN equals itself."""
    is_plain = type(tensor) is Tensor and tensor.is_cpu and is_dense(tensor)
    return repr(tensor.detach().sum().item()) if is_plain and tensor.dtype in _SUMMED else ""
