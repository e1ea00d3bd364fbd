"""One call of a guarded loss function, as the back ends see it. They never read the settings."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import compat
from ..batch.guard import BatchGuard
from ..device import Values, to_device_of
from ..diagnosis.reordering import BackwardInRerun
from ..incidents.findings import Finding, Utterance, batch_holds, ids_of
from ..incidents.record import GuardError
from ..incidents.reporter import Dumper, Reporter
from ..incidents.text import some
from ..tracker import CallBatch, certain_utterances
from .naming import LossRows, RowNames, expected_order
from .patches import stand_ins
from .watchers import Watchers

_FIRST_CALLS = 2


class Purpose(Enum):
    # Bad rows are left out.
    TRAINING = 1
    # Only rows whose data is at fault are left out, and if none is left the loss is infinite.
    VALIDATION = 2
    # The caller compares rows, so an infinite loss is the right answer and stays.
    SCORING = 3


class BadRows(NamedTuple):
    code: str
    # One flag for each row, on the device.
    rows: Tensor
    # Their own data is at fault, and not the model's scores.
    own: bool = True


class Screened(NamedTuple):
    """What a back end has computed, before anything is left out."""

    losses: Tensor
    # The rows with a token outside the vocabulary, if any can have one.
    bad_tokens: Tensor | None
    infinite: Tensor
    # The codes that an infinite row can get, and how to tell them apart if that matters.
    codes: tuple[str, ...]
    causes: Callable[[], list[BadRows]]
    # What `explain` needs on the host. The first has one number for each row, NaN where it is.
    numbers: list[Tensor]
    explain: Callable[[Values], LossRows]
    # Whether the caller gets each row's loss, and not their sum or mean.
    per_row: Callable[[], bool]
    # The user's own `zero_infinity=True` leaves the infinite rows out.
    zero_infinity: bool = False
    # The library's own reduction, if the back end has to apply it.
    reduce: Callable[[Tensor], Tensor] = lambda losses: losses
    # As in `LossRows`.
    segments: Sequence[tuple[int, int]] | None = None


class RowLosses(NamedTuple):
    """One loss that the call computed."""

    explain: Callable[[Values], LossRows]
    purpose: Purpose
    zero_infinity: bool
    numbers: Sequence[Tensor] = ()
    left_out: Tensor | None = None
    # The rows that cost the whole batch, in skip mode.
    skipping: Tensor | None = None
    # What the back end returned.
    result: Tensor | None = None

    def without_tensors(self) -> RowLosses:
        """For a report that outlives the call, and must not keep its graph."""
        return RowLosses(self.explain, self.purpose, self.zero_infinity)


def _mask_gradient(rows: Tensor, axis: int, gradient: Tensor | None) -> None:
    """Masking a row's loss is not enough, since its gradient would be zero times NaN."""
    if gradient is not None:
        # The loss's backward pass has just made this tensor, so it can be changed in place.
        gradient.masked_fill_(rows.view(-1, *[1] * (gradient.dim() - 1 - axis)), 0)


class CallContext(NamedTuple):
    """What a rerun of a call shares with the first run."""

    reporter: Reporter
    batch_guard: BatchGuard
    names: RowNames
    batches: tuple[CallBatch, ...]
    # The call is expected to train. Only its result and a backward pass will tell.
    training: bool
    has_model: bool
    watchers: Watchers
    # The `id` of the loss function.
    function: int
    # Sound utterances that a monitor wants left out of the losses.
    unwanted: Sequence[Utterance] = ()


class LossCall:
    def __init__(
        self, context: CallContext, dump: Dumper | None = None, is_trial: bool = False
    ) -> None:
        """With no `dump`, this is a second run, which protects as the first did and is silent.

        A trial must not train, so it is stopped if the function calls `backward`.
        """
        self._is_trial = is_trial
        self.context, self._dump = context, dump
        self._policy, self.log = context.reporter.policy, context.reporter.log
        self.row_losses: list[RowLosses] = []
        # Checkpointing may compute one of its losses again in the backward pass.
        self.may_recur = False
        self.ran_backward = False
        self.has_left_out_unwanted = False
        # Numbers that a back end wants on the host, each group with what turns it into advice.
        self.probes: list[tuple[list[Tensor], Callable[[Values], list[Finding]]]] = []
        # For back ends that work in two stages.
        self.scratch: dict[str, Any] = {}
        self._masks: list[RemovableHandle] = []

    def leave_out(self, screened: Screened, inputs: Sequence[tuple[Tensor, int]] = ()) -> Tensor:
        """The losses with the bad rows left out. `inputs` are the loss's, with their batch axes."""
        losses, purpose = screened.losses, self._purpose(screened)
        bad = self._bad_rows(screened, purpose)
        intervenes, skips = self._policy.intervenes, self._policy.skips
        left_out = _either([each.rows for each in bad if intervenes(each.code)])
        skipping = _either([each.rows for each in bad if skips(each.code)])
        masked = _either([left_out, screened.infinite if screened.zero_infinity else None])
        if masked is not None:
            losses = losses.masked_fill(masked, 0)
            for tensor, axis in inputs:
                if tensor.grad_fn is not None:
                    mask = functools.partial(_mask_gradient, masked, axis)
                    self._masks.append(tensor.register_hook(mask))
        if self.context.unwanted and purpose is Purpose.TRAINING:
            losses = self._without_unwanted(losses, screened)
        if left_out is not None and purpose is not Purpose.TRAINING:
            # Zero would be the best possible score.
            if purpose is Purpose.SCORING:
                losses = losses.masked_fill(left_out, float("inf"))
            elif not screened.zero_infinity:
                losses = losses.masked_fill(left_out.all(), float("inf"))
        result, plain = screened.reduce(losses), (screened.explain, purpose, screened.zero_infinity)
        self.row_losses.append(RowLosses(*plain, screened.numbers, left_out, skipping, result))
        return result

    def observe(
        self, scores: Tensor, numbers: list[Tensor], explain: Callable[[Values], LossRows]
    ) -> None:
        """For a lattice that the user scores, and so is reported on and never altered."""
        purpose = Purpose.TRAINING if _trains(scores) else Purpose.SCORING
        self.row_losses.append(RowLosses(explain, purpose, False, numbers))

    def note_backward(self) -> None:
        if self._is_trial and not compat.in_backward():
            raise BackwardInRerun
        self.ran_backward = True

    def note_recomputable(self) -> None:
        self.may_recur |= compat.may_be_checkpointed()

    def is_clean(self) -> None:
        """The host has seen that no row was left out, which saves masking the gradients."""
        for mask in self._masks:
            mask.remove()

    def forget(self) -> None:
        self.row_losses, self.probes, self.scratch, self._masks = [], [], {}, []

    def is_among_first(self) -> bool:
        """Checks of how a function is written, and not of its data, run only in its first calls."""
        return self.context.names.calls_examined < _FIRST_CALLS

    def is_requested(self, code: str) -> bool:
        return self._policy.is_requested(code)

    def require_tokens(self) -> None:
        self.context.batch_guard.require_tokens()

    def refuse(
        self,
        code: str,
        found: str,
        rows: LossRows | None = None,
        bad: Sequence[int] = (),
        own: bool = False,
    ) -> None:
        """Raise before a native call that would crash. `bad` are the `rows` that would cause it."""
        reporter, _, names, batches, *_ = self.context
        known = names.utterances(rows, batches, bad) if rows is not None else {}
        proven = bool(bad) and len(known) == len(set(bad))
        named = tuple(known.values()) if proven else certain_utterances(batches)
        found += f" That is {some(ids_of(named))}." if proven else batch_holds(named)
        finding = Finding(
            code,
            found,
            "raised",
            named=named,
            culprits=named if own and proven else (),
            rows=places_of(named, batches) if proven else (),
            fatal=True,
        )
        decided = self._policy.decide([finding])
        if decided and self._dump is None:
            raise GuardError(found)
        reporter.report([batch.info for batch in batches], decided, self._dump)

    def _without_unwanted(self, losses: Tensor, screened: Screened) -> Tensor:
        unwanted = set(map(id, self.context.unwanted))
        rows = expected_order(self.context.batches[0].utterances, len(losses), screened.segments)
        if not rows:
            return losses
        self.has_left_out_unwanted = True
        flags = torch.tensor([id(each) in unwanted for each in rows])
        return losses.masked_fill(to_device_of(flags, losses), 0)

    def _purpose(self, screened: Screened) -> Purpose:
        trains = _trains(screened.losses)
        if not self.context.training:
            return Purpose.SCORING if not trains and screened.per_row() else Purpose.VALIDATION
        # With no model in sight, nothing says that scores without a gradient were detached.
        unknown = torch.is_grad_enabled() and not self.context.has_model
        return Purpose.TRAINING if trains or unknown else Purpose.SCORING

    def _bad_rows(self, screened: Screened, purpose: Purpose) -> list[BadRows]:
        policy = self._policy
        tokens = [] if screened.bad_tokens is None else [BadRows("bad-token", screened.bad_tokens)]
        if purpose is Purpose.SCORING:
            return tokens
        if screened.zero_infinity and not any(map(policy.skips, screened.codes)):
            return tokens
        treatments = {(policy.intervenes(code), policy.skips(code)) for code in screened.codes}
        if purpose is Purpose.TRAINING and len(treatments) == 1:
            return [*tokens, BadRows(screened.codes[0], screened.infinite)]
        return [*tokens, *(b for b in screened.causes() if b.own or purpose is Purpose.TRAINING)]


def places_of(utterances: Sequence[Any], batches: Sequence[CallBatch]) -> tuple[int, ...]:
    """The index of each utterance within the batch that holds it."""
    places = {id(u): index for batch in batches for index, u in enumerate(batch.utterances)}
    return tuple(dict.fromkeys(places[id(each)] for each in utterances if id(each) in places))


def _trains(tensor: Tensor) -> bool:
    # Reentrant checkpointing computes a loss without gradients first, and with them in backward.
    return tensor.requires_grad or (not torch.is_grad_enabled() and compat.in_autograd_function())


def _either(flags: Sequence[Tensor | None]) -> Tensor | None:
    present = [each for each in flags if each is not None]
    return functools.reduce(operator.or_, present) if present else None


# The calls that are running, each with the thread that runs it. A call that is only waiting for
# checkpointing to compute its loss again in the backward pass has `None` for a thread.
_running: dict[LossCall, int | None] = {}


def start(call: LossCall, in_backward: bool = False) -> None:
    _running[call] = None if in_backward else threading.get_ident()
    stand_ins.acquire(call)


def stop(call: LossCall) -> None:
    _running.pop(call, None)
    stand_ins.release(call)


@contextmanager
def standing_in(call: LossCall) -> Iterator[None]:
    try:
        start(call)
        yield
    finally:
        stop(call)


def running() -> list[LossCall]:
    """The calls that this code runs within, the innermost last."""
    if not _running:
        return []
    calls, thread = list(_running.items()), threading.get_ident()
    own = [call for call, owner in calls if owner == thread]
    # A backward pass on an accelerator runs on that device's own thread.
    return own or ([call for call, _ in calls] if compat.in_backward() else [])


def current(tensor: Any) -> LossCall | None:
    """The call that a loss on this tensor belongs to. Other threads' losses belong to none."""
    calls = running() if isinstance(tensor, Tensor) and not compat.is_traced(tensor) else []
    if not calls:
        return None
    calls[-1].note_recomputable()
    return calls[-1]
